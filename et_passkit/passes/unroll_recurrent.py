"""``core.unroll_recurrent``"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import Editor, Program, arguments, op_name, require, shape
from et_passkit.passes.legalising import Legalising, require_plain_floats, substitute_results

State = tuple[Tensor, ...]
_MOST_CELLS = 512  # Of some 15 operators each. Vendors' compilers take minutes for this many.


def _lstm(fed: Tensor, recurrent: Tensor, state: State) -> State:
    write, keep, new, show = (fed + recurrent).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru(fed: Tensor, recurrent: Tensor, state: State) -> State:
    gated = 2 * state[0].shape[-1]
    reset, keep = (fed[..., :gated] + recurrent[..., :gated]).sigmoid().chunk(2, -1)
    new = (fed[..., gated:] + reset * recurrent[..., gated:]).tanh()
    return (new + keep * (state[0] - new),)


_CELLS: dict[str, Callable[[Tensor, Tensor, State], State]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda fed, recurrent, state: ((fed + recurrent).tanh(),),
    "rnn_relu": lambda fed, recurrent, state: ((fed + recurrent).relu(),),
}
_SINGLE = {f"{name}_cell": cell for name, cell in _CELLS.items()}


class UnrollRecurrent(Legalising[Node]):
    """A quantizer that sees a recurrent layer as one operator gives its insides no scales.

    lstm(x, (h, c))  ->  linear(x) for all steps at once, then linear(h) and the gates for each

    Traits:
        cell: It is a single step, such as an ``LSTMCell``.
    """

    anchors = (*_CELLS, *_SINGLE)
    verb = "unrolled"

    def match(self, node: Node, program: Program) -> Node | None:
        return node if self.is_wanted({"cell": op_name(node) in _SINGLE}) else None

    def check(self, node: Node, program: Program) -> None:
        args = arguments(node)
        require("batch_sizes" not in args, "its sequences are packed")
        require_plain_floats(args["input"], program)
        if op_name(node) in _CELLS:
            require(not (args["train"] and args["dropout"]), "it drops out")
            steps = shape(args["input"])[args["batch_first"]]
            cells = steps * args["num_layers"] * (1 + args["bidirectional"])
            require(cells <= _MOST_CELLS, f"it has {cells:,} cells, above {_MOST_CELLS}")

    def replace(self, node: Node, edit: Editor) -> None:
        name, args = op_name(node), arguments(node)
        state = [args["hx"]] if isinstance(args["hx"], Node) else list(args["hx"])
        if name in _SINGLE:
            weights = [args[key] for key in ("w_ih", "w_hh", "b_ih", "b_hh")]
            results = edit.emit(functools.partial(_one_step, name), args["input"], state, *weights)
        else:
            settings = (
                args[k] for k in ("has_biases", "num_layers", "bidirectional", "batch_first")
            )
            layers = functools.partial(_layers, name, *settings)
            results = edit.emit(layers, args["input"], state, list(args["params"]))
        substitute_results(edit, node, results)


def _one_step(name: str, x: Tensor, state: State, *weights: Tensor) -> State:
    fed, recurrent = (functional.linear(y, *weights[k::2]) for k, y in enumerate((x, state[0])))
    return _SINGLE[name](fed, recurrent, state)


def _layers(
    name: str,
    has_biases: bool,
    depth: int,
    bidirectional: bool,
    batch_first: bool,
    x: Tensor,
    initial: Sequence[Tensor],
    parameters: Sequence[Tensor],
) -> State:
    """Every value keeps its time axis, of one step, so that joining them is a ``cat``."""
    time, directions = int(batch_first), 1 + bidirectional
    share = len(parameters) // (depth * directions)
    finals = []
    for layer in range(depth):
        sequences = []
        for direction in range(directions):
            index = layer * directions + direction
            own = list(parameters[index * share : (index + 1) * share])
            projection = own.pop() if share % 2 else None
            weights = own if has_biases else [*own, None, None]
            fed = functional.linear(x, weights[0], weights[2])  # type: ignore[arg-type]
            state = tuple(part[index].unsqueeze(time) for part in initial)
            outputs = {}
            for step in range(x.shape[time])[:: -1 if direction else 1]:
                recurrent = functional.linear(state[0], weights[1], weights[3])  # type: ignore[arg-type]
                now = torch.ops.aten.slice(fed, time, step, step + 1)
                state = _CELLS[name](now, recurrent, state)
                if projection is not None:
                    state = functional.linear(state[0], projection), *state[1:]
                outputs[step] = state[0]
            sequences.append(_joined([outputs[step] for step in sorted(outputs)], time))
            finals.append([part.transpose(0, 1) if batch_first else part for part in state])
        x = _joined(sequences, 2)
    return x, *(_joined(parts, 0).clone() for parts in zip(*finals, strict=True))


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(parts), dim) if len(parts) > 1 else parts[0]
