"""The private names of torch, torchao and ExecuTorch that the engine needs."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.ao.quantization.fx._decomposed  # Registers the quantize operators.
from executorch import exir
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.backend.utils import is_same_node
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.pass_manager import ExportedProgramPassManager
from executorch.exir.passes.dim_order_ops_registry import DimOrderOpsMap
from executorch.exir.program import _program
from executorch.exir.tracer import _default_decomposition_table
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export import ExportedProgram, exported_program
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import bound_sympy

from et_passkit.engine.branches import graph_modules

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "bound_sympy",
    "pytree",
    "suggest_memory_format",
]

ASSERT_SCALAR = torch.ops.aten._assert_scalar.default
CLONE_DIM_ORDER = torch.ops.dim_order_ops._clone_dim_order.default
M = TypeVar("M", bound=torch.nn.Module)
_EDIT_HOOKS = ("_replace_hooks", "_create_node_hooks", "_erase_node_hooks")


def aten_op(target: Any) -> OpOverload | None:
    """The torch operator behind a node's target in either dialect."""
    if isinstance(target, EdgeOpOverload):
        return target._op
    return target if isinstance(target, OpOverload) else None


def edge_op(op: OpOverload) -> Any:
    packet = getattr(getattr(exir_ops.edge, op.namespace), op.overloadpacket.__name__)
    return getattr(packet, overload_name(op))


def is_edge_op(target: Any) -> bool:
    return isinstance(target, EdgeOpOverload)


def overload_name(op: OpOverload) -> str:
    return op._overloadname


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def called_targets(graph: Graph) -> list[Any]:
    """Each function that a graph calls, once, without visiting its nodes."""
    table = graph._find_nodes_lookup_table.table
    return [target for (kind, target), nodes in table.items() if kind == "call_function" and nodes]


def is_erased(node: Node) -> bool:
    return node._erased


def copy_module(module: M) -> M:
    """A module with graphs and containers of its own, and the same tensors.

    No code is generated: call ``recompile`` before running it.
    """
    # A GraphModule keeps its generated forward on a class of its own, which __new__ makes.
    twin = type(module).__new__(type(module))
    for name, value in vars(module).items():
        if isinstance(value, dict | set | list):
            value = [] if name in _EDIT_HOOKS else copy.copy(value)
        elif isinstance(value, types.MethodType) and value.__self__ is module:
            value = types.MethodType(value.__func__, twin)
        vars(twin)[name] = value
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else copy_module(child)
    if isinstance(module, GraphModule):
        type(twin).__name__ = type(module).__name__
        set_graph(twin, _copy_graph(module.graph))  # type: ignore[arg-type]
    return twin


def set_graph(module: GraphModule, graph: Graph) -> None:
    module._graph = graph
    graph.owning_module = module


def _copy_graph(graph: Graph) -> Graph:
    twin = Graph()
    twin._codegen = graph._codegen
    twins: dict[Node, Node] = {}
    for node in graph.nodes:
        twins[node] = twin.node_copy(node, twins.__getitem__)
        # fx renames what looks like a builtin, such as "input"; the signature keeps the old name.
        if twins[node].name != node.name:
            twins[node].name = node.name
            twin._graph_namespace._used_names.add(node.name)
    return twin


def copy_exported(program: ExportedProgram) -> ExportedProgram:
    """A program that can be edited without touching the original. The weights are shared."""
    twin = copy.copy(program)
    twin._graph_module = copy_module(program.graph_module)
    signature = program.graph_signature
    twin._graph_signature = ExportGraphSignature(
        [replace(spec, arg=copy.copy(spec.arg)) for spec in signature.input_specs],
        [replace(spec, arg=copy.copy(spec.arg)) for spec in signature.output_specs],
    )
    twin._state_dict = dict(program.state_dict)
    twin._constants = dict(program.constants)
    twin._range_constraints = dict(program.range_constraints)
    twin._module_call_graph = [copy.copy(entry) for entry in program.module_call_graph]
    return twin


def own_tensors(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The dictionaries in which a module holds tensors."""
    return [module._parameters, module._buffers, vars(module)]


def with_module(program: ExportedProgram, module: GraphModule) -> ExportedProgram:
    """Put the result of a module pass into its program, as ``transform`` would."""
    program._graph_signature = _program._get_updated_graph_signature(
        program.graph_signature, module
    )
    program._graph_module = module
    return program


def is_program_pass_manager(graph_pass: object) -> bool:
    return isinstance(graph_pass, ExportedProgramPassManager)


def admit_operators(program: ExportedProgram, ops: Collection[OpOverload]) -> None:
    """Let the program's own edge verifier accept operators outside Core ATen."""
    program._verifiers = [
        _admitting(verifier, frozenset(ops)) if verifier.dialect == "EDGE" else verifier
        for verifier in program.verifiers
    ]


def _admitting(verifier: Any, ops: frozenset[OpOverload]) -> Any:
    if ops <= getattr(verifier, "admitted", frozenset()):
        return verifier

    class Admitting(verifier):
        dialect = "EDGE"
        admitted = ops

        def __init__(self) -> None:
            super().__init__()
            check: Any = self.check_valid_op  # type: ignore[has-type]
            self.check_valid_op = lambda op: None if aten_op(op) in ops else check(op)

    return Admitting


def admitting_config(base: EdgeCompileConfig, ops: Iterable[OpOverload]) -> EdgeCompileConfig:
    allowed = list(dict.fromkeys([*base._core_aten_ops_exception_list, *ops]))
    return replace(base, _core_aten_ops_exception_list=allowed, preserve_ops=[*base.preserve_ops])


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that shares memory until either side is written."""
    # Storage that was loaded or mapped has no allocator, and torch crashes when it must copy it.
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    has_allocator = is_plain and tensor.untyped_storage().resizable()
    twin = torch._lazy_clone(tensor.detach()) if has_allocator else tensor.detach().clone()
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(twin, tensor.requires_grad)
    return twin


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors start at one address. ``data_ptr`` would end a `copy_on_write`."""
    address = torch._C._data_address  # type: ignore[attr-defined]
    return (address(first), first.storage_offset()) == (address(second), second.storage_offset())


def assume(condition: Any) -> None:
    """Make a fact about a symbol that depends on data known, also while guards are suppressed."""
    suppressed = getattr(symbolic_shapes.TLS, "suppress_guards", False)
    symbolic_shapes.TLS.suppress_guards = False
    try:
        torch._check(condition)
    finally:
        symbolic_shapes.TLS.suppress_guards = suppressed


def call_on_fakes(target: Any, args: Any, kwargs: Any, mode: FakeTensorMode) -> Any:
    # Without the Python dispatcher, kernels such as slice_copy's reject symbolic sizes.
    with mode, torch.no_grad(), enable_python_dispatcher():
        return target(*args, **kwargs)


def trace_aten(
    function: Callable[..., Any], fakes: Sequence[Any], mode: FakeTensorMode
) -> GraphModule:
    """Record the operators as ``torch.export`` does: composites whole, views and writes kept."""
    with _tracing(mode):
        return make_fx(function, pre_dispatch=True)(*fakes)


def trace_core_aten(
    module: GraphModule,
    fakes: Sequence[Any],
    mode: FakeTensorMode,
    kept_whole: Collection[OpOverload],
) -> GraphModule:
    """Decompose and functionalize as ``to_edge`` does. Views are still views."""
    table = {op: rule for op, rule in _decompositions().items() if op not in kept_whole}
    composites = dict.fromkeys(
        filter(exported_program._is_preservable_cia_op, kept_whole),
        exported_program._special_op_to_preserve_cia,
    )
    with _tracing(mode), exported_program._override_composite_implicit_decomp(composites):
        return make_fx(dispatch_functionalize(module, FunctionalTensorMode()), table)(*fakes)


@functools.cache
def _decompositions() -> dict[OpOverload, Any]:
    """Composite operators are left out, because the dispatcher decomposes them unasked."""
    table = _default_decomposition_table().items()
    return {op: rule for op, rule in table if not exported_program._is_preservable_cia_op(op)}


@contextmanager
def _tracing(mode: FakeTensorMode) -> Iterator[None]:
    allowed, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        with mode, torch.no_grad(), enable_python_dispatcher():
            yield
    finally:
        mode.allow_non_fake_inputs = allowed


def dim_order_op(target: Any, program: ExportedProgram | None) -> Any:
    """The operator that takes a dim order in place of this one, unless the program has none."""
    if target not in DimOrderOpsMap or program is None:
        return None
    # A delegate's verifier does not say, so there the graph's own copies decide.
    has_plain_copies = not DimOrderOpsMap.keys().isdisjoint(called_targets(program.graph))
    wanted = getattr(program.verifiers[0](), "use_dim_order", not has_plain_copies)
    return DimOrderOpsMap[target] if wanted else None


def take_flat_inputs(graph: Graph) -> None:
    """Let a captured graph be called with its placeholders, not the model's nested arguments."""
    graph.set_codegen(torch.fx.graph.CodeGen())


def without_hooks(module: M) -> M:
    """A captured module checks that its inputs are those that it was exported with."""
    module._forward_pre_hooks.clear()
    return module


def load_edge(path: Any) -> ExportedProgram:
    """``exir.load``, with a verifier that accepts the operators which the program has."""
    program = exir.load(path)
    program._verifiers = [EXIREdgeDialectVerifier(class_only=True)]
    targets = (
        t for module in graph_modules(program.graph_module) for t in called_targets(module.graph)
    )
    admit_operators(program, list(filter(None, map(aten_op, targets))))
    return program


def fold_quantized_weights(module: GraphModule, kept: Collection[Node]) -> None:
    """The last step of ``convert_pt2e``, which ``fold_quantize=False`` leaves out."""
    from torchao.quantization.pt2e import quantize_pt2e  # Only a quantizing flow pays for torchao.

    for body in reversed(graph_modules(module)):
        if body is module or _is_loop_body(body, module):
            quantize_pt2e.constant_fold(
                body, lambda node: node not in kept and quantize_pt2e._quant_node_constraint(node)
            )


def _is_loop_body(body: GraphModule, root: GraphModule) -> bool:
    """``convert_pt2e`` converts these, and no other graphs inside a graph."""
    higher_order = torch.ops.higher_order
    return any(
        node.target is loop and module.get_submodule(node.args[position].target) is body
        for module in graph_modules(root)
        for node in module.graph.nodes
        for loop, position in ((higher_order.scan, 0), (higher_order.while_loop, 1))
    )


def restore(program: ExportedProgram, earlier: ExportedProgram) -> None:
    """Make a program what it was, in place: a backend's passes hold on to it and its weights."""
    program._graph_module, program._graph_signature = earlier.graph_module, earlier.graph_signature
    program.state_dict.update(earlier.state_dict)
    program.constants.update(earlier.constants)


def manager_like(edge: EdgeProgramManager, programs: dict[str, Any]) -> EdgeProgramManager:
    """A plain manager of other programs, with the constant methods, config and ETRecord of one."""
    twin = object.__new__(EdgeProgramManager)
    vars(twin).update(vars(edge), _edge_programs=programs)
    return twin


def programs_of(edge: EdgeProgramManager) -> dict[str, ExportedProgram]:
    """In the order in which they are serialised, which ``edge.methods`` does not keep."""
    return dict(edge._edge_programs)


def unchecked_manager(
    programs: dict[str, Any], constants: Any = None, config: EdgeCompileConfig | None = None
) -> EdgeProgramManager:
    """For programs that were checked as they were lowered, by rules that are not known here."""
    unchecked = replace(config or EdgeCompileConfig(), _check_ir_validity=False)
    return EdgeProgramManager(programs, constants, unchecked)


def set_binary(delegate: Any, binary: bytes) -> None:
    delegate._processed_bytes = binary


def forget_programs() -> None:
    """Two caches keep graphs, and so their weights, for ever: of comparisons, and of fake calls."""
    is_same_node.cache_clear()
    for key in [key for key in FakeTensorMode.cache if key.key[0] is executorch_call_delegate]:
        del FakeTensorMode.cache[key]
