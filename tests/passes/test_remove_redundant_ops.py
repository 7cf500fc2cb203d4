import pytest
import torch
from torch import nn
from torch.export import Dim

from et_passkit.testing import Case, assert_pass, fake_quantize
from support import channels_last_image, snapshot_of_buffer, snapshot_of_input

NAME = "core.remove_redundant_ops"
STATE = {"state": lambda: torch.zeros(4)}


def mutate_the_clone(m, x):
    y = x.clone()
    y.sin_()
    return y * x


def snapshot_of_a_view(m, x):
    before = m.state.view(2, 2).clone()
    m.state.add_(x)
    return before * 2


def store_input(m, x):
    y = m.state + x
    m.state.copy_(x)
    return y


def value_and_clone(m, x):
    y = x.sin()
    return y, y.clone()


def two_clones(m, x):
    y = x.sin()
    return y.clone(), y.clone()


def clone_in_branch(m, x):
    return torch.cond(x.sum() > 0, lambda t: t.sin().clone().cos(), lambda t: t.clone(), (x,))


REMOVED = [
    Case("between_ops", lambda m, x: x.sin().clone().cos()),
    Case("output", lambda m, x: x.sin().clone()),
    Case("alias", lambda m, x: x.sin()[...].cos()),
    Case("dynamic", lambda m, x: x.sin().clone().cos(), dynamic_shapes=({0: Dim("n", max=6)},)),
    Case("in_branch", clone_in_branch, (4,)),
    Case("one_of_two_outputs", two_clones),
    Case("quantized", lambda m, x: fake_quantize(fake_quantize(x).clone()).sin()),
]
KEPT = [
    Case("cast", lambda m, x: x.to(torch.int32).neg()),
    Case("cast_round_trip", lambda m, x: x.to(torch.int32).to(torch.float32).sin()),
    Case("python_int", lambda m, x: x + 1),
    Case("to_channels_last", lambda m, x: x.sin().to(memory_format=torch.channels_last)),
    Case(
        "contiguous_then_view", lambda m, x: x.contiguous().view(2, -1).sin(), channels_last_image
    ),
    Case(
        "as_strided",
        lambda m, x: x.clone(memory_format=torch.channels_last).as_strided((4, 4), (4, 1)),
        on_runtime=False,
    ),
    Case("input_returned", lambda m, x: x.clone()),
    Case(
        "weight_returned",
        lambda m, x: (x.sin(), m.weight.clone()),
        (4,),
        parts={"weight": lambda: nn.Parameter(torch.arange(4.0))},
    ),
    Case("snapshot_of_input", snapshot_of_input, (4,)),
    Case("snapshot_of_buffer", snapshot_of_buffer, (4,), parts=STATE),
    Case("snapshot_of_a_view", snapshot_of_a_view, (4,), parts=STATE),
    Case("value_and_clone", value_and_clone),
    Case("requantizes", lambda m, x: fake_quantize(fake_quantize(x).clone(), 0.5, 3)),
]
EITHER = [
    Case("same_dtype_copy", lambda m, x: x.sin().to(torch.float32, copy=True).cos()),
    Case("mutate_the_clone", mutate_the_clone),
    Case("store_input", store_input, (4,), parts=STATE),
    Case("mutated_literal", lambda m, x: torch.tensor([1.0, 2, 3, 4]).add_(x), (4,)),
]


def check(case, **options):
    return assert_pass(
        NAME,
        *case.build(),
        dynamic_shapes=case.dynamic_shapes,
        on_runtime=case.on_runtime,
        **options,
    )


@pytest.mark.filterwarnings("ignore:The graph is already quantized")
@pytest.mark.parametrize("stage", ["pre_quant", "post_quant"])
@pytest.mark.parametrize(
    ("case", "fires"),
    [(c, True) for c in REMOVED] + [(c, False) for c in KEPT] + [(c, None) for c in EITHER],
    ids=str,
)
def test_only_idle_copies_go(case, fires, stage):
    check(case, fires=fires, stage=stage)


def test_a_literal_loses_its_copies():
    case = Case("literal", lambda m, x: x * torch.tensor([1.0, 2, 3, 4]), (4,))
    assert not check(case, stage="pre_quant").find("clone", "alias")


def test_the_requantization_around_a_copy_goes_with_it():
    assert len(check(REMOVED[-1]).find("quantize")) == 1


def test_a_kept_copy_says_why():
    remarks = check(Case("returned", lambda m, x: x.clone()), fires=False).remarks
    assert "not removed: an output would alias an input or a weight" in remarks


@pytest.mark.parametrize(("target", "fires"), [("samsung", True), ("xnnpack", False)])
def test_a_delegate_that_chooses_its_layout_loses_format_copies(target, fires):
    case = Case("inner", lambda m, x: x.contiguous().view(2, -1).sin(), channels_last_image)
    check(case, target=target, scope="delegate", fires=fires)


def test_a_delegate_keeps_the_format_of_its_outputs():
    case = Case("outer", lambda m, x: x.to(memory_format=torch.channels_last).sin())
    outcome = check(case, target="samsung", scope="delegate", fires=False)
    assert "reaches an output" in outcome.remarks
