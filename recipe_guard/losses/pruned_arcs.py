"""The scores of the arcs inside the band, from the real joiner's logits."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recipe_guard.losses.kernels import kernels_for


def pruned_arcs(logits: Tensor, following: Tensor, blank_id: int) -> tuple[Tensor, Tensor]:
    """The log probabilities of the symbols `following` (B, T, R) and of blank, under `logits` (B, T, R, C)."""
    emit, blank = _PickFromLogSoftmax.apply(logits.contiguous(), following.flatten(), blank_id)
    return emit.view_as(following), blank.view_as(following)


class _PickFromLogSoftmax(torch.autograd.Function):
    """Never stores the softmax: the only tensor that it makes of the logits' size is their gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, symbols: Tensor, blank_id: int) -> Any:
        ctx.kernels, ctx.blank_id = kernels_for(logits), blank_id
        emit, blank, norms = ctx.kernels.score_arcs(logits.flatten(0, -2), symbols, blank_id)
        ctx.save_for_backward(logits, symbols, norms)
        return emit, blank

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        logits, symbols, norms = ctx.saved_tensors
        arc_grads = (gradient.contiguous() for gradient in gradients)
        by_row = ctx.kernels.logit_gradients(logits.flatten(0, -2), symbols, ctx.blank_id, norms, *arc_grads)
        return by_row.view_as(logits), None, None
