import torch

from et_passkit.testing import Case, assert_conforms


def test_conformance():
    assert_conforms("arm:ethos-u85-256", models=())  # Other tests lower in every preset.


def test_the_one_plane_that_a_branch_gives_is_laid_out_once():
    def forward(m, x):
        return m.a(torch.cond(x.amax() > 1, lambda t: t.sin(), lambda t: t.cos(), (x + 1,)))

    case = Case("", forward, (2, 1, 8, 8), parts={"a": lambda: torch.nn.Conv2d(1, 3, 3)})
    assert_conforms("arm:ethos-u85-256", cases=(case,), graphs=0, models=())


def test_a_float_image_that_is_channels_last_is_one_that_the_runtime_can_permute():
    def forward(m, x):
        return m.a(x.contiguous(memory_format=torch.channels_last))

    case = Case("", forward, (2, 3, 16, 8), parts={"a": lambda: torch.nn.Conv2d(3, 3, 3)})
    assert_conforms("arm:ethos-u55-128", cases=(case,), graphs=0, models=())
