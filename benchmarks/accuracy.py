"""What measuring accuracy costs, what it finds in trained models, and the audit's false alarms."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from typing import Any

import timm
import torch
import transformers

import et_passkit
from benchmarks import zoo
from benchmarks.timing import lowering_seconds, run_parts
from et_passkit.cli.terminal import silenced
from et_passkit.reporting.tables import format_table

TARGETS = ("arm:ethos-u55-128", "arm:ethos-u85-256", "qualcomm:sm8650", "xnnpack")
_SUBJECTS = ("The compiler", "A small network", "Our neighbour", "The night train")
_PREDICATES = ("rounds every value.", "was late again.", "keeps nothing in memory.", "is fast.")


def _timed(model: Any, inputs: Any, target: str, **options: Any) -> tuple[Any, float, float]:
    """The accuracy, and the seconds before and after its measurement began."""
    (edge, _), *seconds = lowering_seconds(et_passkit.measure, model, inputs, target, **options)
    return edge.report.accuracy, seconds[0], seconds[1]


def check() -> None:
    """The check that runs unasked, as a share of the lowering before it."""
    rows = []
    for name in zoo.QUICK:
        row = [name]
        for target in (TARGETS[0], *TARGETS[2:]):
            _, lowering, checking = _timed(*zoo.build(*zoo.QUICK[name]), target, quantizer="int8")
            row.append(f"{checking:.1f} s, {checking / lowering:+.0%}")
        rows.append(row)
    print(format_table(("model", TARGETS[0], *TARGETS[2:]), rows))


def resnet() -> None:
    """The time does not depend on what the images show, so they are noise."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    torch.manual_seed(0)
    images = [(torch.randn(1, 3, 224, 224),) for _ in range(24)]
    for target in (TARGETS[0], *TARGETS[2:]):
        found, lowering, analysis = _timed(
            model,
            images[0],
            target,
            quantizer="int8",
            calibration=images[:8],
            validation=images[8:],
        )
        times = f"lowering {lowering:.0f} s, analysis {analysis:.0f} s"
        print(f"{target}: {times}, {len(found.layers)} layers, {found.summary}", flush=True)


class _Encoder(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(
            name, num_hidden_layers=2, add_pooling_layer=False
        )

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, attention_mask=mask).last_hidden_state * mask[..., None].float()


def minilm() -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    rows = (
        tokenize(f"{subject} {predicate}", padding="max_length", max_length=16, return_tensors="pt")
        for subject in _SUBJECTS
        for predicate in _PREDICATES
    )
    calls = [(row["input_ids"], row["attention_mask"]) for row in rows]
    options = {"quantizer": "int8", "calibration": calls[::2], "validation": calls[1::2]}
    found, lowering, analysis = _timed(_Encoder(name).eval(), calls[0], TARGETS[1], **options)
    print(f"Lowering {lowering:.0f} s, analysis {analysis:.0f} s\n{found}")


def audit() -> None:
    """Every verdict but "verified" and "unchanged" is listed. One that failed is a false alarm."""
    for target in TARGETS:
        verdicts, doubts, seconds = Counter[str](), Counter[str](), 0.0
        started = time.perf_counter()
        for name in zoo.QUICK:
            plan = et_passkit.plan(target, audit=True, on_failure="rollback")
            with silenced():
                et_passkit.measure(
                    *zoo.build(*zoo.QUICK[name]), plan, quantizer="int8", validation=False
                )
            for record in (record for record in plan.report.passes if record.is_audited):
                verdicts[status := record.verdict.status] += 1
                seconds += record.verify_seconds
                if status not in ("verified", "unchanged"):
                    doubts[f"{record.name}, {status}: {record.verdict.detail[:120]}"] += 1
        share = seconds / (time.perf_counter() - started - seconds)
        print(f"{target}: {dict(verdicts)}, {share:+.0%} of the time")
        print(*(f"  {count} x {doubt}" for doubt, count in doubts.items()), sep="\n", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", et_passkit.PasskitWarning)  # Random weights ruin deep models.
    run_parts(check, resnet, minilm, audit)
