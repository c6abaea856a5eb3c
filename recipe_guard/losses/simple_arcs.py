"""The scores of every arc under the simple joiner, `am + lm`.

Its softmax over C classes at each of T x (S + 1) points is never formed: the normalisers are one matrix product of
exp(am) and exp(lm). That product is most of the work, so this is torch on every device, with the rest fused by hand.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recipe_guard.losses.allocation import large_empty


def simple_arcs(
    lm: Tensor, am: Tensor, following: Tensor, blank_id: int, lm_only_scale: float, am_only_scale: float
) -> tuple[Tensor, Tensor]:
    """The scores of the symbols `following` (B, S + 1) and of blank, each (B, T, S + 1).

    The last of `following` is blank, so one gather from `am` serves both.
    """
    dtype = torch.promote_types(torch.promote_types(am.dtype, lm.dtype), torch.float32)
    tiny = torch.finfo(dtype).tiny
    lm_classes = torch.stack([following, torch.full_like(following, blank_id)], 2)
    am_exp, am_picked = _ExpAndPick.apply(am, following.unsqueeze(1).expand(-1, am.size(1), -1), dtype)
    lm_exp, lm_picked = _ExpAndPick.apply(lm, lm_classes, dtype)

    joint_scale = 1.0 - lm_only_scale - am_only_scale
    am_scores, lm_scores = (joint_scale + am_only_scale) * am_picked, (joint_scale + lm_only_scale) * lm_picked
    if lm_only_scale or am_only_scale:
        lm_sums = lm_exp.sum(2, keepdim=True)
        lm_scores = lm_scores - lm_only_scale * lm_sums.log()
    if am_only_scale:  # `am` alone means `am` with the batch's average `lm`
        unigram = lm_sums.flatten().reciprocal() @ lm_exp.flatten(0, 1) / lm_sums.numel() + tiny
        am_scores = am_scores - am_only_scale * (am_exp @ unigram).log().unsqueeze(2)
        lm_scores = lm_scores + am_only_scale * unigram.log()[lm_classes]

    norms = joint_scale * (_RowProducts.apply(am_exp, lm_exp) + tiny).log()
    lm_emit, lm_blank = lm_scores.unsqueeze(1).unbind(3)
    return am_scores + lm_emit - norms, am_scores[:, :, -1:] + lm_blank - norms


class _ExpAndPick(torch.autograd.Function):
    """exp(x), and x at the given classes, after each row of x is shifted to peak at 0.

    No joiner notices that shift, so it has no gradient. x itself is not kept.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, classes: Tensor, dtype: torch.dtype) -> Any:
        peaks = x.amax(2, keepdim=True).to(dtype)
        shifted = torch.sub(x, peaks, out=large_empty(x.shape, like=peaks))
        picked = shifted.gather(2, classes)
        ctx.save_for_backward(shifted.exp_(), classes)
        return shifted, picked

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (exp, classes), (exp_grad, picked_grad) = ctx.saved_tensors, gradients
        # In place: `exp` never leaves this file, so its gradient is a new tensor that nobody else holds.
        return exp_grad.mul_(exp).scatter_add_(2, classes, picked_grad), None, None


class _RowProducts(torch.autograd.Function):
    """`left @ right.mT`. Autograd would leave the gradient of `right` transposed, and slow to go through."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return torch.bmm(left, right.mT)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        left, right = ctx.saved_tensors
        return (
            torch.bmm(gradients[0], right, out=large_empty(left.shape, like=left)),
            torch.bmm(gradients[0].mT, left, out=large_empty(right.shape, like=right)),
        )
