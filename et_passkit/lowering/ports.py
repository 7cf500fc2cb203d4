"""Turn the buffers that a pass names into an input and an output each, with feedback."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.export import ExportedProgram

from et_passkit.accuracy.simulation import Carried
from et_passkit.contracts.spec import resolve
from et_passkit.data.calls import Call, on_disk
from et_passkit.data.streams import with_float_states
from et_passkit.engine import Draft, Program, forks, internals, value
from et_passkit.engine.internals import pytree
from et_passkit.engine.values import dynamic_shapes_of
from et_passkit.lowering import order
from et_passkit.lowering.request import Request
from et_passkit.lowering.unit import Method, Unit
from et_passkit.quantization.pt2e import tensors_of


def with_ports(unit: Unit, request: Request) -> Unit:
    """A buffer that methods share becomes ports in all of them."""
    named: dict[str, list[str]] = {}
    for name, method in unit.methods.items():
        program, steps = Program(method.model), request.of(name).targets[0].steps
        finders = [resolve(step.spec.ports) for step in steps if step.spec.ports]
        nodes = (node for find in finders * (not program.is_quantized) for node in find(program))
        named[name] = [str(program.state_name(node)) for node in nodes]
    common = [
        m.shared[own] for m in unit.methods.values() for own in named[m.name] if own in m.shared
    ]

    def lifted(method: Method, own: list[str]) -> Method:
        ours = {shared: name for name, shared in method.shared.items()}
        names = list(dict.fromkeys([*(ours[shared] for shared in common if shared in ours), *own]))
        return _lifted(method, names, unit) if names else method

    return unit.each(lifted, named)


def _lifted(method: Method, names: Sequence[str], unit: Unit) -> Method:
    old = Program(method.model)
    inputs, outputs = len(old.user_inputs()), len(old.user_outputs())
    feedback = {**method.feedback, **{inputs + k: outputs + k for k in range(len(names))}}

    def extended(calls: Sequence[Call], start: Program) -> Iterator[Call]:
        state = [tensors_of(start)[name].clone() for name in names]
        return (Call((*pytree.tree_leaves(call), *state), {}) for call in calls)

    def played(calls: Sequence[Call], start: Program = old) -> Sequence[Call]:
        whole = list(extended(calls, start))
        return whole and on_disk(with_float_states(Program(model), whole, feedback))

    (example,) = extended([method.example], old)
    model = _exported(method.model, names, example)
    validation = method.validation
    if validation:
        validation = played(validation, order.primed(method, unit, lambda m: m.model, True))
    spec, first = method.model.call_spec, list(example.args[inputs:])
    common = [method.shared.get(name, f"{method.name}.{name}") for name in names]
    return replace(
        method.with_model(model),
        example=example,
        dynamic_shapes=None,
        calibration=played(method.calibration),
        validation=validation,
        checks=played(method.checks),
        feedback=feedback,
        carried=Carried(spec.in_spec, spec.out_spec, first, common),
        shared={own: shared for own, shared in method.shared.items() if own not in names},
    )


def _exported(model: ExportedProgram, names: Sequence[str], example: Call) -> ExportedProgram:
    """With flat inputs and outputs. The graph is edited, since a wrapper would rename modules."""
    draft = Draft(original := Program(model.module(check_guards=False)))
    draft.open()
    program, graph = draft.program, draft.program.graph
    results = program.outputs()
    for name in names:
        buffers = graph.find_nodes(op="get_attr", target=name)
        with graph.inserting_after(max(program.user_inputs())):
            port = graph.placeholder(name.replace(".", "_"))
        port.meta["val"] = value(buffers[0])
        first = min(user for buffer in buffers for user in buffer.users)
        results.append(own := draft.editor(first).emit(Tensor.clone, port))
        for buffer in buffers:
            buffer.replace_all_uses_with(own)
    graph.output_node().args = (tuple(results),)
    internals.take_flat_inputs(graph)
    forks.finish(program := Program(program.module), original)
    forks.generate_code(program)
    flat = internals.without_hooks(program.module)
    shapes = dynamic_shapes_of(Program(model), example.args[: -len(names)])
    return torch.export.export(flat, *example, dynamic_shapes=shapes)
