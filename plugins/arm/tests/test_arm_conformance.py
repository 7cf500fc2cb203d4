from et_passkit.testing import assert_conforms


def test_conformance():
    assert_conforms("arm:ethos-u85-256", models=())  # Other tests lower in every preset.
