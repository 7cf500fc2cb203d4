"""Round a linear layer's weights to a few bits, with a step for each group of them."""

from __future__ import annotations

import torch
from torch import Tensor

from et_passkit.calibration.rounding import compensated, inverse_factor
from et_passkit.calibration.statistics import Gram
from et_passkit.calibration.weights import Rounded, Weight

_SHRINKING = (1.0, 0.95, 0.9, 0.85, 0.8)  # Of a group's range. Less clips more than it gains.
_ALIKE = 3  # Tokens of one text say much the same, so this many count as one.
_LEAST_STEP = 2.0**-60  # For a group of zeros. XNNPACK refuses a scale that is not normal.


class TokenGram(Gram):
    """Each token counts the same. A decoder's first can have more power than all the others."""

    def weighed(self, rows: Tensor) -> Tensor:
        return torch.nn.functional.normalize(rows, dim=-1)


def group_steps(
    values: Tensor, size: int, limits: tuple[int, int], harms: Tensor | None = None
) -> Tensor:
    """Those with the least squared error. ``harms`` has a factor for each input's errors."""
    groups, (least, largest) = values.float().unflatten(1, (-1, size)), limits
    widest = torch.maximum(groups.amax(-1) / largest, groups.amin(-1) / least)
    # XNNPACK stores scales as bfloat16.
    steps = (widest * torch.tensor(_SHRINKING).view(-1, 1, 1)).clamp(min=_LEAST_STEP).bfloat16()

    def error(step: Tensor) -> Tensor:
        errors = (groups / step).round_().clamp_(*limits).mul_(step).sub_(groups)
        errors = errors if harms is None else errors.mul_(harms.view(-1, size))
        return torch.linalg.vector_norm(errors, dim=-1)

    errors = torch.stack([error(step[..., None]) for step in steps.float()])
    return steps.gather(0, errors.min(0, keepdim=True).indices)[0].float()


def rounded_in_groups(weight: Weight, gram: Gram | None) -> Rounded | None:
    """The loudest inputs go first, while most weights are left to make up for their errors.

    It uses up the Gram matrix, and gives None without a sound one.
    """
    if gram is None or gram.matrix is None:
        return None
    moments, gram.matrix = gram.matrix[0], None
    order = moments.diagonal().argsort(descending=True, stable=True)
    if (factor := inverse_factor(moments[None, order][..., order], gram.rows // _ALIKE)) is None:
        return None
    values, limits, places = weight.values.float(), weight.code_range, order.argsort()
    size = values.shape[1] // weight.steps.shape[1]
    steps = group_steps(values, size, limits, 1 / factor[0].diagonal()[places])
    own = steps.T[order // size]

    def nearest(exact: Tensor, column: int | slice) -> Tensor:
        """As values, since an error is passed on to groups with other steps."""
        return (exact / own[column]).round().clamp(*limits) * own[column]

    return Rounded.of(compensated(values[None, :, order], factor, nearest)[0][:, places], steps)
