import pytest

from et_passkit import PasskitWarning
from et_passkit.testing import assert_conforms


def test_conformance():
    with pytest.warns(PasskitWarning, match="No model was lowered for samsung. Samsung's native"):
        assert_conforms("samsung")
