"""Compare the outputs of two runs of a model over some batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from et_passkit.engine.internals import pytree
from et_passkit.reporting.accuracy import OutputAccuracy, PartAccuracy
from et_passkit.verification.joins import Parts
from et_passkit.verification.noise import EXACT_DB, Noise
from et_passkit.verification.tolerance import is_inexact

Outputs = Sequence[Sequence[Any]]
"""For each batch, the flat outputs."""

_DB_PER_NEPER = 10 / math.log(10)
_QUIET = 0.1  # As a share of the mean power of a joined output.
_LOUD, _FEWEST_ROWS = 1000, 3  # Times the median power of the rows in a sequence.


def compare(
    expected: Outputs, actual: Outputs, tree: Any = None, parts: Mapping[int, Parts] | None = None
) -> list[OutputAccuracy]:
    """One entry for each tensor. ``tree`` is how the model nests them, and gives their names.

    ``parts`` may go on past these batches.
    """
    tree = tree or pytree.tree_structure(list(range(len(expected[0]))))
    found = []
    for path, k in pytree.tree_leaves_with_path(
        pytree.tree_unflatten(range(tree.num_leaves), tree)
    ):
        if isinstance(expected[0][k], torch.Tensor):
            pairs = [(e[k], torch.as_tensor(a[k])) for e, a in zip(expected, actual, strict=True)]
            whole = _output(f"output{pytree.keystr(path)}", pairs)
            found.append(_with_parts(whole, pairs, parts[k]) if parts and k in parts else whole)
    return found


def judged(outputs: Sequence[OutputAccuracy]) -> list[OutputAccuracy]:
    """The distance between two indices means nothing, so they count only if there are no floats."""
    return [output for output in outputs if output.kind != "integers"] or list(outputs)


def worst_db(expected: Outputs, actual: Outputs, parts: Mapping[int, Parts] | None = None) -> float:
    return lowest_db(compare(expected, actual, parts=parts))


def lowest_db(outputs: Sequence[OutputAccuracy]) -> float:
    return min((output.sqnr_db for output in judged(outputs)), default=EXACT_DB)


def worst_cosine(outputs: Sequence[OutputAccuracy]) -> float:
    return min((output.cosine for output in judged(outputs)), default=1.0)


def top1_agreement(outputs: Sequence[OutputAccuracy]) -> float | None:
    return min((o.agreement or 0.0 for o in outputs if o.kind == "logits"), default=None)


def chance_db(outputs: Sequence[OutputAccuracy]) -> float:
    """By how much two equally good roundings may differ in SQNR: two standard deviations.

    The noise power of n values varies by √(2/n) of itself.
    """
    fewest = min((output.values for output in judged(outputs) if output.values), default=1)
    return 2 * _DB_PER_NEPER * math.sqrt(2 * 2 / fewest)


def _output(name: str, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> OutputAccuracy:
    noise = Noise()
    for expected, actual in pairs:
        noise.add(expected, actual)
    figures = noise.count, min(noise.sqnr_db, _quiet_rows_db(pairs)), noise.cosine
    if not is_inexact(pairs[0][0]):
        return OutputAccuracy(name, "integers", *figures, _share_equal(pairs, lambda x: x))
    if (axis := class_axis(name, pairs[0][0])) is None:
        return OutputAccuracy(name, "floats", *figures)
    return OutputAccuracy(name, "logits", *figures, _share_equal(pairs, lambda x: x.argmax(axis)))


def _quiet_rows_db(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> float:
    """A decoder's first token may be so loud that it hides what becomes of all the others."""
    if not all(e.dim() == 3 and e.is_floating_point() and e.shape == a.shape for e, a in pairs):
        return EXACT_DB
    powers = [expected.double().square().mean(-1) for expected, _ in pairs]
    every = torch.cat([power.flatten() for power in powers])
    limit = _LOUD * float(every.median()) if len(every) >= _FEWEST_ROWS else 0.0
    if not 0 < limit < float(every.max() if limit else 0):
        return EXACT_DB
    noise = Noise()
    for (expected, actual), power in zip(pairs, powers, strict=True):
        noise.add(expected[power < limit], actual[power < limit])
    return noise.sqnr_db


def _with_parts(
    whole: OutputAccuracy, pairs: list[tuple[torch.Tensor, torch.Tensor]], parts: Parts
) -> OutputAccuracy:
    """A part that is too quiet to show in the whole is judged by itself."""
    noises = [Noise() for _ in range(parts.count)]
    for (expected, actual), owners in zip(pairs, parts.owners[: len(pairs)], strict=True):
        if not expected.shape == actual.shape == owners.shape:
            return whole
        for number, noise in enumerate(noises):
            noise.add(expected[owners == number], actual[owners == number])
    power = sum(noise.signal for noise in noises) / max(whole.values, 1)
    hidden = [n.sqnr_db for n in noises if 0 < n.signal < _QUIET * power * n.count]
    rows = (
        PartAccuracy(f"part {number} of {parts.join}", noise.count, noise.sqnr_db, noise.cosine)
        for number, noise in enumerate(noises)
        if noise.count
    )
    return replace(whole, sqnr_db=min([whole.sqnr_db, *hidden]), parts=tuple(rows))


def class_axis(name: str, output: torch.Tensor) -> int | None:
    """Logits are one row of scores for each sample, or are called so."""
    if output.is_complex() or output.dim() < 2 or not output.numel():
        return None
    if output.shape[1] > 1 and output.shape[2:].numel() == 1:
        return 1
    return -1 if "logits" in name.casefold() else None


def _share_equal(
    pairs: list[tuple[torch.Tensor, torch.Tensor]], choice: Callable[[torch.Tensor], torch.Tensor]
) -> float:
    equal = sum(int((choice(e) == choice(a)).sum()) for e, a in pairs if e.shape == a.shape)
    total = sum(choice(expected).numel() for expected, _ in pairs)
    return equal / total if total else 1.0
