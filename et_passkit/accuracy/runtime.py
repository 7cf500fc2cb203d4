"""Run a ``.pte`` on the ExecuTorch runtime, in this process or in a new interpreter.

This file is also that interpreter's script. It imports nothing of ours, so as to start quickly.
"""

from __future__ import annotations

import importlib
import io
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# In this order. Otherwise XNNPACK asks PyTorch's copy of cpuinfo, and takes far slower kernels.
import executorch.extension.pybindings.portable_lib
import executorch.kernels.quantized  # noqa: F401  Registers the runtime's quantize kernels.
import torch
from executorch.runtime import Runtime

Method = Callable[[Sequence[Any]], list[Any]]
_FEWEST_CALLS, _MOST_CALLS, _SECONDS = 3, 200, 0.4


def loaded_program(pte: bytes | Path, **options: Any) -> Any:
    """A file is mapped, and not read."""
    if isinstance(pte, Path) or b"llama::" in pte:  # This registers the kernels for a cache.
        importlib.import_module("executorch.extension.llm.custom_ops.custom_ops")
    return Runtime.get().load_program(pte, **options)


def load(pte: bytes, name: str, earlier: Sequence[tuple[str, Sequence[Any]]] = ()) -> Method:
    """``earlier`` has calls of other methods, which are made first."""
    program = loaded_program(pte)
    # Loading a method sets the buffers that it is the first to write, also for the others.
    methods = {own: program.load_method(own) for own in sorted(program.method_names)}
    for other, inputs in earlier:
        methods[other].execute(inputs)
    method = methods[name]

    def call(inputs: Sequence[Any], _keep_alive: object = program) -> list[Any]:
        return [y.clone() if isinstance(y, torch.Tensor) else y for y in method.execute(inputs)]

    return call


def timer(pte: bytes, name: str) -> Callable[[Sequence[Any]], float]:
    """From inputs to milliseconds: the lower quartile, which a busy machine disturbs little."""
    method = (program := loaded_program(pte)).load_method(name)

    def milliseconds(inputs: Sequence[Any], _keep_alive: object = program) -> float:
        method.execute(inputs)  # The first call allocates.
        times: list[float] = []
        while len(times) < _FEWEST_CALLS or (len(times) < _MOST_CALLS and sum(times) < _SECONDS):
            started = time.perf_counter()
            method.execute(inputs)
            times.append(time.perf_counter() - started)
        return 1000 * statistics.quantiles(times, method="inclusive")[0]

    return milliseconds


def afresh(loader: Callable[..., Any], *arguments: Any) -> Callable[[Sequence[Any]], Any]:
    """`load` or `timer` in a new interpreter. A fork would wait for a backend's threads."""
    ours, theirs = Pipe()
    command = [sys.executable, "-P", __file__, str(theirs.fileno())]
    process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
    theirs.close()

    def ask(request: Any) -> Any:
        try:
            ours.send_bytes(packed(request))
            answer = unpacked(ours.recv_bytes())
        except (EOFError, ConnectionError):
            raise ProcessDied(process.wait()) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    ask((loader.__name__, *arguments))
    return ask


def packed(item: Any) -> bytes:
    """For a pipe. Its ``send`` would share tensors through files, and pickle loses uint16."""
    torch.save(item, buffer := io.BytesIO(), pickle_protocol=5)
    return buffer.getvalue()


def unpacked(message: bytes) -> Any:
    return torch.load(io.BytesIO(message), weights_only=False)


class ProcessDied(BaseException):
    """The new interpreter ended with this exit code. No handler of errors is to hide that."""


def _serve(pipe: Connection) -> None:
    method = None
    while True:
        request = unpacked(pipe.recv_bytes())
        answer: Any = None
        try:
            if method is None:
                method = globals()[request[0]](*request[1:])
            else:
                answer = method(request)
        except Exception as error:
            answer = RuntimeError(str(error))
        pipe.send_bytes(packed(answer))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
