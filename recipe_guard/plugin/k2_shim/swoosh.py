"""Zipformer's activations (Yao et al., 2024): `softplus(x - shift) - 0.08 x - offset`, always in float32."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

__all__ = [
    "swoosh_l",
    "swoosh_l_forward",
    "swoosh_l_forward_and_deriv",
    "swoosh_r",
    "swoosh_r_forward",
    "swoosh_r_forward_and_deriv",
]

_LEAK = 0.08
_BYTE_LEVELS = 255 / 1.005  # a slope of 1, rounded up, still fits a byte


@dataclass(frozen=True)
class _Swoosh:
    shift: float
    offset: float

    def differentiable(self, x: Tensor, dropout_prob: float = 0.0) -> Tensor:
        return _SlopeInAByte.apply(x, self, dropout_prob) if x.requires_grad else self.forward(x)

    def forward(self, x: Tensor) -> Tensor:
        x = x.detach().float()
        return functional.softplus(x - self.shift).sub_(x, alpha=_LEAK).sub_(self.offset)

    def forward_and_deriv(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward(x), self.softplus_slope(x).sub_(_LEAK)

    def softplus_slope(self, x: Tensor) -> Tensor:
        return (x.detach().float() - self.shift).sigmoid_()


class _SlopeInAByte(torch.autograd.Function):
    """Keeps one byte an element for the backward pass, rounded at random so that it has no bias.

    Recipes size their batches for k2's memory. The draws are k2's as well, so one seed gives one run with either.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, swoosh: _Swoosh, dropout_prob: float) -> Tensor:
        y, slope = swoosh.forward(x), swoosh.softplus_slope(x)
        ctx.kept_share = 1.0 - dropout_prob
        if dropout_prob:
            dropped = torch.rand(x.shape, device=x.device) < dropout_prob
            y.div_(ctx.kept_share).masked_fill_(dropped, 0.0)
            slope.masked_fill_(dropped, _LEAK)
        ctx.save_for_backward(slope.mul_(_BYTE_LEVELS).add_(torch.rand(x.shape, device=x.device)).to(torch.uint8))
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (levels,) = ctx.saved_tensors
        slope = levels.float().div_(_BYTE_LEVELS).sub_(_LEAK)
        return slope.mul_(gradients[0]).div_(ctx.kept_share), None, None


_LEFT, _RIGHT = _Swoosh(shift=4.0, offset=0.035), _Swoosh(shift=1.0, offset=0.313261687)

swoosh_l, swoosh_l_forward, swoosh_l_forward_and_deriv = _LEFT.differentiable, _LEFT.forward, _LEFT.forward_and_deriv
swoosh_r, swoosh_r_forward, swoosh_r_forward_and_deriv = _RIGHT.differentiable, _RIGHT.forward, _RIGHT.forward_and_deriv
