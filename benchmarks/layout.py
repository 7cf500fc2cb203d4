"""Transposes and bytes moved beside the simple rule, and what the layout pass costs."""

from __future__ import annotations

from typing import Any

from executorch.exir.pass_base import ExportPass
from torch.fx import Node

import et_passkit
from benchmarks import zoo
from benchmarks.timing import long_program, milliseconds, run_parts, zoo_edge
from et_passkit.engine import Program, is_tensor, op_name, operand, shape
from et_passkit.layout import CHANNELS_LAST
from et_passkit.layout.rules import stored_bytes
from et_passkit.reporting.tables import format_table
from et_passkit_arm.layout import RULES

NAME = "arm.annotate_channels_last"


def simple_rule(program: Program) -> tuple[list[Node], list[Node]]:
    """Every 4-D tensor is channels-last, and is transposed beside each reshape and at the boundary.

    Gives the tensors that are transposed, and the model's own permutes that still move bytes.
    """
    live = [n for n in program.nodes() if is_tensor(n) and not program.is_constant(n)]
    reshapes = [node for node in live if op_name(node) in ("view", "squeeze", "unsqueeze")]
    sides = [*program.user_inputs(), *program.outputs(), *reshapes, *map(operand, reshapes)]
    images = [node for node in sides if len(shape(node)) == 4]
    for node in live:
        node.meta[RULES.key] = (
            CHANNELS_LAST if len(shape(node)) == 4 else tuple(range(len(shape(node))))
        )
    return [n for n in images if shape(n)[1] > 1 and shape(n)[2] * shape(n)[3] > 1], _moving(
        program
    )


def _moving(program: Program) -> list[Node]:
    permutes = (node for node in program.find({"permute"}) if not program.is_constant(node))
    return [node for node in permutes if RULES.moves_bytes(node)]


def traffic() -> None:
    rows: list[list[Any]] = []
    for name in zoo.QUICK:
        clean = et_passkit.plan("arm", only=["core.remove_redundant_ops"], verify=False)
        program = clean.preprocess(zoo_edge(name).exported_program())
        stored = et_passkit.plan("arm", only=[NAME]).preprocess(program)
        transposed, permuted = simple_rule(Program(program))
        ours = RULES.traffic(stored)
        simple = sum(map(stored_bytes, transposed))
        totals = (
            simple + sum(map(stored_bytes, permuted)),
            sum(map(stored_bytes, _moving(Program(stored)))),
        )
        rows.append([name, len(transposed), ours.transposes, simple, ours.bytes, *totals])
    rows.append(["all", *(sum(row[column] for row in rows) for column in range(1, 7))])
    header = (
        "model",
        "simple",
        "ours",
        "simple bytes",
        "our bytes",
        "ratio",
        "ratio with permutes",
    )
    cells = (
        [*r[:3], f"{r[3]:,}", f"{r[4]:,}", f"{r[4] / r[3]:.2f}", f"{r[6] / r[5]:.2f}"] for r in rows
    )
    print(format_table(header, cells))


def speed() -> None:
    plan = et_passkit.plan("arm", only=[NAME], verify=False)
    program = zoo_edge("mobilenet_v2").exported_program()
    replay = milliseconds(ExportPass(), lambda: program.graph_module)
    for scope, run in (("program", plan.edge_passes()[0]), ("delegate", plan.preprocess)):
        own = milliseconds(run, lambda: program)
        small, large = (milliseconds(run, lambda n=n: long_program(n), 2) for n in (2000, 20000))  # type: ignore[misc]
        print(
            f"{scope} scope: {own:.0f} ms on MobileNetV2, {own / replay:.2f} of a replay; ", end=""
        )
        print(f"20,000 nodes take {large / small:.1f} times as long as 2,000")


def channels_last_io() -> None:
    for chip in ("ethos-u55-128", "ethos-u85-256"):
        model = zoo.build(*zoo.QUICK["squeeze_excite"])
        stock, ours = (
            et_passkit.measure(*model, f"arm:{chip}", quantizer="int8", only=only)[1].estimate or 0
            for only in ([], ["arm.channels_last_io"])
        )
        print(f"squeeze_excite on {chip}: {stock:,} -> {ours:,} cycles ({ours / stock - 1:+.1%})")


if __name__ == "__main__":
    run_parts(traffic, speed, channels_last_io)
