import pytest
import torch
from torch.export import Dim

from et_passkit.engine import arguments, op_name
from et_passkit.testing import Case, assert_pass, fake_quantize

BOX = (2, 3, 4)
BATCH = ({0: Dim("batch", min=1, max=6)},)


def in_branches(m, x):
    return torch.cond(x.amax() > 0, lambda t: t.sum(1), lambda t: -t.sum(1), (x,))


def check(case, fires=True):
    options = {"dynamic_shapes": case.dynamic_shapes, "on_runtime": case.on_runtime}
    return assert_pass("arm.sum_keepdim", *case.build(), fires=fires, **options)


@pytest.mark.parametrize(
    "case",
    [
        Case("one_dim", lambda m, x: x.sum(1).sin(), BOX),
        Case("output", lambda m, x: x.sum(1), BOX),
        Case("negative_dims", lambda m, x: x.sum((-1, 0)) + 1, BOX),
        Case("everything", lambda m, x: x.sum() + 1, BOX),
        Case("dim_none", lambda m, x: x.sum(dim=None) + 1, BOX),
        Case("dim_empty", lambda m, x: x.sum(dim=[]) + 1, BOX),
        Case("dtype", lambda m, x: x.sum((0, 2), dtype=torch.float64), BOX),
        Case("bool", lambda m, x: (x > 0).sum(1), BOX),
        Case("other_dims_of_one", lambda m, x: x.sum(1), (1, 3, 1)),
        Case("dynamic_kept_dim", lambda m, x: x.sum(1) + 1, BOX, dynamic_shapes=BATCH),
        Case("dynamic_reduced_dim", lambda m, x: x.sum(0) + 1, BOX, dynamic_shapes=BATCH),
        Case("in_branches", in_branches, BOX),
    ],
    ids=str,
)
def test_every_sum_keeps_its_rank(case):
    sums = check(case).find("sum")
    assert sums
    for node in sums:
        (squeeze,) = node.users
        assert arguments(node)["keepdim"]
        assert arguments(squeeze)["dim"] == arguments(node)["dim"]
        for key in ("stack_trace", "debug_handle"):
            assert squeeze.meta[key] == node.meta[key]


@pytest.mark.parametrize(
    "case",
    [
        Case("keepdim", lambda m, x: x.sum(1, keepdim=True) + 1, BOX),
        # With no pass at all, this one aborts the runtime.
        Case("scalar", lambda m, x: x.sum(0) + 1, (), on_runtime=False),
        Case("int_scalar", lambda m, x: x.sum(), lambda: torch.tensor(7, dtype=torch.int32)),
    ],
    ids=str,
)
def test_other_sums_stay(case):
    check(case, fires=False)


def test_the_squeeze_is_quantized_like_the_sum():
    case = Case("int8", lambda m, x: fake_quantize(fake_quantize(x).sum(1), 0.5, 3), BOX)
    nodes = check(case).find("sum", "squeeze", "quantize", "dequantize")
    pair = ["quantize", "dequantize"]
    assert [op_name(node) for node in nodes] == [*pair, "sum", *pair, "squeeze", *pair]
    assert nodes[3].args[1:3] == (0.5, 3)
