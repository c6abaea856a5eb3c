"""Three small functions that a Zipformer calls hundreds of times in a step, each with its trial."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recipe_guard.runtime.replacement import Function, output_and_gradients


def identity(x: Tensor) -> Tensor:
    """The recipe's is a split into one piece, whose backward pass copies the gradient."""
    return x


def identity_trial(function: Function, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    return output_and_gradients(function, torch.randn(3, 4, 5).to(device, dtype))


def softmax(x: Tensor, dim: int) -> Tensor:
    """In the precision of x, which torch's kernels widen as they read. Autocast would write it out in float32."""
    y = x.softmax(dim, dtype=x.dtype)
    return y.to(torch.get_autocast_gpu_dtype()) if torch.is_autocast_enabled() else y


def softmax_trial(function: Function, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    x = (2 * torch.randn(3, 9, 20)).to(device, dtype)
    return [*output_and_gradients(function, x, -1), *output_and_gradients(function, x, 1)]


class GradientTowardsRange(torch.autograd.Function):
    """Passes x on. Where it is outside its range, the gradient takes the sign that leads back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, least: float, greatest: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.limits = least, greatest
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (x,), (gradient,) = ctx.saved_tensors, gradients
        excess = x - x.clamp(*ctx.limits)
        return torch.where(excess == 0, gradient, gradient.copysign(excess)), None, None


def range_trial(function: Function, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    return output_and_gradients(function, torch.randn(60).to(device, dtype), -0.5, 0.25)
