"""The four rewriting passes beside ExecuTorch's own, and how the engine scales."""

from __future__ import annotations

import copy
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

os.environ.setdefault("QNN_SDK_ROOT", "")  # Or ExecuTorch's Qualcomm backend downloads an SDK.

import torch
from executorch.backends.arm._passes import DecomposeSumPass
from executorch.backends.qualcomm._passes import RecomposePixelUnshuffle
from executorch.backends.samsung._passes.fuse_activation import FuseActivationPass
from executorch.backends.vulkan._passes.remove_redundant_ops import RemoveRedundantOpsTransform
from executorch.exir import to_edge
from executorch.exir.pass_base import ExportPass

import et_passkit
from benchmarks.timing import long_program, milliseconds, run_parts, zoo_edge
from et_passkit.reporting.tables import format_table

PEERS = {
    "core.remove_redundant_ops": RemoveRedundantOpsTransform,
    "arm.sum_keepdim": DecomposeSumPass,
    "samsung.fuse_conv_activation": FuseActivationPass,
    "qualcomm.recompose_pixel_unshuffle": RecomposePixelUnshuffle,
}


def ours(name: str) -> Any:
    return et_passkit.plan(name.partition(".")[0], only=[name], verify=False).edge_passes()[0]


def beside_the_peers() -> None:
    edges = [zoo_edge(name) for name in ("mobilenet_v2", "shufflenet")]
    programs = [edge.exported_program() for edge in edges]

    def modules() -> list[Any]:
        return [copy.deepcopy(program.graph_module) for program in programs]

    def compare(name: str) -> tuple[str, float, float]:
        mine, peer = ours(name), PEERS[name]
        theirs = milliseconds(lambda many: [peer()(module) for module in many], modules)
        return name, theirs, milliseconds(lambda many: list(map(mine, many)), lambda: programs)

    def transform(passes: list[Any]) -> float:
        return milliseconds(
            lambda many: [e.transform(passes) for e in many], lambda: copy.deepcopy(edges), 3
        )

    rows = list(map(compare, PEERS))
    rows.append(("the four", sum(row[1] for row in rows), sum(row[2] for row in rows)))
    rows.append(
        (
            "the whole transform call",
            transform([peer() for peer in PEERS.values()]),
            transform(list(map(ours, PEERS))),
        )
    )
    header = ("MobileNetV2 + ShuffleNetV2", "ExecuTorch ms", "ours ms", "ratio")
    print(format_table(header, [(n, f"{a:.1f}", f"{b:.1f}", f"{b / a:.3f}") for n, a, b in rows]))

    replay = milliseconds(ExportPass(), lambda: programs[0].graph_module)
    idle = max(milliseconds(ours(name), lambda: programs[0]) for name in list(PEERS)[1:])
    print(f"\nNo match on MobileNetV2: at most {idle:.2f} ms, {idle / replay:.2%} of a replay")


def scaling() -> None:
    passes = list(map(ours, PEERS))

    def run(program: Any) -> None:
        for graph_pass in passes:
            result = graph_pass(program)
            assert result.modified
            program = result.exported_program

    small, large = (milliseconds(run, lambda n=n: long_program(n), 2) for n in (2000, 20000))  # type: ignore[misc]
    print(f"2,000 nodes {small:,.0f} ms, 20,000 nodes {large:,.0f} ms: {large / small:.1f} times")


class Heavy(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4096, 4096) for _ in range(16))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x).clone()
        return x.sum(1)


def memory() -> None:
    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024

    exported = torch.export.export(Heavy(), (torch.randn(1, 4096),))
    edge, before = to_edge(exported), peak()
    for verify in (False, True):
        plan = et_passkit.plan("arm", verify=verify)
        plan.pre_quant(exported)
        plan.transform(edge)
        print(f"1 GiB of weights, verify={verify}: the peak grows by {peak() / before - 1:.1%}")


def start_up() -> None:
    work = "import et_passkit; et_passkit.plan('arm')"
    script = f"from time import perf_counter as now; t = now(); {work}; print(now() - t)"
    best = min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5))
    print(f"import and plan(): {best:.2f} s")
    for arguments in (["--help"], ["plugins"], ["plan", "arm"]):
        times = []
        for _ in range(5):
            started = time.perf_counter()
            subprocess.check_output([Path(sys.executable).with_name("et-passkit"), *arguments])
            times.append(time.perf_counter() - started)
        print(f"et-passkit {' '.join(arguments)}: {min(times):.2f} s")


if __name__ == "__main__":
    # Memory comes first, because the peak of a process never falls.
    run_parts(memory, beside_the_peers, scaling, start_up)
