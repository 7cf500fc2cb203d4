"""Random models for Hypothesis, rich in what passes look for and in near misses of it.

A model is written as Python source, so a failing example prints as the code that fails.
"""

from __future__ import annotations

import copy
import functools
import math
import random
from collections.abc import Callable
from typing import Any

import hypothesis
import torch
from hypothesis import strategies
from torch import nn
from torch.export import Dim

from et_passkit.testing.cases import Case, trained
from et_passkit.testing.corpus import cond, fake_quantize

_SCOPE: dict[str, Any] = {"torch": torch, "nn": nn, "F": nn.functional, "math": math}
_SCOPE |= {"trained": trained, "fake_quantize": fake_quantize, "cond": cond}
_LARGEST_TENSOR = 20_000  # Elements. Running a model then takes no time beside exporting it.


class _Writer:
    """A model so far. Each statement gives a new 4-D tensor, and stays only if it runs."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        sizes = (
            self.pick(2, 1),
            self.pick(3, 3, 4, 8),
            self.pick(4, 8, 12, 16),
            self.pick(6, 8, 32),
        )
        self.shapes: dict[str, tuple[int, ...]] = {"x": sizes}
        self.lines: list[str] = []
        self.parts: dict[str, str] = {}

    def pick(self, *options: Any) -> Any:
        return self.random.choice(options)

    def part(self, source: str) -> str:
        """A layer or weight; now and then the same one again, which shares it."""
        same = [name for name, made in self.parts.items() if made == source]
        if same and self.pick(True, False):
            return f"m.{same[0]}"
        self.parts[name := f"part{len(self.parts)}"] = source
        return f"m.{name}"

    def like(self, a: str) -> str:
        return self.pick(*(name for name, shape in self.shapes.items() if shape == self.shapes[a]))

    def add(self, template: Callable[[_Writer, str], str], source: str | None = None) -> str:
        """Append a statement, and give the name of the latest tensor."""
        *earlier, latest = self.shapes
        a = source or self.pick(*[latest] * 5, *earlier[-3:])
        name, parts = f"t{len(self.shapes)}", dict(self.parts)
        *before, result = template(self, a).split("; ")
        lines = [f"n, c, h, w = {a}.shape"] * _uses_sizes(*before, result) + [
            *before,
            f"{name} = {result}",
        ]
        try:
            model, inputs = self.case(name, lines).build()
            shape = tuple(model(*inputs).shape)
        except Exception:  # The templates leave it to torch to say which sizes fit.
            shape = ()
        if len(shape) != 4 or not 0 < math.prod(shape) <= _LARGEST_TENSOR:
            self.parts = parts
            return latest
        self.lines += lines
        self.shapes[name] = shape
        return name

    def case(self, returned: str, more: list[str], dynamic_shapes: Any = None) -> Case:
        body = "\n    ".join([*self.lines, *more, f"return {returned}"])
        header = [f"# x: {self.shapes['x']}, dynamic: {dynamic_shapes}"]
        header += [f"# m.{name} = {source}" for name, source in self.parts.items()]
        source, scope = "\n".join([*header, f"def forward(m, x):\n    {body}"]), copy.copy(_SCOPE)
        exec(source, scope)
        parts = {name: functools.partial(eval, made, scope) for name, made in self.parts.items()}
        forward: Any = scope["forward"]
        return Case(source, forward, self.shapes["x"], parts=parts, dynamic_shapes=dynamic_shapes)


def _uses_sizes(*lines: str) -> bool:
    names = {name for line in lines for name in compile(line, "", "exec").co_names}
    return not names.isdisjoint("nchw")


def _convolution(g: _Writer, a: str) -> str:
    c = g.shapes[a][1]
    kernel = g.pick(1, 1, 2, 3, 3, 4, (1, 3))
    stride, groups = g.pick(1, 1, 2, kernel), g.pick(1, 1, 1, 2, c)
    kind = g.pick(*["Conv2d"] * 5, "ConvTranspose2d")
    extra = g.pick(
        "", "", ", padding=1", ", padding=1", ", bias=False", ", dilation=2", ", padding='same'"
    )
    layer = f"nn.{kind}({c}, {g.pick(c, 4, 8)}, {kernel}, {stride}, groups={groups}{extra})"
    return f"{g.part(layer)}({a})"


def _batch_norm(g: _Writer, a: str) -> str:
    norm = g.part(f"trained(nn.BatchNorm2d({g.shapes[a][1]}))")
    learning = f"F.batch_norm({a}, {norm}.running_mean, {norm}.running_var, training=True)"
    return g.pick(*[f"{norm}({a})"] * 4, learning)


def _activation(g: _Writer, a: str) -> str:
    return g.pick(
        *(f"{a}.relu()", f"{a}.relu_()", f"F.relu6({a})", f"F.hardtanh({a})", f"{a}.sigmoid()"),
        *(
            f"F.hardtanh({a}, 0.0, 4.0)",
            f"{a}.clamp(0, 6)",
            f"{a}.clamp(0, 5)",
            f"{a}.clamp(min=0)",
        ),
    )


def _handwritten(g: _Writer, a: str) -> str:
    root, half = g.pick("math.sqrt(2)", "math.sqrt(2)", "1.5"), g.pick(0.5, 0.5, 0.4)
    gain = g.part(f"nn.Parameter(torch.rand({g.shapes[a][3]}))")
    power, axis = g.pick(2, 2, 4), g.pick(-1, -1, 1)
    spread = f"d.pow({power}).mean({g.pick(axis, axis, -2)}, keepdim=True) + {g.pick(1e-5, 0.5)}"
    return g.pick(
        f"{a} * {half} * (1 + torch.erf({a} / {root}))",
        f"d = {a} - {a}.mean({axis}, keepdim=True); d / torch.sqrt({spread})",
        f"d = {a}; d * torch.rsqrt({spread}) * {gain}",
    )


def _copy(g: _Writer, a: str) -> str:
    formats = ("contiguous(memory_format=torch.channels_last)", "contiguous()", "double().float()")
    return g.pick(
        f"{a}.clone()", f"{a}.clone()", f"{a}[...]", f"{a}.detach()", f"{a}.{g.pick(*formats)}"
    )


def _space_to_depth(g: _Writer, a: str) -> str:
    r, s = g.pick((2, 2), (2, 2), (2, 2), (2, 1), (3, 3))
    order = g.pick(
        (0, 1, 3, 5, 2, 4),
        (0, 3, 5, 1, 2, 4),
        (0, 1, 5, 3, 2, 4),
        (0, 1, 3, 5, 4, 2),
        (0, 1, 2, 4, 3, 5),
    )
    phases = g.random.sample([(0, 0), (0, 1), (1, 0), g.pick((1, 1), (1, 1), (0, 0))], 4)
    return g.pick(
        f"{a}.reshape(n, c, h // {r}, {r}, w // {s}, {s}).permute{order}"
        f"{g.pick('', '.contiguous()')}.reshape(n, c * {r * s}, h // {r}, w // {s})",
        f"torch.cat([{', '.join(f'{a}[:, :, {i}::2, {j}::2]' for i, j in phases)}], 1)",
        f"F.pixel_unshuffle({a}, {r})",
    )


def _depth_to_space(g: _Writer, a: str) -> str:
    split, order = g.pick(
        ("c // 4, 2, 2", (0, 1, 4, 2, 5, 3)), ("2, 2, c // 4", (0, 3, 4, 1, 5, 2))
    )
    order = g.pick(order, order, (0, 1, 2, 4, 3, 5))
    spelled = f"{a}.reshape(n, {split}, h, w).permute{order}.reshape(n, c // 4, 2 * h, 2 * w)"
    return g.pick(spelled, f"F.pixel_shuffle({a}, 2)")


def _shuffle(g: _Writer, a: str) -> str:
    return g.pick(
        f"{a}.reshape(n, 2, c // 2, h, w).transpose(1, {g.pick(2, 2, 3)}).reshape(n, c, h, w)",
        f"F.channel_shuffle({a}, 2)",
        f"left, right = {a}.chunk(2, 1); torch.cat([right.sin(), left], 1)",
        f"{a}[:, 1:]",
    )


def _pad(g: _Writer, a: str) -> str:
    amounts = g.pick((1, 1, 1, 1), (0, 1, 0, 1), (2, 2), (-1, -1, 0, 0), (0, 0, 0, 0, 1, 1))
    how = g.pick(
        "", "", "", ", value=1.5", f", mode='{g.pick('reflect', 'replicate', 'circular')}'"
    )
    return f"F.pad({a}, {amounts}{how})"


def _reduction(g: _Writer, a: str) -> str:
    op, dims = g.pick("sum", "mean"), g.pick((2, 3), (-1, -2), (1,), (3,), (0, 2, 3))
    return g.pick(
        f"{a}.{op}({dims}, keepdim=True)",
        f"{a} * {a}.{op}((2, 3)).sigmoid().view(n, c, 1, 1)",
        f"{a} + {a}.{op}({g.pick(0, (0, 1), (0, 1, 2), None)})",
        f"F.adaptive_avg_pool1d({a}.flatten(2), {g.pick(1, 2)}).unsqueeze(-1)",
        f"F.{g.pick('max', 'avg')}_pool2d({a}, 2)",
    )


def _troublesome(g: _Writer, a: str) -> str:
    c, (height, width) = g.shapes[a][1], g.shapes[a][2:]
    kernel, stride = g.pick(2, 3, 4), g.pick(1, 2, 4)
    window = f"{kernel}, {stride}, {g.pick(0, 1)}, ceil_mode={g.pick(True, False)}"
    hidden = f"torch.ones({height}, {width}).triu(1).bool()"
    if g.pick(True, False, False, False):
        layer = g.pick(
            f"nn.ConvTranspose2d({c}, {c}, {kernel}, {stride}, groups={g.pick(1, c)})",
            f"nn.Conv2d({c}, {c}, 2, padding='same')",
            f"trained(nn.InstanceNorm2d({c}, affine=True))",
        )
        return f"{g.part(layer)}({a})"
    return g.pick(
        f"F.{g.pick('max', 'avg')}_pool2d({a}, {window})",
        f"F.adaptive_{g.pick('max', 'avg')}_pool2d({a}, (3, 2))",
        f"F.interpolate({a}, None, {g.pick(2, 1.5)}, '{g.pick('nearest', 'bilinear')}')",
        f"F.normalize({a}, dim={g.pick(1, -1)})",
        f"{a}.masked_fill({hidden}, {g.pick('-math.inf', -1e4)}).softmax(-1)",
        f"torch.cat([{a}, torch.ones_like({a}[:, :1])], 1)",
    )


def _reshaping(g: _Writer, a: str) -> str:
    return g.pick(
        *(f"{a}.permute(0, 2, 3, 1)", f"{a}.transpose(2, 3)", f"{a}.reshape(n, c, h * w, 1)"),
        *(
            f"{a}.reshape(n, h, c, w)",
            f"{a}[:, :, 0].unsqueeze(-1)",
            f"{a}.softmax({g.pick(1, -1)})",
        ),
        f"{a}.flatten(2).transpose(1, 2).cos().transpose(1, 2).reshape(n, c, h, w)",
    )


def _attention(g: _Writer, a: str) -> str:
    c = g.shapes[a][1]
    norm, project = g.part(f"trained(nn.LayerNorm({c}))"), g.part(f"nn.Linear({c}, 12)")
    parts = g.pick("chunk(3, -1)", "reshape(n, h * w, 3, 4).permute(2, 0, 1, 3).unbind(0)")
    mixed = g.pick(
        "F.scaled_dot_product_attention(q, k, v)",
        g.pick(
            "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
            "F.scaled_dot_product_attention(q, k, v, torch.ones(h * w, h * w) > 0)",
        ),
        f"(q @ k.transpose(1, 2)).softmax({g.pick(-1, -1, 1)}) @ v",
        "q * k.sigmoid() + v",
    )
    kept = g.pick("", "[:, :1]", "[:, -2:]", "[:, 0][:, None]", "[..., 1:]")
    tokens = f"{norm}({a}.flatten(2).transpose(1, 2))"
    return f"q, k, v = {project}({tokens}).{parts}; ({mixed}){kept}.unsqueeze(1)"


def _joining(g: _Writer, a: str) -> str:
    b = g.like(a)
    gain = g.part(f"nn.Parameter(torch.randn({g.shapes[a][1]}, 1, 1))")
    return g.pick(
        f"{a} + {b}",
        f"{a} * {b}.tanh()",
        f"torch.cat([{a}, {b}], {g.pick(1, -1)})",
        f"{a} * {gain}",
    )


def _mutation(g: _Writer, a: str) -> str:
    other, state = g.pick(*g.shapes), g.part(f"torch.zeros({g.shapes[a][1]}, 1, 1)")
    return g.pick(
        f"{other}.mul_(-0.5); {a} + 1",
        f"{other}[:, :1].add_(1); {a} * 2",
        f"z = {a} * 2; z[{g.pick(':, 0', ':, :2', '..., 1::2', '-1')}] {g.pick('=', '*=')} 3; z",
        f"z = {a} * 2; z.{g.pick('chunk(2, 1)[-1]', 'transpose(1, 3)[:, 1:]')}.relu_(); z",
        f"old = {state}.clone(); {state}.add_({a}.detach()[0, :, :1, :1]); {a} + old",
    )


def _quantization(g: _Writer, a: str) -> str:
    return f"fake_quantize({a}.detach(){g.pick('', '', ', 0.25, 3')})"


def _branch(g: _Writer, a: str) -> str:
    first = g.pick("t.sin().clone().cos()", "t * t.sum(1).unsqueeze(1)", "t.relu()")
    operands = f"({a}.contiguous().detach(),)"
    return f"cond({a}.amax() > 1, lambda t: {first}, lambda t: t.clone(), {operands})"


_RARE = (_handwritten, _copy, _reduction, _reshaping, _joining, _mutation, _quantization)
# Passes match a layer together with its neighbours, so these are drawn as a unit.
_PHRASES: tuple[tuple[Callable[[_Writer, str], str], ...], ...] = (
    *((template,) for template in (*_RARE, _space_to_depth, _convolution, _branch, _attention)),
    *((template, _convolution) for template in (_space_to_depth, _shuffle, _pad)),
    (_troublesome,),
    (_convolution, _troublesome),
    (_convolution, _activation),
    (_convolution, _attention),
    (_convolution, _reduction),
    (_convolution, _batch_norm, _activation),
    (_convolution, _depth_to_space),
    (_convolution, _shuffle, _convolution),
    (_quantization, _copy, _quantization),
)


def graphs(max_phrases: int = 5) -> strategies.SearchStrategy[Case]:
    """Cases whose name is their source. Now and then ``torch.export`` rejects one."""
    # Hypothesis draws, and so shrinks, the list of phrases. Left to draw each detail as well, it
    # would favour the first option of each, and repeat itself.
    seeds = strategies.lists(strategies.integers(0, 2**32), min_size=2, max_size=max_phrases + 1)
    return seeds.map(_write)


def for_random_graphs(
    action: Callable[[Case], None], count: int, seed: int, phrases: int = 5
) -> None:
    """Call an action on some `graphs`, the same ones for the same seed."""
    settings = hypothesis.settings(
        max_examples=max(count, 1),
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )

    @hypothesis.seed(seed)
    @settings
    @hypothesis.given(graphs(phrases))
    def run(case: Case) -> None:
        action(case)

    if count:
        run()


def _write(seeds: list[int]) -> Case:
    writer = _Writer(seeds[0])
    for position, seed in enumerate(seeds[1:]):
        writer.random.seed(f"{seeds[0]} {position} {seed}")
        latest = None
        for template in writer.pick(*_PHRASES):
            latest = writer.add(template, latest)
            if writer.pick(*[False] * 7, True):  # Something comes between, or a second user.
                writer.add(writer.pick(*_RARE), latest)
    *earlier, last = writer.shapes
    returned = (
        f"{last}, {writer.pick(*earlier)}" if earlier and writer.pick(False, False, True) else last
    )
    axis = writer.pick(*[None] * 7, 0, 0, 2)
    return writer.case(returned, [], None if axis is None else ({axis: Dim.AUTO(max=32)},))
