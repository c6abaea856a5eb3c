"""Zipformer's activations (Yao et al., 2024): `softplus(x - shift) - 0.08 x - offset`, always in float32."""

import importlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from recipe_guard.runtime.replacement import Function, Replacement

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
class _InTorch:
    shift: float
    offset: float

    def value(self, x: Tensor) -> Tensor:
        x = x.detach().float()
        return functional.softplus(x - self.shift).sub_(x, alpha=_LEAK).sub_(self.offset)

    def value_and_slope(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.value(x), self._softplus_slope(x).sub_(_LEAK)

    def value_and_byte(self, x: Tensor, dropout_prob: float) -> tuple[Tensor, Tensor]:
        """The slope in one byte an element, rounded at random so that it has no bias.

        Recipes size their batches for k2's memory. The draws are k2's as well, so one seed gives one run with either.
        """
        y, slope = self.value(x), self._softplus_slope(x)
        if dropout_prob:
            dropped = torch.rand(x.shape, device=x.device) < dropout_prob
            y.div_(1.0 - dropout_prob).masked_fill_(dropped, 0.0)
            slope.masked_fill_(dropped, _LEAK)
        return y, slope.mul_(_BYTE_LEVELS).add_(torch.rand(x.shape, device=x.device)).to(torch.uint8)

    def times_slope(self, gradient: Tensor, byte: Tensor) -> Tensor:
        return byte.float().div_(_BYTE_LEVELS).sub_(_LEAK).mul_(gradient)

    def _softplus_slope(self, x: Tensor) -> Tensor:
        return (x.detach().float() - self.shift).sigmoid_()


class _InTriton(_InTorch):
    @property
    def _kernels(self) -> Any:
        return importlib.import_module("recipe_guard.plugin.k2_shim.swoosh_cuda")  # Triton may be missing

    def value(self, x: Tensor) -> Tensor:
        return self._activate(x, None)[0]

    def value_and_slope(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._activate(x, torch.float32)

    def value_and_byte(self, x: Tensor, dropout_prob: float) -> tuple[Tensor, Tensor]:
        return super().value_and_byte(x, dropout_prob) if dropout_prob else self._activate(x, torch.uint8)

    def times_slope(self, gradient: Tensor, byte: Tensor) -> Tensor:
        return self._kernels.times_slope(gradient, byte, _LEAK, _BYTE_LEVELS)

    def _activate(self, x: Tensor, slope_dtype: torch.dtype | None) -> Any:
        return self._kernels.activate(x.detach(), self.shift, _LEAK, self.offset, slope_dtype, _BYTE_LEVELS)


def _trial(implementation: Function, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    swoosh, x = implementation(1.0, 0.3), torch.linspace(-16, 16, 1200).view(40, 30).to(device, dtype).mT
    y, byte = swoosh.value_and_byte(x, 0.0)
    gradient = swoosh.times_slope(torch.rand(x.shape).to(device), byte)
    # The gradient is judged at the size of y, since a byte may round the other way.
    return [swoosh.value(x), *swoosh.value_and_slope(x), torch.stack([y, gradient])]


_FUSED = Replacement("Swoosh", _InTorch, _InTriton, _trial)


@dataclass(frozen=True)
class _Swoosh:
    shift: float
    offset: float

    def differentiable(self, x: Tensor, dropout_prob: float = 0.0) -> Tensor:
        return _SlopeInAByte.apply(x, self._for(x), dropout_prob) if x.requires_grad else self.forward(x)

    def forward(self, x: Tensor) -> Tensor:
        return self._for(x).value(x)

    def forward_and_deriv(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._for(x).value_and_slope(x)

    def _for(self, x: Tensor) -> _InTorch:
        implementation = _FUSED.chosen_for(x) if x.is_cuda else _InTorch
        return implementation(self.shift, self.offset)


class _SlopeInAByte(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, swoosh: _InTorch, dropout_prob: float) -> Tensor:
        y, byte = swoosh.value_and_byte(x, dropout_prob)
        ctx.save_for_backward(byte)
        ctx.swoosh, ctx.dropout_prob = swoosh, dropout_prob
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        gradient = ctx.swoosh.times_slope(*gradients, *ctx.saved_tensors)
        return gradient.div_(1.0 - ctx.dropout_prob) if ctx.dropout_prob else gradient, None, None


_LEFT, _RIGHT = _Swoosh(shift=4.0, offset=0.035), _Swoosh(shift=1.0, offset=0.313261687)

swoosh_l, swoosh_l_forward, swoosh_l_forward_and_deriv = _LEFT.differentiable, _LEFT.forward, _LEFT.forward_and_deriv
swoosh_r, swoosh_r_forward, swoosh_r_forward_and_deriv = _RIGHT.differentiable, _RIGHT.forward, _RIGHT.forward_and_deriv
