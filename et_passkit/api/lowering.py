"""`lower`: a model's whole way to a partitioned edge program."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import executorch.kernels.quantized  # noqa: F401  to_executorch needs these for q/dq on the CPU.
import torch
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from torch.export import ExportedProgram

from et_passkit.api.partitioners import hooks_paused, own_plan
from et_passkit.api.plan import Plan
from et_passkit.api.plan import plan as make_plan
from et_passkit.api.toolchains import toolchain_of
from et_passkit.contracts.errors import PasskitError, one_line
from et_passkit.contracts.spec import canonical
from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import op_name
from et_passkit.engine.program import Program
from et_passkit.quantization.calibration import Call, as_call
from et_passkit.quantization.pt2e import quantize
from et_passkit.reporting.records import Cost
from et_passkit.running.stages import our_errors_unwrapped

# What any lowered program has around its delegates, and so is not counted as work left on the CPU.
_GLUE = ("executorch_call_delegate", "getitem", "quantize", "dequantize", "sym_size")


def lower(
    model: torch.nn.Module | ExportedProgram,
    inputs: Any,
    target: Any,
    *,
    quantizer: Any = None,
    calibration: Iterable[Any] | None = None,
    dynamic_shapes: Any = None,
    compile_config: EdgeCompileConfig | None = None,
    generate_etrecord: bool = False,
    **plan_options: Any,
) -> EdgeProgramManager:
    """Export, run the pre-quant passes, quantize, run the edge passes, and partition.

    Args:
        model: A module, or a program from ``torch.export``. It is not changed.
        inputs: A tuple of example inputs, or a dictionary of keyword inputs. None stands for an
            exported program's own examples.
        target: What `plan` takes, or a `Plan`, whose report then says what happened.
        quantizer: A PT2E quantizer, ``"int8"`` for the vendor's own, or None for float.
        calibration: Batches like ``inputs``. By default the example alone.
        dynamic_shapes: As for ``torch.export.export``.
        compile_config: Replaces the vendor's edge config.
        generate_etrecord: Keep an ETRecord, as ExecuTorch's option of that name does.
        plan_options: The keyword arguments of `plan`.
    """
    plan = as_plan(target, plan_options)
    toolchain = toolchain_of(plan)
    if isinstance(quantizer, str) and canonical(quantizer) != "int8":
        raise PasskitError(f"quantizer is {quantizer!r}. Give 'int8', a Quantizer or None.")
    if quantizer is None and calibration is not None:
        raise PasskitError("calibration has no use without a quantizer. Add quantizer='int8'.")
    with toolchain.session():
        quantizer = toolchain.quantizer() if isinstance(quantizer, str) else quantizer
        program, example = capture(model, inputs, dynamic_shapes)
        quantized = Program(program).is_quantized
        if quantized and quantizer is not None:
            raise PasskitError(
                "The model is already quantized. Give its float form, or no quantizer."
            )
        partitioner = plan.context.partitioner or toolchain.partitioner(
            quantized or bool(quantizer)
        )

        flat = pytree.tree_leaves(example)
        program = plan.pre_quant(program, flat)
        if quantizer is not None:
            program = quantize(program, example, quantizer, calibration, dynamic_shapes)
        with hooks_paused(), our_errors_unwrapped():
            return toolchain.lower(
                program,
                plan.edge_passes(flat),
                [partitioner] if partitioner else [],
                compile_config=plan.compile_config(compile_config or toolchain.compile_config()),
                generate_etrecord=generate_etrecord,
            )


def measure(
    model: torch.nn.Module | ExportedProgram, inputs: Any, target: Any, **options: Any
) -> tuple[EdgeProgramManager, Cost]:
    """`lower`, and what the result costs. With ``only=[]`` this measures the stock flow."""
    own, plan_options = split_options(options)
    plan = as_plan(target, plan_options)
    edge, estimate = toolchain_of(plan).estimate(
        functools.partial(lower, model, inputs, plan, **own)
    )
    calls = [
        op_name(n) for n in Program(edge.exported_program()).nodes() if n.op == "call_function"
    ]
    counts = calls.count("executorch_call_delegate"), sum(name not in _GLUE for name in calls)
    figures = (estimate.value, estimate.unit, estimate.sram_kib) if estimate else ()
    plan.report.cost = Cost(*counts, *figures)
    return edge, plan.report.cost


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keyword arguments as those that are `lower`'s own, and those that are `plan`'s."""
    own = {name: options[name] for name in lower.__kwdefaults__ or () if name in options}
    return own, {name: option for name, option in options.items() if name not in own}


def as_plan(target: Any, options: dict[str, Any]) -> Plan:
    if not isinstance(target, Plan):
        return (not options and own_plan(target)) or make_plan(target, **options)
    if options:
        raise PasskitError(f"The target is a Plan already. Give {', '.join(options)} to plan().")
    return target


def capture(model: Any, inputs: Any, dynamic_shapes: Any) -> tuple[ExportedProgram, Call]:
    """The exported program, and the example call that goes with it."""
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise PasskitError(
                "An ExportedProgram has its shapes already. Give dynamic_shapes to torch.export."
            )
        if inputs is None and model.example_inputs is None:
            raise PasskitError("The program holds no example inputs. Pass some as inputs.")
        return model, Call(*model.example_inputs) if inputs is None else as_call(inputs)
    if not isinstance(model, torch.nn.Module):
        raise PasskitError(
            f"The model is a {type(model).__name__}. Give a torch.nn.Module or an ExportedProgram."
        )
    if inputs is None:
        raise PasskitError("A module needs example inputs, such as (torch.randn(1, 3, 224, 224),).")
    example = as_call(inputs)
    try:
        return torch.export.export(model, *example, dynamic_shapes=dynamic_shapes), example
    except Exception as error:
        raise PasskitError(
            f"torch.export cannot capture the model with these inputs ({one_line(error)}). "
            "Check that model(*inputs) runs, then see what torch.export.draft_export reports."
        ) from error
