"""Compare two programs that may round to other codes, as a backend's own passes make them do.

A rescale in place of a float product moves some values by one step of quantization, and depth
amplifies that without bound. Such a pass may also replace every node, and leave no border. So each
value of the new program that lies next to one of the old is replaced by it, wherever it occurs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine.ops import value
from et_passkit.engine.program import Program
from et_passkit.reporting.records import Verdict
from et_passkit.verification import tolerance
from et_passkit.verification.comparison import Mismatch
from et_passkit.verification.evaluator import CannotRun, Semantics
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.noise import sqnr_db
from et_passkit.verification.samples import CODES, input_mismatch

Nearness = Callable[[torch.Tensor, torch.Tensor], bool]

# A backend declares no error bounds. Its coarsest approximation that we know, Arm's arctangent, is
# within 3%, which is about what int8 itself costs a model.
_APPROXIMATION_DB = 30.0
# Two ways to break ties differ in at most half of all values. A wrong zero point moves every one.
_SHARE_ROUNDED_APART, _FEW = 0.5, 4
_FEWEST_LEVELS = 16  # A tensor with fewer, such as a mask, has no step that would be rounding.
_SAMPLED = 256  # Values, by which the nearest of many tensors is found.


def compare_in_lockstep(
    before: Program, after: Program, semantics: Semantics, samples: Sequence[Sequence[Any]]
) -> Verdict:
    """The verdict, unless it raises `Mismatch`. The first sample must run; others may not."""
    if input_mismatch(samples[0], [value(node) for node in after.user_inputs()]):
        return Verdict("unchecked", "it changes the types of the inputs")
    verdicts = []
    for sample in samples:
        try:
            verdicts.append(_on_sample(before, after, semantics, sample))
        except CannotRun as error:
            if not verdicts:
                return Verdict("unchecked", str(error))
    if doubt := next((verdict for verdict in verdicts if verdict.status != "verified"), None):
        return doubt
    how = max((verdict.detail for verdict in verdicts), key=len)
    return Verdict("verified", f"{how} on {len(verdicts)} inputs")


def _on_sample(
    before: Program, after: Program, semantics: Semantics, sample: Sequence[Any]
) -> Verdict:
    known: dict[Any, list[torch.Tensor]] = defaultdict(list)

    def record(node: Node, operands: Mapping[Node, Any], result: Any) -> Any:
        if isinstance(result, torch.Tensor) and result.numel():
            known[result.shape, result.dtype].append(result.clone())
        return result

    expected = _results(before, semantics.with_hook(record), sample)
    actual = _results(after, semantics, sample)
    if len(expected) != len(actual):
        return Verdict("unchecked", "it changes the number of results")
    for position, (old, new) in enumerate(zip(expected, actual, strict=True)):
        if old.numel() != new.numel():
            raise Mismatch(f"result {position} has shape {[*new.shape]}, not {[*old.shape]}")
        if old.is_floating_point() != new.is_floating_point():
            return Verdict("unchecked", f"it changes a result from {old.dtype} to {new.dtype}")
        if old.shape != new.shape:
            return Verdict("unchecked", "it changes the layout of a result")
    if all(map(_is_same, expected, actual)):
        return Verdict("verified", "exact")
    for is_near in (_is_rounding, _is_approximation):
        hook = _resynchronizer(known, is_near)
        if all(map(is_near, expected, _results(after, semantics.with_hook(hook), sample))):
            if is_near is _is_rounding:
                return Verdict("verified", "within rounding")
            return Verdict("unchecked", "it approximates: by more than rounding, and less than 3%")
    figures = list(map(_centred_db, expected, actual))
    worst = figures.index(min(figures))
    raise Mismatch(f"result {worst} is at {figures[worst]:.1f} dB of what it was")


def _results(program: Program, semantics: Semantics, sample: Sequence[Any]) -> list[torch.Tensor]:
    run = Eager(program, semantics)
    found = [*run(sample), *run.changed_inputs.values(), *run.changed_state]
    return [item for item in found if isinstance(item, torch.Tensor)]


def _resynchronizer(
    known: Mapping[Any, list[torch.Tensor]], is_near: Nearness
) -> Callable[[Node, Mapping[Node, Any], Any], Any]:
    def resynchronize(node: Node, operands: Mapping[Node, Any], result: Any) -> Any:
        alike = isinstance(result, torch.Tensor) and known.get((result.shape, result.dtype))
        if not alike:
            return result
        some = _some(result)
        distances = [float(tolerance.distance(_some(old), some).sum()) for old in alike]
        nearest = [old for old, d in zip(alike, distances, strict=True) if d == min(distances)]
        old = min(nearest, key=lambda old: float(tolerance.distance(old, result).sum()))
        return torch.empty_like(result).copy_(old) if is_near(old, result) else result

    return resynchronize


def _some(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten()[:: tensor.numel() // _SAMPLED | 1]


def _is_same(old: torch.Tensor, new: torch.Tensor) -> bool:
    return not tolerance.distance(old, new).any()


def _is_rounding(old: torch.Tensor, new: torch.Tensor) -> bool:
    error = tolerance.distance(old, new)
    moved = error[error > tolerance.plain_allowance(old)]
    if not len(moved):
        return True
    is_rare = len(moved) <= max(_SHARE_ROUNDED_APART * error.numel(), _FEW)
    return is_rare and float(moved.max()) <= 1.01 * _step(old)


def _step(tensor: torch.Tensor) -> float:
    """The distance between neighbouring codes, also where floats stand for them."""
    if not tensor.is_floating_point():
        return float(tensor.dtype in CODES)
    levels = tensor[tensor.isfinite()].unique()
    if len(levels) < 2:
        return 0.0
    return min(float(levels.diff().min()), float(levels.abs().max()) / _FEWEST_LEVELS)


def _is_approximation(old: torch.Tensor, new: torch.Tensor) -> bool:
    return _is_rounding(old, new) or _centred_db(old, new) >= _APPROXIMATION_DB


def _centred_db(old: torch.Tensor, new: torch.Tensor) -> float:
    """A zero point is no signal."""
    centre = old.double().mean() if old.dtype in CODES else 0
    return sqnr_db(old.double() - centre, new.double() - centre)
