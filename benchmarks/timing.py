"""What the benchmarks of the host share."""

from __future__ import annotations

import argparse
import gc
import time
from collections.abc import Callable
from typing import Any

import torch
from executorch.exir import to_edge
from torch.export import ExportedProgram

from benchmarks import zoo
from et_passkit.cli.terminal import silenced
from et_passkit.engine import Program, forks


def run_parts(*parts: Callable[[], None]) -> None:
    """Run the parts of a benchmark that the command line names, or all."""
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser()
    parser.add_argument("--parts", nargs="+", choices=named, default=list(named))
    for name in parser.parse_args().parts:
        named[name]()


def lowering_seconds(
    lower: Callable[..., Any], *args: Any, **options: Any
) -> tuple[Any, float, float]:
    """What ``lower`` returns, and the seconds before and after its check of accuracy began."""
    marks = []

    def mark(label: str, *_: int) -> None:
        if label == "Running the float model":
            marks.append(time.perf_counter())

    started = time.perf_counter()
    with silenced():
        result = lower(*args, progress=mark, **options)
    ended = time.perf_counter()
    checked = min(marks, default=ended)
    return result, checked - started, ended - checked


def milliseconds(
    action: Callable[[Any], object], prepare: Callable[[], Any], repeats: int = 5
) -> float:
    """The least CPU time of ``action(prepare())``, with the garbage collector held off."""
    times = []
    for _ in range(repeats):
        subject = prepare()
        gc.collect()
        gc.disable()
        started = time.process_time()
        action(subject)
        times.append(1000 * (time.process_time() - started))
        gc.enable()
    return min(times)


def zoo_edge(name: str) -> Any:
    return to_edge(torch.export.export(*zoo.build(*zoo.QUICK[name])))


class _Block(torch.nn.Module):
    """Something for each of the four rewrites and for the layout engine, in ten nodes."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = torch.nn.Conv2d(16, 4, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.conv(torch.nn.functional.pixel_unshuffle(x, 2)).relu()
        return (y + y.sum((0, 1))).repeat(1, 1, 2, 2)


def long_program(nodes: int) -> ExportedProgram:
    """An edge program of about that many nodes. Exporting one so long would take minutes."""
    edge = to_edge(torch.export.export(_Block(), (torch.randn(1, 4, 8, 8),)))
    original = Program(edge.exported_program())
    program = forks.fork(original)
    graph, (source,), (result,) = program.graph, program.user_inputs(), program.outputs()
    block = [node for node in graph.nodes if node.op == "call_function"]
    last = result
    with graph.inserting_before(graph.output_node()):
        while len(graph.nodes) < nodes:
            twins = {source: last}
            for node in block:
                twins[node] = graph.node_copy(node, lambda n, twins=twins: twins.get(n, n))  # type: ignore[misc]
            last = twins[result]
    graph.output_node().args = ((last,),)
    forks.finish(program, original)
    forks.generate_code(program)
    return program.source
