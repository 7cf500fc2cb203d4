"""Lower many small models in int8 or float, each under a time limit, and keep the outcomes."""

from __future__ import annotations

import copy
import ctypes
import itertools
import os
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
from torch import nn

import et_passkit
from benchmarks.quantized import quantized
from benchmarks.quick_export import quick_export
from et_passkit.accuracy import runtime
from et_passkit.accuracy.execution import DELEGATE
from et_passkit.accuracy.isolation import ToolError, Worker
from et_passkit.cli.terminal import silenced
from et_passkit.engine import Program
from et_passkit.engine.internals import pytree
from et_passkit.verification.outputs import compare
from et_passkit_arm.toolchain.vgf import layer_variables


@dataclass(frozen=True)
class Column:
    """A target, in int8 unless ``is_float``.

    Attributes:
        is_npu: Only passes before quantization can make its outcome differ from stock's.
        is_on_runtime: The ``.pte`` runs in the worker, which `simulator` would shield.
        stock_quantizer: The address of ExecuTorch's own, where our ``int8`` mends that.
    """

    target: str
    is_float: bool = False
    is_npu: bool = False
    is_on_runtime: bool = True
    stock_quantizer: str = ""


TARGETS = {
    "u55": Column("arm:ethos-u55-128", is_npu=True, is_on_runtime=False),
    "u85": Column("arm:ethos-u85-256", is_npu=True, is_on_runtime=False),
    "htp": Column("qualcomm:sm8650", is_npu=True),
    "xnnpack": Column("xnnpack"),
    "xnnpack-float": Column("xnnpack", is_float=True),
    "openvino": Column(
        "openvino", stock_quantizer="et_passkit_openvino.toolchain.presets:OpenVINOQuantizer"
    ),
    "openvino-float": Column("openvino", is_float=True),
    "vgf": Column("arm:vgf"),
    "vgf-float": Column("arm:vgf", is_float=True),
}
RIGHT_DB = 20.0
VERDICTS = ("whole and right", "on the CPU", "below 20 dB", "error")
_WRONG_SHAPE_DB, _EXACT_DB = -200.0, 60.0

Flow = Literal["stock", "ours"]
Subject = tuple[nn.Module, tuple[Any, ...]]


class Outcome(msgspec.Struct, omit_defaults=True):
    """``quantized_db`` is of the quantized graph in PyTorch, measured where ``db`` is too low."""

    model: str
    target: str
    flow: Flow
    delegates: int = 0
    cpu: list[str] = []
    reasons: list[str] = []
    db: float | None = None
    quantized_db: float | None = None
    passes: list[str] = []
    error: str = ""
    is_reused: bool = False

    @property
    def verdict(self) -> str:
        if self.db is None:
            return "error"
        if self.db < RIGHT_DB:
            return "below 20 dB"
        return "on the CPU" if self.cpu or self.delegates > 1 else "whole and right"

    @property
    def is_miscompiled(self) -> bool:
        if TARGETS[self.target].is_float:
            return self.db is not None and self.db < _EXACT_DB
        return self.verdict == "below 20 dB" and (self.quantized_db or 0) >= RIGHT_DB

    def __str__(self) -> str:
        if self.db is None:
            return f"error: {self.error}"
        before = "" if self.quantized_db is None else f" ({self.quantized_db:.1f} in PyTorch)"
        cpu = f", CPU: {' '.join(dict.fromkeys(self.cpu))}" * bool(self.cpu)
        return f"{self.db:.1f} dB{before}, delegates {self.delegates}{cpu}"


class Survey:
    """Outcomes are appended to ``results`` as they come, and those found there are not redone.

    With ``reuses_stock``, a model that no pre-quant pass changes is not lowered a second time.
    """

    def __init__(
        self,
        models: Mapping[str, Subject],
        results: Path,
        seconds: float,
        reuses_stock: bool = False,
    ) -> None:
        self._models, self._results, self._seconds = models, results, seconds
        self._reuses_stock = reuses_stock
        self._worker: Worker | None = None
        results.parent.mkdir(parents=True, exist_ok=True)
        results.touch()
        stored = msgspec.json.Decoder(Outcome).decode_lines(results.read_bytes())
        self.known = {(one.model, one.target, one.flow): one for one in stored}

    def run(self, targets: Sequence[str], flows: Sequence[Flow]) -> Iterator[Outcome]:
        with quick_export():
            _warm_up()
            for name, target, flow in itertools.product(self._models, targets, flows):
                yield self.known.get((name, target, flow)) or self._add(name, target, flow)

    def _add(self, name: str, target: str, flow: Flow) -> Outcome:
        self._worker = self._worker or Worker(self._measure, self._seconds)
        try:
            stock = self.known.get((name, target, "stock")) if self._reuses_stock else None
            outcome = self._worker(name, target, flow, stock)
        except ToolError as error:  # What raised may have left the vendor's stack in any state.
            self._worker.close()
            self._worker, outcome = None, Outcome(name, target, flow, error=str(error)[:400])
        with self._results.open("ab") as file:
            file.write(msgspec.json.encode(outcome) + b"\n")
        self.known[name, target, flow] = outcome
        return outcome

    def _measure(self, name: str, target: str, flow: Flow, stock: Outcome | None) -> Outcome:
        warnings.simplefilter("ignore", et_passkit.PasskitWarning)
        model, inputs = copy.deepcopy(self._models[name])
        column = TARGETS[target]
        plan = et_passkit.plan(column.target, only=[] if flow == "stock" else None)
        if (
            column.is_npu
            and stock
            and not (stock.error or _is_changed(model, inputs, column.target))
        ):
            return msgspec.structs.replace(stock, flow=flow, is_reused=True)
        int8: Any = {} if column.is_float else {"quantizer": "int8", "calibration": [inputs]}
        if flow == "stock" and column.stock_quantizer:
            int8["quantizer"] = pkgutil.resolve_name(column.stock_quantizer)()
        edge = et_passkit.lower(model, inputs, plan, validation=False, **int8)
        outcome = Outcome(
            name, target, flow, len(Program(edge.exported_program()).find({DELEGATE}))
        )
        outcome.cpu = [remark.operator for remark in plan.report.on_cpu]
        outcome.reasons = list(dict.fromkeys(remark.text for remark in plan.report.on_cpu))
        outcome.passes = [record.name for record in plan.report.passes if record.changed]
        outcome.db = _worst_db(model, inputs, _runner(edge, column))
        if outcome.db < RIGHT_DB and not column.is_float:
            outcome.quantized_db = _worst_db(model, inputs, _quantized(model, inputs, plan))
        return outcome


def load_vulkan_layers() -> None:
    """For VGF in this process, which has read its library path already."""
    if variables := layer_variables():
        os.environ.update(variables)
        for library in Path(variables["LD_LIBRARY_PATH"].split(os.pathsep)[0]).glob("*.so"):
            ctypes.CDLL(str(library))


def _warm_up() -> None:
    """Workers are forks, so what is imported and cached here is not done again after a crash."""
    load_vulkan_layers()
    with silenced():
        model, inputs = nn.Linear(4, 4), (torch.ones(1, 4),)
        et_passkit.measure(model, inputs, TARGETS["u55"].target, quantizer="int8", validation=False)


def _is_changed(model: nn.Module, inputs: tuple[Any, ...], target: str) -> bool:
    plan = et_passkit.plan(target, verify=False)
    plan.pre_quant(torch.export.export(model, inputs))
    return any(record.changed for record in plan.report.passes)


def _runner(edge: Any, column: Column) -> Callable[..., Any]:
    if not column.is_on_runtime:
        return et_passkit.simulator(edge)
    method = runtime.load(edge.to_executorch().buffer, "forward")
    return lambda *inputs: method(pytree.tree_leaves(inputs))


def _quantized(model: nn.Module, inputs: tuple[Any, ...], plan: Any) -> Callable[..., Any]:
    return quantized(model, inputs, plan).program.module()


@torch.no_grad()
def _worst_db(model: nn.Module, inputs: tuple[Any, ...], run: Callable[..., Any]) -> float:
    expected = pytree.tree_leaves(copy.deepcopy(model)(*copy.deepcopy(inputs)))
    actual = pytree.tree_leaves(run(*copy.deepcopy(inputs)))[-len(expected) :]
    if [y.shape for y in actual] != [y.shape for y in expected]:
        return _WRONG_SHAPE_DB
    return round(min(output.sqnr_db for output in compare([expected], [actual])), 1)
