"""``extensions.correct_bias``"""

from collections.abc import Mapping

from torch.fx import Node

from et_passkit.calibration import CalibratedPass, Calibration, Means, Weight
from et_passkit.engine import Draft, Program, op_name, operand


class CorrectBias(CalibratedPass[Means]):
    """bias  ->  bias + (weight - rounded weight) @ mean(input), for linear layers"""

    def match(self, program: Program, calibration: Calibration) -> dict[Node, Means]:
        return {operand(weight.layer): Means(axis=-1) for weight in _linear(program, calibration)}

    def run(self, draft: Draft, seen: Mapping[Node, Means], calibration: Calibration) -> None:
        for weight in _linear(draft.program, calibration):
            assert weight.bias is not None
            mean = seen[operand(weight.layer)].mean
            weight.set_bias((weight.values - weight.rounded).double() @ mean + weight.bias)
            draft.rewrites += 1


def _linear(program: Program, calibration: Calibration) -> list[Weight]:
    weights = calibration.weights(program)
    return [w for w in weights if op_name(w.layer) == "linear" and w.bias is not None]
