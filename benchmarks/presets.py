"""Stock's quantizers beside our presets and ``auto``, on the models of ``pretrained.py``.

make bench NAME=presets ARGS="--models minilm-2 --targets u85"

It goes on where it stopped. Delete the results folder after changing the code.
"""

from __future__ import annotations

import argparse
import json
import time
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

import et_passkit
from benchmarks.pretrained import TASKS, Task
from et_passkit.api.lowering import read_trial
from et_passkit.cli.terminal import silenced
from et_passkit.lowering.auto import run_searching
from et_passkit.lowering.lowered import history_of
from et_passkit.reporting.progress import silent
from et_passkit.verification.outputs import worst_db

TARGETS = {"u55": "arm:ethos-u55-128", "u85": "arm:ethos-u85-256", "htp": "qualcomm:sm8650"}
_BUDGET_DB, _BELOW_INT8_DB = 20.0, 3.0
_MOST_SIMULATED = 24  # The reference model takes three seconds for one image of resnet18.


@dataclass(frozen=True)
class Result:
    """``sqnr_db`` is on the simulator, for inputs that neither calibration nor the search saw."""

    sqnr_db: float
    validated_db: float
    metric: str
    score: float
    float_score: float
    estimate: float
    cpu_operators: int
    seconds: float
    lowerings: int


def flows(model: str, target: str) -> list[str]:
    if model == "resnet18":
        return ["stock int8", "int8", "auto"] if target == "u55" else []
    stock = ["stock int8", "stock a16w8"] if model.endswith("-2") else ["stock a16w8"]
    search = ["auto"] * (model != "dinov2-12")  # It would add an estimated half hour.
    return {"u85": [*stock, "a16w8", *search], "htp": ["stock a16w8", "a16w8"]}.get(target, [])


def _stock_16_bits(target: str) -> Any:
    """The vendor's own 16-bit quantizer, with a scale for each channel of a weight."""
    chip = TARGETS[target].partition(":")[2]
    if target == "htp":
        from executorch.backends.qualcomm.quantizer.quantizer import QuantDtype

        from benchmarks.quantized import toolchain_of

        quantizer = toolchain_of(TARGETS[target]).quantizer()
        quantizer.set_default_quant_config(
            QuantDtype.use_16a8w, is_conv_per_channel=True, is_linear_per_channel=True
        )
        return quantizer
    from executorch.backends.arm.ethosu import EthosUCompileSpec
    from executorch.backends.arm.quantizer import EthosUQuantizer, arm_quantizer

    config = arm_quantizer.get_symmetric_a16w8_quantization_config()
    return EthosUQuantizer(EthosUCompileSpec(chip)).set_global(config)


def run(task: Task, target: str, flow: str, budget_db: float) -> Result:
    plan = et_passkit.plan(TARGETS[target], only=[] if flow.startswith("stock") else None)
    options = {
        "quantizer": _stock_16_bits(target) if flow == "stock a16w8" else flow.split()[-1],
        "calibration": task.calibration,
        # Only the search, and the figure that its budget follows, need all of them.
        "validation": task.validation if flow in ("auto", "int8") else task.validation[:1],
        "min_sqnr_db": budget_db if flow == "auto" else None,
    }
    started = time.perf_counter()
    with silenced():  # Unreviewed, since explaining a ruined result would take most of the time.
        given = read_trial(task.model, task.inputs[0], plan, options)
        edge, searched = run_searching(given.unit, given.request, plan.report, silent)
    seconds, cost, search = (
        time.perf_counter() - started,
        plan.report.cost,
        searched.get("forward"),
    )
    assert cost and cost.estimate and cost.sqnr_db is not None
    with torch.no_grad(), et_passkit.simulator(edge) as simulator:
        assert simulator.is_simulated, simulator.ran_on
        expected = [task.model(*batch) for batch in task.tests]
        actual = [simulator(*batch) for batch in task.tests[:_MOST_SIMULATED]]
        sqnr_db = worst_db([[x] for x in expected[: len(actual)]], [[x] for x in actual])
        if len(actual) < len(expected):
            quantized = history_of(edge).unit.methods["forward"].program.module()
            actual = [quantized(*batch) for batch in task.tests]
        scores = task.score(expected, actual), task.score(expected, expected)
    lowerings = sum(c.is_lowered for c in search.candidates) if search else 0
    figures = cost.estimate, cost.cpu_operators, seconds, lowerings or 1
    return Result(sqnr_db, cost.sqnr_db, task.metric, *scores, *figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--results", type=Path, default=Path("build/presets"))
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", et_passkit.PasskitWarning)

    print("| Model | Target | Flow | Unseen, dB | Validation, dB | Task | Estimate | Time |")
    for model in arguments.models:
        for target in arguments.targets:
            budget_db = _BUDGET_DB
            for flow in flows(model, target):
                file = arguments.results / f"{model}.{target}.{flow.replace(' ', '-')}.json"
                if not file.exists():
                    found = run(TASKS[model](), target, flow, budget_db)
                    file.write_text(json.dumps(asdict(found)))
                r = Result(**json.loads(file.read_text()))
                budget_db = r.validated_db - _BELOW_INT8_DB if flow == "int8" else budget_db
                cells = (
                    *(model, target, flow, f"{r.sqnr_db:.1f}", f"{r.validated_db:.1f}"),
                    f"{r.metric} {r.score:.4f}, float {r.float_score:.4f}",
                    f"{r.estimate:,.0f}, and {r.cpu_operators} CPU operators",
                    f"{r.seconds:.0f} s, {r.lowerings} lowerings",
                )
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
