"""The host's metrics, and those that a user names or gives."""

from __future__ import annotations

import statistics
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import canonical
from et_passkit.engine.internals import pytree
from et_passkit.planning.parts import Parts
from et_passkit.reporting.accuracy import OutputAccuracy
from et_passkit.toolchain.parts import Metric
from et_passkit.verification import outputs


class Sqnr(Metric):
    higher_is_better = True

    def measure(self, expected: Sequence[Any], actual: Sequence[Any]) -> float:
        return outputs.lowest_db(_compared(expected, actual))


class Cosine(Metric):
    higher_is_better = True

    def measure(self, expected: Sequence[Any], actual: Sequence[Any]) -> float:
        return outputs.worst_cosine(_compared(expected, actual))


class Share(Metric):
    """The share of samples that are right."""

    higher_is_better = True

    @abstractmethod
    def hits(self, expected: Sequence[Any], actual: Sequence[Any]) -> Tensor:
        """One boolean for each sample."""

    def measure(self, expected: Sequence[Any], actual: Sequence[Any]) -> float:
        return float(self.hits(expected, actual).double().mean())


class Agreement(Share):
    def hits(self, expected: Sequence[Any], actual: Sequence[Any]) -> Tensor:
        pairs = zip(classes_in(expected), classes_in(actual), strict=True)
        return min((old == new for old, new in pairs), key=lambda hits: hits.double().mean())


class Top1(Share):
    """A negative label counts for nothing. Among equal scores, the earlier class ranks higher."""

    needs_labels, ranks = True, 1

    def hits(self, expected: Sequence[Any], actual: Sequence[Any]) -> Tensor:
        found = []
        for batch, (given, rows) in enumerate(zip(expected, logits_in(actual)[0], strict=True), 1):
            labels = torch.as_tensor(given).flatten()
            if len(labels) != len(rows) or labels.max() >= rows.shape[1]:
                raise PasskitError(
                    f"batch {batch} has {len(labels)} labels of up to {labels.max()}, for "
                    f"{len(rows)} rows of {rows.shape[1]} classes. Give a number for each row"
                )
            best = rows.argsort(dim=1, descending=True, stable=True)[:, : self.ranks]
            found.append((best == labels[:, None]).any(1)[labels >= 0])
        return torch.cat(found)


class Top5(Top1):
    ranks = 5


class TokenAgreement(Share):
    """The positions at which the likeliest next token is the float model's."""

    def hits(self, expected: Sequence[Any], actual: Sequence[Any]) -> Tensor:
        old, new = ([rows.argmax(1) for rows in _token_logits(side)] for side in (expected, actual))
        return torch.cat(old) == torch.cat(new)


class Perplexity(Metric):
    """The labels are the tokens that follow. A negative one counts for nothing."""

    needs_labels, higher_is_better = True, False

    def measure(self, expected: Sequence[Any], actual: Sequence[Any]) -> float:
        losses = []
        for given, rows in zip(expected, _token_logits(actual), strict=True):
            labels = torch.as_tensor(given).flatten().long()
            if len(labels) != len(rows):
                raise PasskitError(f"a batch has {len(labels)} labels for {len(rows)} positions")
            known = labels >= 0
            losses.append(cross_entropy(rows[known].float(), labels[known], reduction="none"))
        return float(torch.cat(losses).double().mean().exp())


def _token_logits(batches: Sequence[Any]) -> list[Tensor]:
    """The first output of each batch, with a row for each position."""
    firsts = (pytree.tree_leaves(batch)[0] for batch in batches)
    return [logits.reshape(-1, logits.shape[-1]) for logits in firsts]


USUAL: dict[str, type[Share]] = {"top1": Top1, "top5": Top5, "agreement": Agreement}
"""What validation reports unasked, where the model and the data allow."""


class _MeanOf(Metric):
    """A user's function of one batch."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self._function = function

    def measure(self, expected: Sequence[Any], actual: Sequence[Any]) -> float:
        return statistics.fmean(map(float, map(self._function, expected, actual)))


def metrics_of(given: Any, parts: Parts, limited: Iterable[str] = ()) -> dict[str, Metric]:
    """``given`` has names of parts, or functions of one batch; alone, in a list, or by name."""
    if isinstance(given, str) or callable(given):
        given = [given]
    if isinstance(given, list | tuple):
        given = {getattr(one, "__name__", str(one)).strip("<> "): one for one in given}
    if not isinstance(given or {}, Mapping) or not all(
        isinstance(one, str) or callable(one) for one in (given or {}).values()
    ):
        raise PasskitError(
            f"metrics is {given!r}. Give the names of metrics, or functions by name, as in "
            "{'mse': lambda expected, actual: (expected - actual).square().mean()}."
        )
    named = {str(name): one for name, one in (given or {}).items()}
    named |= {name: name for name in limited if canonical(name) not in map(canonical, named)}
    return {
        name: _MeanOf(one) if callable(one) else parts.build("metric", one)
        for name, one in named.items()
    }


def logits_in(batches: Sequence[Any]) -> list[list[Tensor]]:
    """For each output that has logits, and for each batch: a row of them for each sample."""
    found, flat = [], list(map(pytree.tree_leaves, batches))
    for position, (path, item) in enumerate(pytree.tree_leaves_with_path(batches[0])):
        is_float = isinstance(item, Tensor) and item.is_floating_point()
        if is_float and (axis := outputs.class_axis(pytree.keystr(path), item)) is not None:
            found.append([own[position].movedim(axis, -1).flatten(0, -2) for own in flat])
    if not found:
        raise PasskitError("no output has a row of logits for each sample")
    return found


def classes_in(batches: Sequence[Any]) -> list[Tensor]:
    """For each output that has logits: the class of every sample."""
    return [torch.cat([rows.argmax(1) for rows in output]) for output in logits_in(batches)]


def _compared(expected: Sequence[Any], actual: Sequence[Any]) -> list[OutputAccuracy]:
    first, second = (list(map(pytree.tree_leaves, side)) for side in (expected, actual))
    return outputs.compare(first, second, pytree.tree_structure(expected[0]))
