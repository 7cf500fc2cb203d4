"""Each rewrite keeps the meaning, in the module and on the runtime. `test_vela` has its cycles."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from et_passkit import plan
from et_passkit.engine import Convolution, arguments, shape
from et_passkit.testing import Case, assert_pass, trained

U55, U65, U85 = "arm:ethos-u55-128", "arm:ethos-u65-256", "arm:ethos-u85-256"
BATCH = ({0: Dim("batch", min=1, max=4)},)


def layer(name, make, sizes, forward=lambda m, x: m.layer(x), **how):
    # The view fails unless the result keeps its strides.
    viewed = lambda m, x: forward(m, x).view(x.shape[0], -1)  # noqa: E731
    return Case(name, viewed, sizes, parts={"layer": make}, **how)


def check(name, case, target=U55, **how):
    built, shapes = case.build(), case.dynamic_shapes
    return assert_pass(f"arm.{name}", *built, target=target, dynamic_shapes=shapes, **how)


def refusal(name, case, target=U55):
    return check(name, case, target, fires=False, on_runtime=False).remarks


def convolutions(outcome):
    return [Convolution.at(node) for node in outcome.find("convolution")]


@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        (layer("square", lambda: nn.Conv2d(3, 5, 4, 4), (2, 3, 8, 12)), (1, 1)),
        (layer("oblong", lambda: nn.Conv2d(3, 5, (4, 6), (4, 6)), (1, 3, 8, 12)), (1, 1)),
        (layer("remainder", lambda: nn.Conv2d(3, 5, 4, 4), (1, 3, 11, 9)), (1, 1)),
        (layer("one_axis", lambda: nn.Conv2d(3, 5, (4, 3), (4, 2), (0, 1)), (1, 3, 8, 9)), (1, 3)),
        (layer("overlapping", lambda: nn.Conv2d(3, 5, 7, 4, 3), (2, 3, 12, 16)), (2, 2)),
        (layer("padded_by_patches", lambda: nn.Conv2d(3, 5, 12, 4, 4), (1, 3, 8, 8)), (3, 3)),
        (layer("sparse", lambda: nn.Conv2d(3, 5, 1, 4), (1, 3, 9, 9)), (1, 1)),
        (layer("one_dimension", lambda: nn.Conv1d(2, 5, 10, 5), (2, 2, 42)), (2,)),
    ],
    ids=str,
)
def test_a_long_stride_becomes_a_gather(case, kernel):
    (conv,) = convolutions(check("gather_patches", case))
    assert conv.kernel == kernel
    assert max(conv.stride) <= 3


def test_a_gather_before_one_output_channel_is_made_once():
    def forward(m, x):
        return m.layer(x.permute(0, 3, 1, 2))

    case = layer("one_channel", lambda: nn.Conv2d(3, 1, 4, 4), (1, 8, 8, 3), forward)
    assert len(check("gather_patches", case).find("cat")) == 1


def test_a_coarse_space_to_depth_becomes_a_gather():
    def forward(m, x):
        return m.layer(functional.pixel_unshuffle(x, 4))

    case = layer("unshuffle", lambda: nn.Conv2d(48, 5, 3, padding=1), (2, 3, 8, 12), forward)
    outcome = check("gather_patches", case)
    assert outcome.find("cat") and not outcome.find("pixel_unshuffle")


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (layer("grouped", lambda: nn.Conv2d(3, 3, 4, 4, groups=3), (1, 3, 8, 8)), "grouped"),
        (layer("whole", lambda: nn.Conv2d(3, 3, 8, 8), (1, 3, 8, 8)), "one output pixel"),
        (
            layer("batch", lambda: nn.Conv2d(3, 3, 4, 4), (2, 3, 8, 8), dynamic_shapes=BATCH),
            "static",
        ),
    ],
    ids=str,
)
def test_strides_that_stay(case, reason):
    assert reason in refusal("gather_patches", case)


def block_first(x):
    n, c, h, w = x.shape
    return x.view(n, 3, 2, c // 6, h, w).permute(0, 3, 4, 1, 5, 2).reshape(n, c // 6, 3 * h, 2 * w)


def head():
    depthwise = nn.Conv2d(12, 12, 3, padding=1, groups=12)
    return nn.Sequential(nn.Conv2d(3, 12, 1), trained(nn.BatchNorm2d(12)), nn.ReLU(True), depthwise)


@pytest.mark.parametrize(
    ("scatter", "rows"), [(lambda x: functional.pixel_shuffle(x, 2), 2), (block_first, 3)]
)
def test_each_row_of_a_block_gets_its_convolutions(scatter, rows):
    case = layer("head", head, (2, 3, 4, 6), lambda m, x: scatter(m.layer(x)))
    assert len(convolutions(check("split_depth_to_space", case))) == 2 * rows


def test_a_depth_to_space_of_tokens_keeps_its_declared_dim_order():
    """Eager mode and export disagree on the strides of this convolution's result."""

    def forward(m, x):
        return functional.pixel_shuffle(m.head(x.transpose(1, 2).view(1, 3, 4, 6)), 2)

    check(
        "split_depth_to_space",
        Case("tokens", forward, (1, 24, 3), parts={"head": head}),
        on_runtime=False,
    )


def test_a_depth_to_space_of_a_shared_value_stays():
    def forward(m, x):
        y = m.layer(x)
        return functional.pixel_shuffle(y, 2) + y.sum()

    case = layer("shared", head, (1, 3, 4, 6), forward)
    assert "used elsewhere" in refusal("split_depth_to_space", case)


def reduced(name, reduce, sizes=(1, 3, 4, 6)):
    return layer(name, lambda: nn.Conv2d(3, 5, 1), sizes, lambda m, x: reduce(m.layer(x)))


@pytest.mark.parametrize(
    ("case", "target", "window"),
    [
        (reduced("mean", lambda y: y.mean((2, 3))), U65, (4, 6)),
        (reduced("sum", lambda y: y.sum((-1, -2), keepdim=True)), U65, (4, 6)),
        (reduced("rows", lambda y: y.mean(2)), U55, (4, 1)),
        (reduced("flattened", lambda y: y.flatten(2).mean(-1)), U65, (1, 24)),
        (reduced("channels_last", lambda y: y.permute(0, 2, 3, 1).mean((1, 2))), U65, (4, 6)),
        (reduced("batch_as_rows", lambda y: y.mean((2, 3)), (2, 3, 4, 6)), U65, (1, 24)),
        (reduced("batch", lambda y: y.mean((2, 3)), (2, 3, 4, 6)), U85, (4, 6)),
    ],
    ids=str,
)
def test_a_reduction_over_pixels_becomes_a_depthwise_convolution(case, target, window):
    _, total = convolutions(check("pool_reductions", case, target))
    assert (total.is_depthwise, total.kernel, total.stride) == (True, window, (1, 1))


def test_a_sum_that_is_divided_needs_no_product():
    case = reduced("by_hand", lambda y: y.sum((2, 3)) / 24)
    assert not check("pool_reductions", case, U65).find("sum", "mul", "div")


@pytest.mark.parametrize(
    ("case", "target", "reason"),
    [
        (
            layer(
                "wide",
                lambda: nn.Conv2d(3, 32, 1),
                (1, 3, 2, 300),
                lambda m, x: m.layer(x).mean((2, 3)),
            ),
            U85,
            "window of 300",
        ),
        (
            reduced("few_channels", lambda y: y.mean((2, 3)), (1, 3, 16, 16)),
            U85,
            "faster as they are",
        ),
        (reduced("many", lambda y: y.mean((2, 3)), (1, 3, 32, 32)), U65, "faster as they are"),
        (reduced("batch", lambda y: y.mean(2), (2, 3, 4, 6)), U55, "one image at a time"),
    ],
    ids=str,
)
def test_reductions_that_stay(case, target, reason):
    assert reason in refusal("pool_reductions", case, target)


@pytest.mark.parametrize(
    "reduce", [lambda y: y.flatten(2).transpose(1, 2).mean(1), lambda y: y.mean(1)]
)
def test_a_reduction_over_tokens_or_channels_is_no_near_match(reduce):
    assert refusal("pool_reductions", reduced("other", reduce)) == ""


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize(
    "case",
    [
        layer("whole", lambda: nn.AdaptiveAvgPool1d(1), (1, 4, 25)),
        layer("even", lambda: nn.AdaptiveAvgPool1d(3), (2, 4, 12)),
        layer("uneven", lambda: nn.AdaptiveAvgPool1d(3), (2, 4, 11)),
        layer("long_maximum", lambda: nn.AdaptiveMaxPool1d(1), (1, 4, 600)),
    ],
    ids=str,
)
def test_no_one_dimensional_pool_is_left(case, target):
    outcome = check("lower_1d_pools", case, target)
    assert not outcome.find("adaptive_avg_pool1d", "adaptive_max_pool1d")


def test_a_long_pool_takes_no_weights_or_stays():
    even, uneven = (
        layer("long", lambda n=n: nn.AdaptiveAvgPool1d(n), (1, 2, 1600)) for n in (100, 99)
    )
    assert not check("lower_1d_pools", even).program.state_dict
    assert "158,400 weights" in refusal("lower_1d_pools", uneven)


def test_an_input_is_interleaved_by_a_one_hot_kernel():
    case = layer("rgb", lambda: nn.Conv2d(3, 5, 3), (2, 3, 4, 6), lambda m, x: m.layer(x / 8))
    first, _ = convolutions(check("transpose_inputs", case))
    assert shape(first.weight) == (24, 8, 3, 1)


@pytest.mark.parametrize(
    ("make", "reasons"),
    [
        (lambda: torch.randn(1, 3, 5, 5), ["its pixels are no multiple of 8"]),
        (lambda: torch.randn(1, 3, 8, 8).contiguous(memory_format=torch.channels_last), []),
    ],
)
def test_inputs_that_stay(make, reasons):
    case = Case("input", lambda m, x: m.conv(x), make, parts={"conv": lambda: nn.Conv2d(3, 5, 3)})
    remarks = refusal("transpose_inputs", case).splitlines()
    assert [remark.rpartition(": ")[2] for remark in remarks] == reasons


def test_an_output_is_written_plane_by_plane():
    case = Case(
        "rgb",
        lambda m, x: m.conv(x).tanh(),
        (2, 8, 3, 32),
        parts={"conv": lambda: nn.Conv2d(8, 3, 1)},
    )
    assert len(convolutions(check("transpose_outputs", case))) == 1 + 3


@pytest.mark.parametrize(
    "case",
    [
        layer("stem", lambda: nn.Sequential(nn.Conv2d(3, 5, 3, 2), nn.ReLU(True)), (2, 3, 6, 8)),
        layer("unpadded", lambda: nn.Conv2d(3, 5, 3, 2, bias=False), (1, 3, 7, 8)),
        layer("wide", lambda: nn.Conv2d(3, 5, 6, 2, 2), (1, 3, 8, 12)),
        layer("stride_one", lambda: nn.Conv2d(1, 5, 5, padding="same"), (2, 1, 6, 8)),
    ],
    ids=str,
)
def test_pairs_of_pixels_are_convolved(case):
    (conv,) = convolutions(check("pack_pixels", case))
    assert shape(conv.input)[1] == 2 * case.input[1]


def test_a_spare_column_is_not_computed():
    case = layer("padded", lambda: nn.Conv2d(3, 5, 3, 2, 1), (1, 3, 8, 8))
    assert "number of columns" in refusal("pack_pixels", case)


def test_packing_does_not_cost_a_copy_or_a_fusion():
    def behind(*layers):
        return layer("stem", lambda: nn.Sequential(nn.Conv2d(3, 8, 3), *layers), (1, 3, 10, 10))

    assert "cropping a view" in refusal("pack_pixels", behind(nn.ReLU(), nn.Conv2d(8, 4, 3, 2)))
    check("pack_pixels", behind(nn.ReLU(), nn.Conv2d(8, 4, 3, 2, 1)))
    assert "fuses the next" in refusal("pack_pixels", behind(nn.ReLU(), nn.Tanh()), U85)
    check("pack_pixels", behind(nn.ReLU(), nn.Tanh()), U55)


def test_an_odd_width_is_not_packed():
    case = layer("odd", lambda: nn.Conv2d(3, 5, 3, 2), (1, 3, 7, 7))
    assert "odd width" in refusal("pack_pixels", case)


def test_tokens_come_from_a_permute_and_a_view():
    case = reduced("tokens", lambda y: y.flatten(2).transpose(1, 2).contiguous())
    assert not check("flatten_pixels", case).find("transpose")


@pytest.mark.parametrize("target", [U55, U85])
def test_layer_norm_subtracts_once(target):
    def norm():
        made = nn.LayerNorm(8)
        nn.init.normal_(made.weight), nn.init.normal_(made.bias)
        return made

    assert len(check("expand_layer_norm", layer("norm", norm, (2, 3, 8)), target).find("sub")) == 1


def attend(x, **how):
    return functional.scaled_dot_product_attention(x.sin(), x[..., :9, :], x[..., 7:, :], **how)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x.softmax(-1),
        lambda m, x: attend(x),
        lambda m, x: attend(x, scale=0.1),
        lambda m, x: attend(x, attn_mask=torch.ones(16, 9, dtype=torch.bool)),
    ],
)
def test_softmax_takes_its_maximum_with_a_pool(forward):
    assert check("expand_softmax", Case("softmax", forward, (2, 3, 16, 4))).find("max_pool2d")


@pytest.mark.parametrize(
    ("forward", "reason"),
    [(lambda m, x: x.softmax(1), "last dim"), (lambda m, x: attend(x, is_causal=True), "masked")],
)
def test_softmaxes_that_stay(forward, reason):
    assert reason in refusal("expand_softmax", Case("softmax", forward, (2, 3, 16, 4)))


@pytest.mark.parametrize(("fill", "fires"), [(True, True), (0.0, True), (-1.0, False)])
def test_a_mask_that_hides_nothing_is_dropped(fill, fires):
    case = Case("", lambda m, x: attend(x, attn_mask=torch.full((16, 9), fill)), (2, 3, 16, 4))
    (attention,) = check("drop_empty_masks", case, fires=fires).find("scaled_dot_product_attention")
    assert (arguments(attention)["attn_mask"] is None) == fires


@pytest.mark.main_version
def test_plain_tosa_gets_no_rewrites_for_ethos_u():
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

    steps = plan(TOSAPartitioner(TosaCompileSpec("TOSA-1.0+INT"))).steps
    assert not [step.name for step in steps if step.spec.tunable]
    assert "arm.sum_keepdim" in [step.name for step in steps]


def test_an_unknown_chip_gets_what_every_chip_gets_and_what_the_u55_needs():
    def names(target):
        return {step.name for step in plan(target).steps if not step.spec.seam}

    assert names("arm") == names(U55) & names(U65) & names(U85) | {"core.flatten_conv3d"}
    assert "arm.transpose_inputs" in names(U85) - names("arm")


def test_a_channels_last_interface_needs_no_transposes():
    names = {step.name for step in plan(U55, enable=["arm.channels_last_io"]).steps}
    assert not names & {"arm.transpose_inputs", "arm.transpose_outputs"}
