"""How many wrong passes verification catches. Each pass makes one small mutation in one model.

An oracle that shares no code with the verifier says which mutants change a result: it runs both
modules eagerly on some hundred inputs.
"""

from __future__ import annotations

import argparse
import copy
import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from benchmarks.mutation_models import MODELS
from et_passkit import PassSpec, VerificationError
from et_passkit.engine import is_tensor, op_name, value
from et_passkit.reporting.tables import format_table
from et_passkit.testing import Case, plan_of

aten = torch.ops.aten
_LOOK_ALIKES = (
    "ge.Scalar gt.Scalar, le.Scalar lt.Scalar, ge.Tensor gt.Tensor, eq.Scalar ne.Scalar, "
    "add.Tensor sub.Tensor, maximum.default minimum.default, amax.default amin.default, "
    "floor.default trunc.default, round.default floor.default, mean.dim sum.dim_IntList, "
    "relu.default abs.default, relu.default relu6.default, silu.default hardswish.default, "
    "sigmoid.default hardsigmoid.default, gelu.default silu.default, sqrt.default rsqrt.default, "
    "remainder.Scalar fmod.Scalar, softmax.int log_softmax.int, argmax.default argmin.default"
)
# A difference is a change where it is above this share of a result's size: some tens of times
# the rounding of these small models in float32, and two to four roundings in half precision.
_THRESHOLD = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Mutant:
    kind: str
    node: str
    description: str
    edit: Callable[[Node], None]

    def __call__(self, module: GraphModule) -> None:
        self.edit(next(node for node in module.graph.nodes if node.name == self.node))


def mutants(program: ExportedProgram) -> Iterator[Mutant]:
    pairs = [[_operator(name) for name in pair.split()] for pair in _LOOK_ALIKES.split(",")]
    for node in program.graph.nodes:
        if not is_tensor(node) or op_name(node) in ("placeholder", "getitem"):
            continue
        mutant = functools.partial(Mutant, node=node.name)
        for pair in (pair for pair in pairs if node.target in pair):
            other = pair[1 - pair.index(node.target)]
            retarget = functools.partial(_set, "target", other)
            yield mutant("another operator", description=str(other), edit=retarget)
        for position, argument in enumerate(node.args):
            for kind, new in _other_literals(argument):
                update = functools.partial(_set_argument, position, new)
                yield mutant(kind, description=f"argument {position} = {new}", edit=update)
            if is_tensor(argument) and _are_alike(argument, node):
                bypass = functools.partial(_bypass, position)
                yield mutant("operator dropped", description=f"for {argument}", edit=bypass)
        if len(node.args) > 1 and all(map(is_tensor, node.args[:2])):
            swap = functools.partial(_set, "args", None)
            yield mutant("operands swapped", description="", edit=swap)


def _operator(name: str) -> Any:
    packet, overload = name.split(".")
    return getattr(getattr(aten, packet), overload)


def _other_literals(argument: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(argument, bool):
        yield "flag flipped", not argument
    elif isinstance(argument, int):
        yield from (("integer off by one", argument + step) for step in (1, -1))
        if argument > 8:
            yield "integer halved", argument // 2
    elif isinstance(argument, float) and argument:
        yield "float 3% off", argument * 1.03
        yield "float dropped", 0.0


def _are_alike(one: Node, other: Node) -> bool:
    return (str(value(one).shape), value(one).dtype) == (
        str(value(other).shape),
        value(other).dtype,
    )


def _set(field: str, new: Any, node: Node) -> None:
    setattr(node, field, (node.args[1], node.args[0], *node.args[2:]) if new is None else new)


def _set_argument(position: int, new: Any, node: Node) -> None:
    node.update_arg(position, new)


def _bypass(position: int, node: Node) -> None:
    source: Any = node.args[position]
    with node.graph.inserting_before(node):
        fresh = node.graph.call_function(aten.clone.default, (source,))
    fresh.meta = dict(node.meta)
    node.replace_all_uses_with(fresh)
    node.graph.erase_node(node)


def oracle_inputs(case: Case, program: ExportedProgram) -> list[torch.Tensor]:
    """Many scales, grids of round values, sparse and non-finite values, and every dynamic size."""
    (example,), generator = case.build()[1], torch.Generator().manual_seed(7)
    limits = next(iter(program.range_constraints.values()), None)
    lengths = range(int(limits.lower), int(limits.upper) + 1, 7) if limits else ()
    shapes = [example.shape] * 8 + [(length, *example.shape[1:]) for length in lengths]
    found = [example, torch.zeros_like(example)]
    for position, shape in enumerate(shapes):
        normal = torch.randn(shape, generator=generator)
        some = torch.rand(shape, generator=generator) < 0.1
        if not example.is_floating_point():
            found += [(normal * scale).to(example.dtype) for scale in (1, 4, 30)]
            found += [(normal.abs() * 3).to(example.dtype)]
            continue
        kinds = [normal * 10.0**power for power in range(-4, 4)]
        kinds += [(normal * 4).round() / grid for grid in (1, 2, 4, 10)]
        kinds += [normal.masked_fill(some, fill) for fill in (0, math.nan, math.inf, -math.inf)]
        found += [x.to(example.dtype) for x in (kinds if position < 8 else [normal])]
    return found


def _result(module: GraphModule, x: torch.Tensor) -> Any:
    try:
        with torch.no_grad():
            return module(x.clone())
    except Exception:
        return None


def changes_a_result(module: GraphModule, baseline: list[tuple[torch.Tensor, Any]]) -> bool:
    for x, old in baseline:
        new = _result(module, x)
        if new is None or (old.shape, old.dtype) != (new.shape, new.dtype):
            return True
        defined = old.isfinite()
        error, size = (old.double() - new.double())[defined].abs(), old[defined].double().abs()
        allowed = _THRESHOLD.get(old.dtype, 0) * size.clamp(min=size.square().mean().sqrt())
        if not (error <= allowed).all():
            return True
    return False


def verdict_on(mutant: Mutant, program: ExportedProgram) -> str:
    def wrong(module: GraphModule) -> None:
        mutant(module)
        inputs = [value(node) for node in module.graph.find_nodes(op="placeholder")]
        # A real pass leaves true shapes. Stale ones would be caught without running anything.
        FakeTensorProp(module, inputs[-1].fake_mode).propagate_dont_convert_inputs(*inputs)

    plan = plan_of(PassSpec("mutation.wrong", lambda: wrong), stage="pre_quant")
    try:
        plan.pre_quant(program)
    except VerificationError:
        return "caught"
    return plan.report.verdict


def examine(case: Case) -> Iterator[tuple[Mutant, bool, str]]:
    """Each mutant that keeps the example's shape and dtype, whether it is wrong, its verdict."""
    model, (example,) = case.build()
    program = torch.export.export(model, (example,), dynamic_shapes=case.dynamic_shapes)
    original = program.module(check_guards=False)
    results = ((x, _result(original, x)) for x in oracle_inputs(case, program))
    baseline = [(x, result) for x, result in results if result is not None]
    for mutant in mutants(program):
        module = copy.deepcopy(original)
        mutant(module)
        module.recompile()
        first, usual = _result(module, example), baseline[0][1]
        if first is not None and (first.shape, first.dtype) == (usual.shape, usual.dtype):
            yield mutant, changes_a_result(module, baseline), verdict_on(mutant, program)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    wrong, caught, others = Counter[str](), Counter[str](), Counter[str]()
    for name in parser.parse_args().models:
        for mutant, is_wrong, verdict in examine(MODELS[name]):
            if not is_wrong:
                others[verdict] += 1
            else:
                wrong[mutant.kind] += 1
                caught[mutant.kind] += verdict == "caught"
            if is_wrong != (verdict == "caught"):
                what = "Missed" if is_wrong else "Caught, though the oracle saw no change"
                print(
                    f"{what}: {name}, {mutant.node}, {mutant.kind} {mutant.description}", flush=True
                )
    rows = [(kind, wrong[kind], caught[kind]) for kind in sorted(wrong)]
    rows.append(("all", wrong.total(), caught.total()))
    print(format_table(("mutation", "changes a result", "caught"), rows))
    share = caught.total() / wrong.total()
    print(f"Caught {share:.1%}. Where the oracle saw no change: {dict(others)}")
    return share < 0.95


if __name__ == "__main__":
    sys.exit(main())
