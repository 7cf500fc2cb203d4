"""Each statistic, gathered batch by batch, is that of all the data at once."""

import pytest
import torch
from torch import nn

from et_passkit.calibration import Gram, Histogram, Means, Ranges
from et_passkit.calibration.statistics import Watch, gather
from et_passkit.engine import Program
from support import seeded


def gathered(make, shape, statistic, arrange=list):
    """The model, all inputs, and the statistic at its only layer."""
    model, batches = seeded(make, shape, 5)
    batches = [(x * 3**k,) for k, (x,) in enumerate(batches)]
    program = Program(torch.export.export(model, batches[0]).module(check_guards=False))
    (layer,) = program.find({"linear", "convolution"})
    gather(program, [watch := Watch({layer: statistic})], arrange(batches), {})
    assert watch.error is None
    return model, torch.cat([x for (x,) in batches]), statistic


def conv():
    return nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2, bias=False)


@pytest.mark.parametrize(
    ("axis", "others"), [(None, (0, 1, 2, 3)), (1, (0, 2, 3)), (-1, (0, 1, 2))]
)
def test_ranges_and_means(axis, others):
    model, x, (ranges, means) = gathered(conv, (2, 4, 6, 6), (Ranges(axis), Means(axis)))
    y = model(x).detach()
    torch.testing.assert_close((ranges.low, ranges.high), (y.amin(others), y.amax(others)))
    torch.testing.assert_close(means.mean.float(), y.mean(others))


@pytest.mark.parametrize("arrange", [list, reversed])
def test_a_histogram_does_not_depend_on_the_order(arrange):
    model, x, found = gathered(conv, (2, 4, 6, 6), Histogram(64), arrange)
    y = model(x).detach()
    assert found.limit / 2 <= y.abs().max() < found.limit
    assert found.counts.tolist() == y.histc(64, -found.limit, found.limit).tolist()


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (conv, (2, 4, 6, 6)),
        (lambda: nn.Conv1d(3, 4, 3, dilation=2, bias=False), (2, 3, 9)),
        (lambda: nn.Linear(5, 3, bias=False), (2, 7, 5)),
    ],
)
def test_a_gram_matrix_gives_the_energy_of_the_layer_s_result(make, shape):
    model, x, gram = gathered(make, shape, Gram())
    weight = model.weight.detach().flatten(1).unflatten(0, (len(gram.matrix), -1))
    energy = (weight @ gram.matrix * weight).sum()
    assert energy.item() == pytest.approx(model(x).square().sum().item(), rel=1e-4)
