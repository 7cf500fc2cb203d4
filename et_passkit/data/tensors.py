"""The reader ``tensors``: arrays from files, cut into the batches that a model takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit.contracts.errors import PasskitError, one_line, warn
from et_passkit.contracts.spec import canonical
from et_passkit.data.calls import Call
from et_passkit.data.files import files_in
from et_passkit.engine import Program, is_static, is_tensor, shape, value
from et_passkit.engine.internals import pytree
from et_passkit.engine.sizes import example_size
from et_passkit.toolchain.parts import Reader

_FORMATS = "Give a .npy, a .npz, or a .pt that holds only tensors, lists and dictionaries"


class TensorReader(Reader):
    suffixes = (".npy", ".npz", ".pt", ".pth")

    def read(self, path: Path, program: ExportedProgram, **options: Any) -> list[Call]:
        files = [f for f in files_in(path) if f == path or f.suffix.lower() in self.suffixes]
        return [call for file in files for call in _calls(file, program)]


def _calls(path: Path, program: ExportedProgram) -> Iterator[Call]:
    """Inputs that are no tensors keep the example's values."""
    nodes = Program(program).user_inputs()
    tensors = list(filter(is_tensor, nodes))
    arrays = _by_input(_read(path), tensors)
    batches = {node: _batches(arrays[node], node) for node in tensors}
    counts = {node.name: len(found) for node, found in batches.items()}
    if len(set(counts.values())) > 1:
        raise PasskitError(f"the inputs have unlike numbers of batches, {counts}. Trim them.")
    examples, tree = pytree.tree_flatten(program.example_inputs)
    pairs = list(zip(nodes, examples, strict=True))
    for index in range(min(counts.values())):
        flat = [batches[node][index] if node in batches else example for node, example in pairs]
        yield Call(*pytree.tree_unflatten(flat, tree))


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


def _by_input(data: Any, inputs: Sequence[Node]) -> dict[Node, list[torch.Tensor]]:
    """Accepts a container of the inputs, by name or in order, or a list of such containers."""
    if not all(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(data)):
        raise PasskitError(f"it holds more than tensors. {_FORMATS}.")
    names = [node.name for node in inputs]
    if isinstance(data, Mapping):
        keyed = {canonical(str(key)): item for key, item in data.items()}
        if all(canonical(name) in keyed for name in names):
            return {node: pytree.tree_leaves(keyed[canonical(node.name)]) for node in inputs}
        if len(inputs) > 1 and list(keyed) != [f"arr_{index}" for index in range(len(inputs))]:
            raise PasskitError(f"its arrays are {', '.join(keyed)}. Name them {', '.join(names)}.")
        data = list(data.values())
    if isinstance(data, list | tuple) and all(
        isinstance(call, list | tuple | Mapping) for call in data
    ):
        calls = [_by_input(call, inputs) for call in data]
        return {node: [array for call in calls for array in call[node]] for node in inputs}
    if len(inputs) == 1:
        return {inputs[0]: pytree.tree_leaves(data)}
    if not isinstance(data, list | tuple) or len(data) != len(inputs):
        raise PasskitError(
            f"the model has {len(inputs)} inputs. Give a .npz with {', '.join(names)}."
        )
    return {node: pytree.tree_leaves(item) for node, item in zip(inputs, data, strict=True)}


def _cast(array: torch.Tensor, node: Node) -> torch.Tensor:
    dtype = value(node).dtype
    cast = array.detach().to(dtype)
    if not dtype.is_floating_point and not torch.equal(cast.to(array.dtype), array):
        raise PasskitError(
            f"{node.name} is {dtype}, which cannot hold these {array.dtype} values. Convert them."
        )
    if dtype.is_floating_point and not array.is_floating_point():
        warn(
            f"The data for {node.name} is {array.dtype}, and is used without scaling. "
            "If these are raw pixels, preprocess them as the model expects."
        )
    return cast


def _batches(arrays: list[torch.Tensor], node: Node) -> list[torch.Tensor]:
    """Batches of the example's size, however the samples were grouped. The last is filled up."""
    wanted = shape(node)
    is_batched = len(wanted) > 1
    alike: dict[torch.Size, list[torch.Tensor]] = {}
    for array in arrays:
        for sample in _samples(_cast(array, node), wanted[is_batched:], node):
            alike.setdefault(sample.shape, []).append(sample)
    if not alike:
        raise PasskitError(f"it holds no samples for {node.name}. Give some.")
    if not is_batched:
        return [sample for samples in alike.values() for sample in samples]
    size = example_size(wanted[0])
    return [
        torch.stack([samples[(start + i) % len(samples)] for i in range(size)]).contiguous()
        for samples in alike.values()
        for start in range(0, len(samples), size)
    ]


def _samples(array: torch.Tensor, sizes: Sequence[Any], node: Node) -> list[torch.Tensor]:
    rank = len(sizes)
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
