"""Run a delegate on the TOSA reference model, from the very graph that Vela was given."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.tosa.backend import TOSABackend
from executorch.exir import EdgeProgramManager
from executorch.exir.lowered_backend_module import LoweredBackendModule

from et_passkit import PasskitError
from et_passkit.engine import Program, inverse_permutation, value

_GRAPH = "et_passkit_arm.tosa_graph"  # In a delegate's meta, which its copies keep.


def remember_graphs(edge: EdgeProgramManager, graphs: Mapping[bytes, bytes]) -> None:
    """``graphs`` gives the TOSA graph behind each command stream."""
    for module in edge.exported_program().graph_module.modules():
        if isinstance(module, LoweredBackendModule) and module.processed_bytes in graphs:
            module.meta[_GRAPH] = graphs[module.processed_bytes]


def cannot_run(delegate: LoweredBackendModule) -> str | None:
    if delegate.backend_id not in ("EthosUBackend", "TOSABackend"):
        return f"there is no TOSA graph of this {delegate.backend_id} delegate"
    if Program(delegate.original_module).mutated:
        return "a delegate keeps state, which the TOSA reference model forgets after each call"
    try:
        import tosa_reference_model  # noqa: F401
    except ImportError:
        return "the TOSA reference model is not installed; it comes with executorch[ethos-u]"
    return None


def run(delegate: LoweredBackendModule, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The graph takes and gives the bytes as they lie in memory, whatever the dim order."""
    import tosa_reference_model

    program = Program(delegate.original_module)
    stored = [
        np.array(tensor.permute(value(node).dim_order()).numpy(), order="C")
        for tensor, node in zip(inputs, program.user_inputs(), strict=True)
    ]
    outputs, status = tosa_reference_model.run(_graph(delegate), stored)
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        raise PasskitError(f"it judges the delegate's graph on these inputs as {status.name}")
    return list(map(_like, outputs, map(value, program.outputs())))


def _graph(delegate: LoweredBackendModule) -> bytes:
    if delegate.backend_id == "TOSABackend":
        return delegate.processed_bytes
    if _GRAPH not in delegate.meta:  # It did not come from `lower`. The backend is deterministic.
        specs = [spec for spec in delegate.compile_specs if spec.key != "debug_artifact_path"]
        tosa = TOSABackend.filter_tosa_compile_specs(EthosUCompileSpec._from_list(specs))  # noqa: SLF001
        result = TOSABackend.preprocess(copy.deepcopy(delegate.original_module), tosa._to_list())  # noqa: SLF001
        delegate.meta[_GRAPH] = result.processed_bytes
    return delegate.meta[_GRAPH]


def _like(stored: np.ndarray, fake: torch.Tensor) -> torch.Tensor:
    order = fake.dim_order()
    tensor = torch.from_numpy(stored).reshape([fake.shape[axis] for axis in order])
    return tensor.permute(inverse_permutation(order)).to(fake.dtype)
