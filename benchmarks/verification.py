"""What verification costs, and that it raises no false alarm."""

from __future__ import annotations

import resource
import time
from collections import Counter
from typing import Any

import timm
import torch
import transformers
from executorch.exir import to_edge

import et_passkit
from benchmarks import zoo
from benchmarks.timing import run_parts
from et_passkit.reporting.tables import format_table

TARGETS = ("xnnpack", "arm:ethos-u55-128", "arm:ethos-u85-256", "samsung", "qualcomm")


def cost() -> None:
    """Verification's share is read from the report, so both figures come from one lowering."""
    rows = []
    for name in zoo.QUICK:
        row = [name]
        for target, quantizer in (("xnnpack", None), ("arm:ethos-u55-128", "int8")):
            plan, model = et_passkit.plan(target), zoo.build(*zoo.QUICK[name])
            started = time.perf_counter()
            data = [model[1]] if quantizer else None
            et_passkit.lower(*model, plan, quantizer=quantizer, calibration=data, validation=False)
            whole = time.perf_counter() - started
            checking = sum(record.verify_seconds for record in plan.report.passes)
            row += [
                f"{whole - checking:.1f}",
                f"{checking / (whole - checking):+.1%}",
                plan.report.verdict,
            ]
        rows.append(row)
    print(format_table(("model", "xnnpack s", "verify", "", "U55 int8 s", "verify", ""), rows))


def memory() -> None:
    """Every weight changes here, since each layer's batch norm is folded."""
    pairs = ((torch.nn.Linear(4096, 4096), torch.nn.BatchNorm1d(4096)) for _ in range(16))
    model = torch.nn.Sequential(*(layer for pair in pairs for layer in pair)).eval()
    exported = torch.export.export(model, (torch.randn(2, 4096),))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    et_passkit.plan("xnnpack").pre_quant(exported)
    extra = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    print(f"Folding and verifying 1,024 MiB of weights adds {extra:,.0f} MiB to the peak")


class Logits(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=False).logits


def _verdicts(model: Any, inputs: tuple[Any, ...]) -> Counter[str]:
    exported = torch.export.export(model.eval(), inputs)
    edge, found = to_edge(exported).exported_program(), Counter[str]()
    for target in TARGETS:
        plan = et_passkit.plan(target)
        plan.pre_quant(exported)
        plan.edge_passes()[0](edge)
        plan.preprocess(edge)
        found.update(record.verdict.status for record in plan.report.passes if record.changed)
    return found


def alarms() -> None:
    """A false alarm would end this with an error. `cost` covers int8."""
    for dtype in (torch.float32, torch.float16):
        found = Counter[str]()
        for name in zoo.QUICK:
            model, (x,) = zoo.build(*zoo.QUICK[name])
            found += _verdicts(model.to(dtype), (x.to(dtype),))
        print(f"The zoo in {dtype}: {dict(found)}", flush=True)


def pretrained() -> None:
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True)
    print("timm/resnet18.a1_in1k:", dict(_verdicts(resnet, (torch.randn(1, 3, 224, 224),))))
    tokens = torch.randint(50257, (1, 16), generator=torch.Generator().manual_seed(0))
    print("distilbert/distilgpt2:", dict(_verdicts(Logits("distilbert/distilgpt2"), (tokens,))))


if __name__ == "__main__":
    run_parts(memory, cost, alarms, pretrained)
