from et_passkit.testing import assert_conforms


def test_conformance():
    assert_conforms("qualcomm", models=())  # Other tests lower in every preset.
