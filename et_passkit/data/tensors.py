"""The reader ``tensors``: arrays from files, cut into the batches that a model takes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit.contracts.errors import PasskitError, one_line
from et_passkit.contracts.spec import canonical
from et_passkit.data.calls import Call
from et_passkit.data.files import files_in, is_hidden
from et_passkit.engine import Program, is_static, is_tensor, shape, value
from et_passkit.engine.internals import pytree
from et_passkit.engine.sizes import example_size
from et_passkit.toolchain.parts import Reader

_FORMATS = "Give a .npy, a .npz, or a .pt that holds only tensors, lists and dictionaries"
_SCALING = ("scale", "mean", "std")


class _Batches(list[Call]):
    unused_options: Collection[str] = ()


class TensorReader(Reader):
    """Samples may have any leading axes or none, and any float type. They are batched anew.

    A ``.pt`` may hold tensors in lists and dictionaries, and is loaded without running pickled
    code. For several inputs, name the arrays after the arguments of ``forward``, or save them in
    that order.

    Options:
        key: For a model with one input, the name or the position of its array.
        scale, mean, std: Integers for a float input become ``(value * scale - mean) / std``.
    """

    suffixes = (".npy", ".npz", ".pt", ".pth")
    options = MappingProxyType(dict.fromkeys(("key", *_SCALING)))

    def read(self, path: Path, program: ExportedProgram, **options: Any) -> list[Call]:
        shown = (file for file in files_in(path) if not is_hidden(file, path))
        inputs, batches = list(filter(is_tensor, Program(program).user_inputs())), _Batches()
        batches.unused_options = _SCALING
        for file in (f for f in shown if f == path or f.suffix.lower() in self.suffixes):
            samples: dict[Node, list[torch.Tensor]] = {node: [] for node in inputs}
            for node, arrays in _by_input(_read(file), inputs, options.get("key")).items():
                for array in arrays:
                    if _needs_scaling(array, node, options):
                        array, batches.unused_options = _scaled(array, node, options), ()
                    samples[node] += _samples(_cast(array, node), node)
            batches += _calls(samples, program)
        return batches


def _calls(samples: Mapping[Node, list[torch.Tensor]], program: ExportedProgram) -> Iterator[Call]:
    """Batches of the example's size, however the samples were grouped. The last is filled up.

    Samples of one size go together, each with its partners. Other inputs keep the example's values.
    """
    rows = {node: example_size(shape(node)[0]) if _is_batched(node) else 1 for node in samples}
    counts = {node.name: math.ceil(len(own) / rows[node]) for node, own in samples.items()}
    if empty := [name for name, count in counts.items() if not count]:
        raise PasskitError(f"it holds no samples for {empty[0]}. Give some.")
    if len(set(counts.values())) > 1:
        raise PasskitError(f"the inputs have unlike numbers of batches, {counts}. Trim them.")
    # Inputs with unlike batch sizes are partners only batch by batch.
    steps = rows if len(set(rows.values())) > 1 else dict.fromkeys(rows, 1)
    if len({math.ceil(len(own) / steps[node]) for node, own in samples.items()}) > 1:
        raise PasskitError("the inputs have unlike numbers of samples. Trim them.")
    alike: dict[Any, list[dict[Node, list[torch.Tensor]]]] = {}
    for k in range(min(math.ceil(len(own) / steps[node]) for node, own in samples.items())):
        partners = {n: _filled(own, k * steps[n], steps[n]) for n, own in samples.items()}
        sizes = tuple(sample.shape for own in partners.values() for sample in own)
        alike.setdefault(sizes, []).append(partners)
    examples, tree = pytree.tree_flatten(program.example_inputs)
    flat = dict(zip(Program(program).user_inputs(), examples, strict=True))
    size = min(rows[node] // steps[node] for node in rows)
    for group in alike.values():
        for start in range(0, len(group), size):
            for node in samples:
                own = [sample for one in _filled(group, start, size) for sample in one[node]]
                flat[node] = torch.stack(own).contiguous() if _is_batched(node) else own[0]
            yield Call(*pytree.tree_unflatten(list(flat.values()), tree))


def _filled(items: Sequence[Any], start: int, count: int) -> list[Any]:
    return [items[(start + k) % len(items)] for k in range(count)]


def _is_batched(node: Node) -> bool:
    return len(shape(node)) > 1


def _read(path: Path) -> Any:
    try:
        if path.suffix.lower() in (".pt", ".pth"):
            return torch.load(path, map_location="cpu", weights_only=True)
        loaded = np.load(path, allow_pickle=False)
        arrays = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        return pytree.tree_map(
            lambda a: torch.from_numpy(a.astype(a.dtype.newbyteorder("="))), arrays
        )
    except Exception as error:
        kind = type(error).__name__ if "weights_only" in str(error) else one_line(error)
        raise PasskitError(
            f"it is damaged, or holds pickled objects ({kind}). {_FORMATS}."
        ) from error


def _by_input(data: Any, inputs: Sequence[Node], key: Any) -> dict[Node, list[torch.Tensor]]:
    """Accepts a container of the inputs, by name or in order, or a list of such containers."""
    if not all(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(data)):
        raise PasskitError(f"it holds more than tensors. {_FORMATS}.")
    if len(inputs) == 1:
        return {inputs[0]: _of_one_input(data, inputs[0].name, key, is_one_call=False)}
    names = [node.name for node in inputs]
    if isinstance(data, Mapping):
        keyed = {canonical(str(key)): item for key, item in data.items()}
        if all(canonical(name) in keyed for name in names):
            return {node: pytree.tree_leaves(keyed[canonical(node.name)]) for node in inputs}
        if list(keyed) != [f"arr_{index}" for index in range(len(inputs))]:
            raise PasskitError(f"its arrays are {', '.join(keyed)}. Name them {', '.join(names)}.")
        data = list(data.values())
    if isinstance(data, list | tuple) and all(
        isinstance(call, list | tuple | Mapping) for call in data
    ):
        calls = [_by_input(call, inputs, key) for call in data]
        return {node: [array for call in calls for array in call[node]] for node in inputs}
    if not isinstance(data, list | tuple) or len(data) != len(inputs):
        raise PasskitError(
            f"the model has {len(inputs)} inputs. Give a .npz with {', '.join(names)}."
        )
    return {node: pytree.tree_leaves(item) for node, item in zip(inputs, data, strict=True)}


def _of_one_input(data: Any, name: str, key: Any, is_one_call: bool) -> list[torch.Tensor]:
    """Several arrays are batches if they are listed or numbered. Else one may be the targets."""
    if isinstance(data, torch.Tensor):
        return [data]
    is_named = isinstance(data, Mapping)
    items = {canonical(str(k)): item for k, item in (data.items() if is_named else enumerate(data))}
    if not is_named and not any(isinstance(item, torch.Tensor) for item in data):
        return [array for call in data for array in _of_one_input(call, name, key, True)]
    if (wanted := canonical(str(name if key is None else key))) in items:
        return pytree.tree_leaves(items[wanted])
    is_numbered = len({known.rstrip("_-0123456789") for known in items}) == 1
    is_series = isinstance(data, list) or (is_numbered and len(items) > 2)
    if key is not None or (len(items) > 1 and (is_one_call or not is_series)):
        raise PasskitError(
            f"its arrays are {', '.join(items)}, and the model has one input. Name that array "
            f"{name}, or say which it is with the reader option key, as in key={next(iter(items))}."
        )
    return pytree.tree_leaves(data)


def _needs_scaling(array: torch.Tensor, node: Node, options: Mapping[str, Any]) -> bool:
    """Zeros and ones are a mask, unless they are bytes for which a scaling is given."""
    if array.is_floating_point() or array.is_complex() or not value(node).is_floating_point():
        return False
    is_given = any(options.get(name) is not None for name in _SCALING)
    return (is_given and array.dtype == torch.uint8) or not array.bool().to(array).equal(array)


def _scaled(array: torch.Tensor, node: Node, options: Mapping[str, Any]) -> torch.Tensor:
    scale, mean, std = map(options.get, _SCALING)
    if scale is None and (array.dtype != torch.uint8 or (mean, std) == (None, None)):
        raise PasskitError(
            f"it is {array.dtype}, and {node.name} takes floats. Say how they are scaled: with the "
            "reader option scale, which may be 1, or for pixels of 0 to 255 with mean and std."
        )

    def by_channel(numbers: Any) -> torch.Tensor:
        found, sizes = torch.tensor(numbers, dtype=torch.float32).flatten(), shape(node)
        if len(found) == 1 or (len(sizes) > 2 and len(found) == sizes[-3]):
            return found.view(-1, 1, 1) if len(found) > 1 else found[0]
        if len(found) != sizes[-1]:
            raise PasskitError(f"{node.name} has no {len(found)} channels. Mend mean and std.")
        return found

    floats = array / 255 if scale is None else array * float(scale)
    return (floats - by_channel(mean or 0)) / by_channel(1 if std is None else std)


def _cast(array: torch.Tensor, node: Node) -> torch.Tensor:
    dtype = value(node).dtype
    cast = array.detach().to(dtype)
    if not dtype.is_floating_point and not torch.equal(cast.to(array.dtype), array):
        raise PasskitError(
            f"{node.name} is {dtype}, which cannot hold these {array.dtype} values. Convert them."
        )
    return cast


def _samples(array: torch.Tensor, node: Node) -> list[torch.Tensor]:
    rank = len(sizes := shape(node)[_is_batched(node) :])
    if _ends_in(array, sizes):
        return list(array[None].flatten(end_dim=-rank - 1))
    advice = "Resize or preprocess the data as the model expects"
    if 1 < rank <= array.dim() and _ends_in(array.movedim(-1, -rank), sizes):
        advice = f"It looks channels-last; save np.moveaxis(data, -1, {-rank}) instead"
    takes = list(shape(node))
    raise PasskitError(
        f"it has shape {list(array.shape)}, and {node.name} takes {takes}. {advice}."
    )


def _ends_in(array: torch.Tensor, sizes: Sequence[Any]) -> bool:
    tail = array.shape[array.dim() - len(sizes) :]
    return array.dim() >= len(sizes) and all(
        not is_static(s) or s == n for s, n in zip(sizes, tail, strict=True)
    )
