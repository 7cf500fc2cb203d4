"""Ship random graphs through XNNPACK, in float and quantized, and run them on the real runtime.

The examples are row-major, channels-last and permuted in turn. A result that `lower` accepts is
compared with the eager model once more.
"""

from __future__ import annotations

import argparse
import copy
import sys
import warnings
from collections import Counter
from functools import partial
from typing import Any

import torch

import et_passkit
from benchmarks.quick_export import quick_export
from et_passkit.accuracy.isolation import ToolError, isolated
from et_passkit.contracts.errors import describe
from et_passkit.engine.internals import pytree
from et_passkit.testing import Case
from et_passkit.testing.random_graphs import for_random_graphs
from et_passkit.verification.noise import sqnr_db

QUANTIZERS = (None, "int8", "dynamic-w8")
ORDERS = ((0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 2, 3), (3, 1, 0, 2))


def outcome(case: Case, order: tuple[int, ...], quantizer: str | None) -> tuple[str, str]:
    """What `lower` makes of it, and why."""
    warnings.simplefilter("ignore")
    model, (x,) = case.build()
    inputs = (torch.empty_permuted(x.shape, order).copy_(x),)
    options: dict[str, Any] = {"dynamic_shapes": case.dynamic_shapes, "quantizer": quantizer}
    try:
        edge = et_passkit.lower(
            model, inputs, "xnnpack", calibration=[inputs] if quantizer else None, **options
        )
    except et_passkit.AccuracyError as error:
        found = error.report.accuracy
        is_noise = found and found.lost_in == "quantization"
        return "refused as noise" if is_noise else "refused as wrong", str(error)
    except (et_passkit.PassError, AssertionError) as error:
        return "crashed", describe(error)
    except et_passkit.PasskitError as error:
        return "not taken", str(error)
    except Exception as error:
        return "crashed", describe(error)
    return _compared(copy.deepcopy(model), edge, inputs, 10 if quantizer else 60)


def _compared(model: Any, edge: Any, inputs: Any, floor_db: float) -> tuple[str, str]:
    """With the eager model, which shares no code with the check of `lower`."""
    with torch.no_grad(), et_passkit.simulator(edge) as run:
        results = (pytree.tree_leaves(call(*copy.deepcopy(inputs))) for call in (model, run))
        worst = min(map(sqnr_db, *results))
    return "right" if worst >= floor_db else "wrong", f"{worst:.1f} dB"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    cases: list[Case] = []
    for_random_graphs(cases.append, options.graphs, options.seed, 3)
    tally: Counter[str] = Counter()
    with quick_export():
        et_passkit.measure(torch.nn.Linear(2, 2), torch.ones(1, 2), "xnnpack", quantizer="int8")
        for number, case in enumerate(cases):
            order, quantizer = ORDERS[number % len(ORDERS)], QUANTIZERS[number % len(QUANTIZERS)]
            try:  # In a fork, since the backend may abort.
                kind, detail = isolated(partial(outcome, case, order, quantizer), 300)
            except ToolError as error:
                kind, detail = "crashed", str(error)
            tally[kind] += 1
            if kind not in ("right", "not taken"):
                print(
                    f"{kind}, in {quantizer} and the order {order}: {detail}\n{case}\n", flush=True
                )
    print(dict(tally))
    return bool(tally["wrong"])


if __name__ == "__main__":
    sys.exit(main())
