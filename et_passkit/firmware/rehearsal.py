"""Call each method on its example in the simulator, for a test on the board to do the same."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from et_passkit.accuracy.simulation import RuntimeSimulator, Simulator
from et_passkit.data.streams import has_state
from et_passkit.engine.program import Program
from et_passkit.lowering import order
from et_passkit.lowering.lowered import Lowered, history_of, lowered_method, played_after
from et_passkit.lowering.unit import Method
from et_passkit.quantization.integer_io import as_codes, as_floats, as_stored, io_of
from et_passkit.quantization.pt2e import tensors_of
from et_passkit.reporting.deployment import IO
from et_passkit.verification.interpreter import Eager


@dataclass(frozen=True)
class Take:
    """One call, with the runtime's own inputs and outputs."""

    method: str
    inputs: list[Any]
    outputs: list[Any]
    ran_on: str


class Rehearsal:
    """Each call finds the state that those before it have left, in buffers and in ports."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered, self._history = lowered, history_of(lowered)
        self._ports: dict[str, torch.Tensor] = {}
        self.takes: list[Take] = []

    def play(self) -> list[Take]:
        """Every method in order, and with any state all again, to show that it is kept."""
        methods = self._history.unit.methods.values()
        rounds = 1 + any(has_state(Program(one.model), one.feedback) for one in methods)
        for method in [*methods] * rounds:
            self.call(method)
        return self.takes

    def call(self, method: Method) -> Take:
        io, names = self.io(method), state_names(method)
        inputs = as_codes(method.inputs or [], io.inputs)
        for position, name in names.items():
            inputs[position] = self._ports.setdefault(name, inputs[position])
        inputs = as_stored(inputs, io.inputs)
        with self._simulator(method, io) as simulator:
            written, floats = simulator.run(as_floats(inputs, io.inputs))
        outputs = as_codes(floats, io.outputs)
        self._ports |= {name: outputs[method.feedback[k]] for k, name in names.items()}
        results = as_stored([*map(written.get, io.written), *outputs], io.runtime_outputs)
        self.takes.append(Take(method.name, inputs, results, simulator.ran_on))
        return self.takes[-1]

    def io(self, method: Method) -> IO:
        return io_of(self._lowered.exported_program(method.name), method.codes, method.feedback)

    def _simulator(self, method: Method, io: IO) -> Simulator:
        """A new one for each call, since methods that share a buffer take turns with it."""
        route, methods = self._history.routes[method.name], self._history.unit.methods
        own = lowered_method(self._lowered, method, route)
        earlier = [
            take
            for take in self.takes
            if take.method == method.name or (method.shared and methods[take.method].shared)
        ]
        if Program(own.program).mutated and (earlier or method.shared):
            own = played_after(own, self._lowered, [(t.method, t.inputs) for t in earlier])
            if not isinstance(route.devices[0], RuntimeSimulator):
                own = replace(own, program=self._primed(method, earlier).source)
        return Simulator(own, route.devices, io)

    def _primed(self, method: Method, earlier: Sequence[Take]) -> Program:
        """For a simulator that takes one method, with its buffers as they are."""
        state: dict[str, torch.Tensor] = {}

        def buffers(one: Method) -> tuple[Program, dict[str, torch.Tensor]]:
            program = Program(self._lowered.exported_program(one.name))
            return program, {
                name: state.setdefault(one.shared.get(name, f"{one.name}.{name}"), first.clone())
                for name, first in tensors_of(program).items()
                if name in program.mutated
            }

        for take in earlier:
            program, stored = buffers(self._history.unit.methods[take.method])
            Eager(program, stored=stored)(take.inputs)
        return order.starting_from(*buffers(method))


def state_names(method: Method) -> dict[int, str]:
    """For each input that is fed back. Methods that share it give it one name."""
    names = {position: f"{method.name}[{position}]" for position in method.feedback}
    carried = method.carried.names if method.carried else ()
    return names | dict(zip(sorted(names, reverse=True), reversed(carried), strict=False))
