"""Weights are compared by their bits."""

import pytest
import torch

from et_passkit.engine.comparison import same_tensor


@pytest.mark.parametrize(
    "view", [lambda x: x[::2], lambda x: x[:2:2], lambda x: x[:1].expand(3), lambda x: x[0]]
)
def test_a_weight_may_have_any_strides(view):
    weight = torch.arange(6.0)
    assert same_tensor(view(weight), view(weight.clone()))
    assert not same_tensor(view(weight), view(weight + 1))
