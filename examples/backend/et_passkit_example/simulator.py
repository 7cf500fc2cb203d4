"""The imaginary NPU."""

import json
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def simulate(serialised: bytes, *inputs: np.ndarray) -> list[np.ndarray]:
    program, waiting = json.loads(serialised), list(inputs)
    memory: dict[str, np.ndarray] = {}
    for step in program["steps"]:
        operands = [memory[name] for name in step.get("reads", ())]
        memory[step["name"]] = waiting.pop(0) if step["op"] == "input" else _run(step, operands)
    return [memory[name] for name in program["outputs"]]


def _run(step: dict[str, Any], operands: list[np.ndarray]) -> np.ndarray:
    match step["op"], operands:
        case "constant", []:
            return np.array(step["data"], dtype=np.float32)
        case "conv", [image, weight, *bias]:
            padded = np.pad(image, [(0, 0), *((side, side) for side in step["pad"]), (0, 0)])
            windows = sliding_window_view(padded, weight.shape[1:3], axis=(1, 2))  # type: ignore[call-overload]
            windows = windows[:, :: step["stride"][0], :: step["stride"][1]]
            return np.clip(
                np.einsum("nyxcij,oijc->nyxo", windows, weight) + sum(bias), *step["clamp"]
            )
        case "clamp", [x]:
            return np.clip(x, *step["clamp"])
        case "add", [x, y]:
            return x + y
        case "concat", _:
            return np.concatenate(operands, step["axis"])
        case "transpose", [x]:
            return x.transpose(step["axes"])
        case "reshape", [x]:
            return x.reshape(step["shape"])
    raise ValueError(f"The NPU has no such step: {step}")
