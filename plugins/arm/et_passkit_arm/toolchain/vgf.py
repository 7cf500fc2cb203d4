"""ExecuTorch's VGF flow, and Arm's emulation of such a GPU on any Vulkan driver."""

from __future__ import annotations

import functools
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from executorch.backends.arm.vgf import VgfCompileSpec, VgfPartitioner
from torch.export import ExportedProgram

from et_passkit import LoweredMethod, PasskitError, RuntimeSimulator
from et_passkit.engine import Program, is_static, is_tensor, shape
from et_passkit_arm.toolchain.tosa import Tosa

_LAYERS = ("Graph", "Tensor")  # The first calls the second.
_ASK_RUNTIME = (
    "from executorch.runtime import Runtime;"
    "raise SystemExit(not Runtime.get().backend_registry.is_available('VgfBackend'))"
)


class Vgf(Tosa):
    def compile_spec(self) -> Any:
        return super().compile_spec() if self.context.partitioner else VgfCompileSpec()

    def partitioner(self, quantized: bool) -> VgfPartitioner:
        return VgfPartitioner(self.compile_spec())

    def prepare(self, program: ExportedProgram, partitioner: Any) -> ExportedProgram:
        varying = [
            x for x in Program(program).user_inputs() if is_tensor(x) and not is_static(*shape(x))
        ]
        if varying and not self.compile_spec().tosa_spec.support_extension("shape"):
            raise PasskitError(
                f"VGF takes only fixed sizes, and those of {varying[0].name} vary. Leave out "
                "dynamic_shapes, and lower a method for each size."
            )
        return program


class Emulation(RuntimeSimulator):
    description = "the ExecuTorch runtime with Arm's emulation layers for Vulkan"

    def load(self, method: LoweredMethod) -> Callable[[Sequence[Any]], list[Any]]:
        os.environ.update(layer_variables())  # This process is the simulator's own.
        return super().load(method)

    def cannot_run(self, method: LoweredMethod) -> str | None:
        if not Program(method.program).find({"executorch_call_delegate"}):
            return None
        if not (variables := layer_variables()):
            return "Arm's emulation layers are not installed; they come with et-passkit-arm[vgf]"
        if not _finds_device(frozenset((os.environ | variables).items())):
            return (
                "the runtime's VGF backend finds no Vulkan device; install a driver, such as "
                "mesa-vulkan-drivers on Debian and Ubuntu, or choose the simulator tosa"
            )
        return None


def layer_variables() -> dict[str, str]:
    """What a new process needs in its environment to find the layers in Arm's wheel."""
    if not (package := importlib.util.find_spec("emulation_layer")) or not package.origin:
        return {}
    root = Path(package.origin).with_name("deploy")
    # Older loaders stack the layers in the order in which they find them.
    files = (root / f"share/vulkan/explicit_layer.d/VkLayer_{name}.json" for name in _LAYERS)
    libraries = filter(None, (str(root / "lib"), os.environ.get("LD_LIBRARY_PATH")))
    return {
        "VK_LAYER_PATH": os.pathsep.join(map(str, files)),
        "VK_INSTANCE_LAYERS": os.pathsep.join(f"VK_LAYER_ML_{name}_Emulation" for name in _LAYERS),
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
    }


@functools.cache
def _finds_device(environment: frozenset[tuple[str, str]]) -> bool:
    """In a new process, since Vulkan reads the variables once and starts threads."""
    command = [sys.executable, "-P", "-c", _ASK_RUNTIME]
    asked = subprocess.run(command, env=dict(environment), capture_output=True, timeout=300)
    return not asked.returncode
