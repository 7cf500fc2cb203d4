"""The test kit for people who write passes. It needs the extra ``et-passkit[testing]``."""

from et_passkit.testing.assertions import Outcome, assert_pass, plan_of
from et_passkit.testing.cases import Case, trained
from et_passkit.testing.conformance import assert_conforms, check_plugin
from et_passkit.testing.corpus import CORPUS, fake_quantize
from et_passkit.testing.quantized import assert_quantizes_like_stock
from et_passkit.testing.random_graphs import graphs
from et_passkit.testing.running import assert_same_meaning, on_runtime

__all__ = [
    "CORPUS",
    "Case",
    "Outcome",
    "assert_conforms",
    "assert_pass",
    "assert_quantizes_like_stock",
    "assert_same_meaning",
    "check_plugin",
    "fake_quantize",
    "graphs",
    "on_runtime",
    "plan_of",
    "trained",
]
