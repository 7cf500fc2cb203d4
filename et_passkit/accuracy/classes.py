"""Whether a classifier still gives the float model's classes, and the inputs where it does not."""

from __future__ import annotations

import base64
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from PIL import Image
from scipy import stats
from torch import Tensor

from et_passkit.accuracy.metrics import classes_in, logits_in
from et_passkit.data.labels import Labels
from et_passkit.data.preprocessing import Frame
from et_passkit.reporting.accuracy import RUINED_DB, OutputAccuracy
from et_passkit.reporting.scores import ChangedInput
from et_passkit.verification.outputs import judged

_LEAST_AGREEMENT, _BY_CHANCE = 2 / 3, 0.01
_MOST_SHOWN, _THUMBNAIL = 12, (96, 96)


def keeps_classes(
    outputs: Sequence[OutputAccuracy], expected: Sequence[Any], actual: Sequence[Any]
) -> bool:
    """Whether only logits are noisy, and their classes agree more often than chance explains."""
    if {output.kind for output in judged(outputs) if output.sqnr_db < RUINED_DB} != {"logits"}:
        return False
    return all(map(_agree, classes_in(expected), classes_in(actual)))


def changed_inputs(
    inputs: Sequence[Sequence[Any]],
    expected: Sequence[Any],
    actual: Sequence[Any],
    labels: Labels | None,
) -> tuple[ChangedInput, ...]:
    """The first few, going by the first output that has logits."""

    def found() -> Iterator[ChangedInput]:
        pairs = zip(logits_in(expected)[0], logits_in(actual)[0], strict=True)
        for batch, (old, new) in enumerate((a.argmax(1), b.argmax(1)) for a, b in pairs):
            right = _numbers(labels.batches[batch] if labels else None, len(old))
            for row in (old != new).nonzero().flatten().tolist():
                if (label := right[row]) is None or label >= 0:
                    picture = _picture(inputs[batch], row, len(old))
                    yield ChangedInput(batch, row, int(old[row]), int(new[row]), label, picture)

    return tuple(itertools.islice(found(), _MOST_SHOWN))


def _agree(old: Tensor, new: Tensor) -> bool:
    """A model that always gives one class agrees with any other that does."""
    if old.shape != new.shape:
        return False
    size = int(max(old.max(), new.max())) + 1
    chance = float(old.bincount(minlength=size) @ new.bincount(minlength=size)) / len(old) ** 2
    test = stats.binomtest(int((old == new).sum()), len(old), chance, alternative="greater")
    return bool(test.statistic >= _LEAST_AGREEMENT and test.pvalue < _BY_CHANCE)


def _numbers(labels: Any, rows: int) -> list[Any]:
    try:
        return torch.as_tensor(labels).reshape(rows).tolist()
    except (TypeError, ValueError, RuntimeError):  # They are no classes, or there are none.
        return [None] * rows


def _picture(inputs: Sequence[Any], row: int, rows: int) -> str:
    """Stretched from black to white, since the model's own scaling is not known."""
    for item in inputs:
        is_batch = isinstance(item, Tensor) and item.dim() == 4 and len(item) == rows
        if is_batch and (frame := Frame.of(item)):
            pixels = item[row].detach().float().movedim(frame.axis, -1)
            pixels = ((pixels - pixels.min()) / (pixels.max() - pixels.min())).nan_to_num()
            image = Image.fromarray((pixels * 255).to(torch.uint8).squeeze(-1).numpy())
            image.thumbnail(_THUMBNAIL)
            image.save(file := io.BytesIO(), "PNG")
            return base64.b64encode(file.getvalue()).decode()
    return ""
