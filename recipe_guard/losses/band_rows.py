"""Copying the decoder's output onto the band."""

from typing import Any

import torch
from torch import Tensor

from recipe_guard.losses.allocation import large_empty


def band_rows(lm: Tensor, ranges: Tensor) -> Tensor:
    """`lm[b, ranges[b, t, r]]`, as (B, T, R, dim)."""
    batch, states, _ = lm.shape
    # A gather and not a sum, so that a position past the end is an error and not the next utterance's row.
    rows = torch.arange(batch * states, device=lm.device).view(batch, states).gather(1, ranges.flatten(1))
    return _LookUp.apply(lm.flatten(0, 1), rows.view_as(ranges))


class _LookUp(torch.autograd.Function):
    """An embedding into `large_empty`. Unlike a gather's, its backward pass sums half precision in float32."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.table_size = len(table)
        found = large_empty((*rows.shape, table.size(1)), like=table)
        torch.index_select(table, 0, rows.flatten(), out=found.flatten(0, -2))
        return found

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (rows,) = ctx.saved_tensors
        options = {"num_weights": ctx.table_size, "padding_idx": -1, "scale_grad_by_freq": False}
        (gradient,) = gradients  # on CUDA, the kernel widens it by itself
        wide = gradient if gradient.is_cuda else gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        return torch.ops.aten.embedding_dense_backward(wide, rows, **options).to(gradient.dtype), None
