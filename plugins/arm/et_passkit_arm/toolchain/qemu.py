"""Run a Cortex-M program on QEMU, with ExecuTorch's C++ kernels, and count its instructions."""

from __future__ import annotations

import contextlib
import math
import os
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from et_passkit import (
    Context,
    CostModel,
    Estimate,
    LoweredMethod,
    OperatorCost,
    PasskitError,
    ProgramSimulator,
)
from et_passkit.engine import Program, inverse_permutation
from et_passkit_arm.firmware import needs, runner
from et_passkit_arm.planning import cores

_FLAGS = "-semihosting -display none -nic none -icount shift=7".split()
_NUMBERS = {schema.Int: int, schema.Double: float, schema.Bool: bool}


class Board:
    """QEMU with a program loaded, until `close`.

    A question is a method's number and each input tensor. The answer is the number of steps, each
    one's instructions, and each output. A tensor is its sizes and its bytes.
    """

    def __init__(self, context: Context, method: LoweredMethod) -> None:
        self.built = method.serialise()
        self.plans = self.built.executorch_program.execution_plan
        kernels = {_kernel(op) for plan in self.plans for op in plan.operators}
        with tempfile.TemporaryDirectory() as folder:  # A simulator's process ends without notice.
            runner.build(context, kernels, Path(folder, "runner"))
            self._start(Path(folder), needs.board_of(cores.core_of(context)))
            self._ask(struct.pack("<i", len(self.built.buffer)) + self.built.buffer)
            self._numbers("i", 1)
        for name, inputs in method.earlier:
            self.call(name, inputs)

    def call(self, name: str, inputs: Sequence[Any]) -> tuple[list[Any], Sequence[float]]:
        """The outputs, and the instructions of each step."""
        number, plan = next((k, plan) for k, plan in enumerate(self.plans) if plan.name == name)
        question = [struct.pack("<i", number)]
        for item, index in zip(inputs, plan.inputs, strict=True):
            if isinstance(port := plan.values[index].val, schema.Tensor):
                flat = item.detach().permute(list(port.dim_order)).reshape(-1).contiguous()
                question.append(struct.pack(f"<{item.dim()}i", *item.shape))
                question.append(flat.view(torch.uint8).numpy().tobytes())
        self._ask(b"".join(question))
        counts = self._numbers("d", *self._numbers("i", 1))
        return [self._output(plan.values[index].val) for index in plan.outputs], counts

    def close(self) -> None:
        self._qemu.kill()
        self._qemu.wait()
        for file in (self._log, self._answers, self._questions):
            with contextlib.suppress(BrokenPipeError):
                file.close()

    def _start(self, folder: Path, board: str) -> None:
        # Semihosting opens files by name. Over pipes, each side notices when the other has ended.
        (taken, questions), (answers, given) = os.pipe(), os.pipe()
        for name, end in (("questions", taken), ("answers", given)):
            (folder / name).symlink_to(f"/dev/fd/{end}")
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  close closes it.
        self._qemu = subprocess.Popen(
            ["qemu-system-arm", "-machine", board, *_FLAGS, "-kernel", "runner"],
            cwd=folder,
            pass_fds=(taken, given),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )
        os.close(taken)
        os.close(given)
        self._questions, self._answers = os.fdopen(questions, "wb"), os.fdopen(answers, "rb")

    def _output(self, port: Any) -> Any:
        if not isinstance(port, schema.Tensor):
            (number,) = self._numbers("d", 1)
            return _NUMBERS[type(port)](number) if type(port) in _NUMBERS else None
        sizes, order = self._numbers("i", len(port.sizes)), list(port.dim_order)
        dtype = get_scalar_type(port.scalar_type)
        stored = torch.empty([sizes[axis] for axis in order], dtype=dtype)
        stored.view(-1).view(torch.uint8).numpy().data[:] = self._read(stored.nbytes)
        return stored.permute(inverse_permutation(order))

    def _ask(self, question: bytes) -> None:
        try:
            self._questions.write(question)
            self._questions.flush()
        except BrokenPipeError as error:
            raise self._ended() from error

    def _numbers(self, kind: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{kind}", self._read(count * struct.calcsize(kind)))

    def _read(self, size: int) -> bytes:
        if len(answer := self._answers.read(size)) < size:
            raise self._ended()
        return answer

    def _ended(self) -> PasskitError:
        self._qemu.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        said = next((line for line in lines if "warning:" not in line), "without a word")
        self.close()
        return PasskitError(f"QEMU ended: {said}")


class Qemu(ProgramSimulator):
    description = "QEMU, with ExecuTorch's Cortex-M kernels"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        _require_tools(context)

    def load(self, method: LoweredMethod) -> Callable[[Sequence[Any]], list[Any]]:
        board = Board(self.context, method)  # It ends with this process.
        return lambda inputs: board.call(method.name, inputs)[0]


class Instructions(CostModel):
    """QEMU has no pipeline and no memory delays, so these are no cycles."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        _require_tools(context)

    def estimate(self, method: LoweredMethod) -> Estimate | None:
        try:
            with contextlib.closing(Board(self.context, method)) as board:
                _, counts = board.call(method.name, method.inputs)
        except PasskitError:  # The check of accuracy says why the program does not run.
            return None
        (plan,) = (plan for plan in board.plans if plan.name == method.name)
        costs = list(_costs(Program(board.built.exported_program(method.name)), plan, counts))
        sram_kib = round(sum(plan.non_const_buffer_sizes) / 1024, 1)
        return Estimate(round(math.fsum(counts)), "instructions", sram_kib, costs)


def _costs(
    program: Program, plan: schema.ExecutionPlan, counts: Sequence[float]
) -> Iterator[OperatorCost]:
    """The steps are in the graph's order. With a branch or a loop, they cannot be traced."""
    steps = [step.instr_args for chain in plan.chains for step in chain.instructions]
    if any(isinstance(step, schema.JumpFalseCall) for step in steps):
        return
    nodes = (node for node in program.graph.nodes if hasattr(node.target, "name"))
    for step, count in zip(steps, counts, strict=True):
        name = _kernel(plan.operators[step.op_index]) if isinstance(step, schema.KernelCall) else ""
        if name.endswith("out") and (
            node := next((n for n in nodes if n.target.name() == name), None)
        ):
            yield OperatorCost(node, round(count))


def _kernel(op: schema.Operator) -> str:
    return ".".join(filter(None, (op.name, op.overload)))


def _require_tools(context: Context) -> None:
    if lacking := runner.lacking(context):
        raise PasskitError(lacking)
