"""From the scores of a transducer's arcs to its loss.

An alignment is a path on a grid of frames t and symbols s. Each frame has a band of positions that begins at
`starts[b, t]`. From position r of it, `emit[b, t, r]` scores the arc to the next symbol, and `blank[b, t, r]`
the arc to the next frame. The whole grid is the band that begins at 0 and is S + 1 wide.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recipe_guard.losses.kernels import kernels_for


def lattice_loss(
    emit: Tensor, blank: Tensor, starts: Tensor, boundary: Tensor, rnnt_type: str, delay_penalty: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each utterance's loss, and the share of its probability that passes through each arc of `emit` and `blank`."""
    if rnnt_type == "constrained":
        emit = emit + torch.nn.functional.pad(blank[:, :, 1:], (0, 1), value=float("-inf"))
    if delay_penalty > 0:
        earliness = (boundary[:, 3:] - 1) / 2 - torch.arange(emit.size(1), device=emit.device)
        emit = emit + delay_penalty * earliness.to(emit.dtype).unsqueeze(2)
    tensors = (tensor.contiguous() for tensor in (emit, blank, starts, boundary))
    total, emit_share, blank_share = _SumAlignments.apply(*tensors, rnnt_type != "regular")
    return -total, emit_share, blank_share


class _SumAlignments(torch.autograd.Function):
    """The derivative of the log total by an arc's score is that arc's share."""

    @staticmethod
    def forward(ctx: Any, emit: Tensor, blank: Tensor, starts: Tensor, boundary: Tensor, takes_a_frame: bool) -> Any:
        total, *shares = kernels_for(blank).sum_alignments(emit, blank, starts, boundary, takes_a_frame)
        ctx.save_for_backward(*shares)
        ctx.mark_non_differentiable(*shares)
        return total, *shares

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        weight = gradients[0].view(-1, 1, 1)
        emit_share, blank_share = ctx.saved_tensors
        return weight * emit_share, weight * blank_share, None, None, None
