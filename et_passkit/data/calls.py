"""The calls that a model is calibrated or validated on, checked before they are used."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from et_passkit.contracts.errors import PasskitError
from et_passkit.data.labels import Labels, without_label
from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import value
from et_passkit.engine.program import Program
from et_passkit.engine.sizes import has_plain_strides, plain_order
from et_passkit.verification.samples import in_dim_order_of, input_mismatch, laid_out


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Spool(Sequence[Call]):
    """Batches that can be read only once, kept on disk so that memory does not grow with them."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._folder, self._trees = tempfile.mkdtemp(prefix="et-passkit-"), []
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        for leaves, tree in map(pytree.tree_flatten, map(copied, calls)):
            torch.save(leaves, Path(self._folder, str(len(self))))
            self._trees.append(tree)

    def __len__(self) -> int:
        return len(self._trees)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(position := range(len(self))[index], range):
            return [self[k] for k in position]
        leaves = torch.load(Path(self._folder, str(position)), weights_only=True)
        return pytree.tree_unflatten(leaves, self._trees[position])


def on_disk(calls: Iterable[Call]) -> Sequence[Call]:
    return _Spool(calls)


def checked_calls(
    program: ExportedProgram, example: Call, sources: Sequence[Iterable[Any]], purpose: str
) -> tuple[Sequence[Call], Labels | None]:
    """The batches of all sources, which can be read many times, and their labels if all have one.

    ``purpose`` is the name of the user's argument.
    """
    labels: list[Any] = []
    calls = _checked(program, example, sources, purpose, labels)
    is_held = all(isinstance(one, list | tuple) for one in sources)
    kept = list(calls) if is_held else _Spool(calls)
    if any(label is None for label in labels):
        return kept, None
    counts = [own.folders for own in map(_labels_of, sources) if own and own.folders]
    return kept, Labels(labels, min(counts, default=None))


def _checked(
    program: ExportedProgram, example: Call, sources: Sequence[Any], purpose: str, labels: list[Any]
) -> Iterator[Call]:
    expected = [value(node) for node in Program(program).user_inputs()]
    pairs = (pair for batches in sources for pair in _labelled(batches, len(expected), purpose))
    for count, (batch, label) in enumerate(pairs, 1):
        call = in_order_of(example, as_call(batch))
        if problem := input_mismatch(pytree.tree_leaves(call), expected):
            raise PasskitError(
                f"{purpose.title()} batch {count} does not fit the model: {problem}. Each batch "
                "is a tuple like the example inputs. Labels, which are integers, may follow them."
            )
        require_finite(call, f"{purpose.title()} batch {count}", example)
        leaves, tree = pytree.tree_flatten(call)
        labels.append(label)
        yield pytree.tree_unflatten(list(map(in_dim_order_of, leaves, expected)), tree)
    if not labels:
        raise PasskitError(f"{purpose} is empty. Give some batches.")


def _labelled(batches: Any, inputs: int, purpose: str) -> Iterable[tuple[Any, Any]]:
    if isinstance(batches, torch.Tensor):
        raise PasskitError(f"{purpose} is one tensor. Give a list of batches, such as [tensor].")
    if isinstance(batches, Mapping | int | float):
        raise PasskitError(
            f"{purpose} is a {type(batches).__name__}. Give a list of batches, each like the "
            "example inputs."
        )
    if labels := _labels_of(batches):
        return zip(batches, labels.batches, strict=True)
    return (without_label(batch, inputs) for batch in batches)


def _labels_of(batches: Any) -> Labels | None:
    return found if isinstance(found := getattr(batches, "labels", None), Labels) else None


def only_tensor(call: Call, data: str) -> tuple[torch.Tensor, Callable[[torch.Tensor], Call]]:
    """A call's one tensor, and a function that gives the call with another in its place."""
    leaves, tree = pytree.tree_flatten(call)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if len(tensors) != 1:
        raise PasskitError(
            f"{data} suit a model with one input, and this has {len(tensors)}. Give arrays."
        )
    (own,) = tensors
    return own, lambda new: pytree.tree_unflatten([new if x is own else x for x in leaves], tree)


def in_order_of(example: Call, call: Call) -> Call:
    """With its keywords in the example's order, which is that of the program's inputs."""
    if call.kwargs.keys() != example.kwargs.keys():
        return call
    return Call(call.args, {name: call.kwargs[name] for name in example.kwargs})


def require_finite(call: Call, name: str, example: Call | None = None) -> None:
    """One NaN or infinity would become the range of every tensor that it reaches.

    Minus infinity is meant in an attention mask: beside zeros alone, or where the example has it.
    """
    given = pytree.tree_leaves(call)
    examples = [None] * len(given) if example is None else pytree.tree_leaves(example)
    for position, (item, usual) in enumerate(zip(given, examples, strict=True)):
        if not (isinstance(item, torch.Tensor) and item.is_floating_point()):
            continue
        finite, hidden = item.isfinite(), item.isneginf()
        is_mask = not item[finite].any() or (usual is not None and usual.isneginf().any())
        if not (finite | hidden if is_mask else finite).all():
            raise PasskitError(
                f"{name} holds NaN or infinity in input {position}, which no scale "
                "can cover. Remove or repair that batch."
            )


def as_call(inputs: Any) -> Call:
    """Positional inputs, one input alone, or a dictionary of keyword inputs."""
    if isinstance(inputs, Call):
        return inputs
    if isinstance(inputs, Mapping):
        return Call((), dict(inputs))
    return Call(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})


def plainly_strided(call: Call) -> Call:
    """The call itself, unless a tensor lies in memory in a way that no program can take."""

    def is_plain(item: Any) -> bool:
        return not isinstance(item, torch.Tensor) or has_plain_strides(item)

    if all(map(is_plain, pytree.tree_leaves(call))):
        return call
    return pytree.tree_map(
        lambda x: x if is_plain(x) else laid_out(x.detach(), plain_order(x)), call
    )


def with_distinct_tensors(call: Call) -> Call:
    """The call itself, unless it has one tensor twice. Export would read both from one input."""
    leaves, tree = pytree.tree_flatten(call)
    first = {id(x): k for k, x in reversed(list(enumerate(leaves))) if isinstance(x, torch.Tensor)}
    if repeated := [k for k, x in enumerate(leaves) if first.get(id(x), k) != k]:
        own = [x.detach().clone() if k in repeated else x for k, x in enumerate(leaves)]
        return pytree.tree_unflatten(own, tree)
    return call


def spread(batches: Sequence[Any], count: int) -> list[Any]:
    """At most so many, from the first to the last at even steps."""
    last, steps = len(batches) - 1, max(count - 1, 1)
    return [batches[k] for k in sorted({round(step * last / steps) for step in range(count)})]


def is_held_out(batch: int) -> bool:
    """Every fourth is kept from what is fitted to the data, to judge that by."""
    return batch % 4 == 1


def copied(call: Call) -> Call:
    """With tensors of its own: a loader may refill the same ones, and a model may write to them."""
    return pytree.tree_map_only(torch.Tensor, torch.clone, call)
