"""The main job, on a small built-in model. ``make demo`` runs this."""

import dataclasses

import torch
from executorch.exir import to_edge
from executorch.runtime import Runtime
from torch import nn

import et_passkit
from et_passkit.cli.terminal import working

CHIP = "arm:ethos-u55-128"


class Detector(nn.Module):
    """A space-to-depth stem, a squeeze-and-excite block, and a patch embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(12, 16, 3, padding=1)
        self.norm = nn.BatchNorm2d(16)
        self.gate = nn.Linear(16, 16)
        self.patches = nn.Conv2d(16, 32, 4, stride=4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        n, c, h, w = x.shape
        blocks = x.view(n, c, h // 2, 2, w // 2, 2).permute(0, 1, 3, 5, 2, 4)
        x = self.norm(self.stem(blocks.reshape(n, 4 * c, h // 2, w // 2))).relu()
        x = x * self.gate(x.sum((2, 3)) / (h * w // 4)).sigmoid().view(n, 16, 1, 1)
        return self.patches(x).relu()


def build() -> tuple[nn.Module, tuple[torch.Tensor]]:
    torch.manual_seed(0)
    return Detector().eval(), (torch.randn(1, 3, 64, 64),)


def show(title: str, plan: et_passkit.Plan) -> None:
    changed = [record for record in plan.report.passes if record.changed]
    print(f"\n== {title}\n{dataclasses.replace(plan.report, passes=changed)}")


def main() -> None:
    model, inputs = build()

    plan = et_passkit.plan("xnnpack")
    with working(verbose=False) as say:
        say("Lowering for XNNPACK")
        pte = et_passkit.lower(model, inputs, plan).to_executorch().buffer
        (actual,) = Runtime.get().load_program(pte).load_method("forward").execute(inputs)
    torch.testing.assert_close(actual, model(*inputs), rtol=1e-4, atol=1e-4)
    show("XNNPACK", plan)
    print(f"The .pte differs from eager by at most {(actual - model(*inputs)).abs().max():.1e}")

    plan = et_passkit.plan(CHIP)
    with working(verbose=False) as say:
        say("Compiling with Vela")
        _, stock = et_passkit.measure(model, inputs, CHIP, quantizer="int8", only=[])
        _, ours = et_passkit.measure(model, inputs, plan, quantizer="int8")
    show("Ethos-U55, int8 (cycles are Vela's estimates)", plan)
    print(f"before: {stock}\nafter:  {ours}")

    for vendor in ("samsung", "qualcomm"):
        plan = et_passkit.plan(vendor)
        plan.transform(to_edge(plan.pre_quant(torch.export.export(model, inputs))))
        show(f"{vendor.title()} (the passes, without the vendor's compiler)", plan)


if __name__ == "__main__":
    main()
