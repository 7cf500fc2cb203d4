"""The operators that ExecuTorch's runtime has for a decoder's cache, and their meaning in PyTorch.

ExecuTorch's own kernels for PyTorch log a line with every call, and abort the process on a bad
index, which a probe of the verifier may well have. The runtime's kernels are run on the result.
"""

from __future__ import annotations

import executorch.extension.pybindings.portable_lib  # noqa: F401  The next import needs its symbols.
import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  Defines the operators.
from torch import Tensor
from torch.nn import functional

from et_passkit.engine.process import writing_in_order

llama = torch.ops.llama


def update_cache(value: Tensor, cache: Tensor, start_pos: int) -> Tensor:
    indices = start_pos + torch.arange(value.shape[1])
    return update_cache_with_indices(value, cache, 0, indices.expand(len(cache), -1))


def update_cache_with_indices(
    value: Tensor, cache: Tensor, start_pos: int, indices: Tensor
) -> Tensor:
    with writing_in_order():
        for own, slots, rows in zip(cache, indices, value, strict=True):
            own.index_copy_(0, slots, rows)
    return value.new_zeros(1)


def custom_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    start_pos: int,
    attn_mask: Tensor | None = None,
    drpout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Each operand is (batch, slots, heads, depth)."""
    if attn_mask is None:
        end = start_pos + query.shape[1]
        key, value = key.narrow(1, 0, end), value.narrow(1, 0, end)
    if is_causal:
        attn_mask = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool).tril(start_pos)
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    result = functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p=drpout_p, scale=scale, enable_gqa=True
    )
    return result.transpose(1, 2).contiguous()


_library = torch.library.Library("llama", "IMPL")
for _kernel in (update_cache, update_cache_with_indices, custom_sdpa):
    _library.impl(_kernel.__name__, _kernel, "CPU")
