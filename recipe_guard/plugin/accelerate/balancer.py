"""Zipformer's Balancer (Yao et al., 2024, appendix A.3), with its gradient in closed form.

It passes x on, and adds to the gradient g a push, `scale * |g| * d / rms(d)`, where d is the gradient of a penalty on
each channel: how far its mean / deviation, and the log of its RMS, lie outside their limits.

Let m be mean / deviation, z the standardised x, and w = 1 / (1 + m²). Let p and q be 1, -1 or 0, as m and the RMS
are above, below or within their limits. Then d is a multiple of a + b z, with a = p + q w m and b = q w - p m, and the
RMS of that is hypot(a, b). So the push is |g| times a straight line in x, one for each channel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recipe_guard.runtime.replacement import Function, output_and_gradients

_TINY = 1e-20  # a variance below this is a constant channel's


class BalancerGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, min_mean: float, max_mean: float, min_rms: float, max_rms: float, scale: float, dim: int
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.mean_limits, ctx.power_limits, ctx.scale = (min_mean, max_mean), (min_rms**2, max_rms**2), scale
        ctx.other_dims = [other for other in range(x.dim()) if other != dim % x.dim()]
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (x,), (gradient,) = ctx.saved_tensors, gradients
        mean, power = _moments(x, ctx.other_dims)
        variance = torch.addcmul(power, mean, mean, value=-1)
        varies = variance > _TINY
        inverse_deviation = variance.clamp_(min=_TINY).rsqrt()
        m = mean * inverse_deviation
        p, q = _side(m, ctx.mean_limits), _side(power, ctx.power_limits)
        qw = q.mul_(variance).div_(power.clamp_(min=_TINY))
        a, b = torch.addcmul(p, qw, m), torch.addcmul(qw, p, m, value=-1).mul_(varies)
        size = torch.hypot(a, b).clamp_(min=_TINY)
        a, b = a.div_(size), b.div_(size)
        line = torch.addcmul(a.addcmul_(b, m, value=-1), b * inverse_deviation, x)
        pushed = torch.addcmul(gradient, gradient.abs(), line, value=ctx.scale, out=torch.empty_like(gradient))
        return pushed, None, None, None, None, None, None


def _moments(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    """The mean of x and of its square, in float32."""
    mean = x.mean(dims, keepdim=True, dtype=torch.float32)
    if not x.is_cuda:  # a CPU's norm is slow across rows, and adds them up one by one
        return mean, x.float().square().mean(dims, keepdim=True)
    norm = torch.linalg.vector_norm(x, dim=dims, keepdim=True, dtype=torch.float32)  # makes no copy of x
    return mean, norm.square_().mul_(mean.numel() / x.numel())


def _side(values: Tensor, limits: tuple[float, float]) -> Tensor:
    return (values - values.clamp(*limits)).sign_()


def trial(balance: Function, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """A channel for each way to be below, within or above the two pairs of limits, and one of zeros."""
    means = torch.tensor([-1.5, 0.0, 1.5] * 3 + [0.0])
    sizes = torch.tensor([0.05] * 3 + [1.0] * 3 + [20.0] * 3 + [0.0])
    x = ((torch.randn(8, 25, 10) + means) * sizes).to(device, dtype)
    settings = -0.5, 0.7, 0.4, 5.0, 0.5
    return [*output_and_gradients(balance, x, *settings, -1), *output_and_gradients(balance, x.mT, *settings, 1)]
