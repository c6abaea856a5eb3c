"""Zipformer's BiasNorm (Yao et al., 2024), `x exp(log_scale) / rms(x - bias)`, with its gradient in closed form."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recipe_guard.runtime.replacement import Function, output_and_gradients


class BiasNormalization(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, log_scale: Tensor, dim: int, keeps_output: bool) -> Tensor:
        """`keeps_output` saves memory where the next layer keeps the output anyway."""
        ctx.dim, ctx.keeps_output = dim % x.dim(), keeps_output
        bias = bias.detach().view(-1, *[1] * (x.dim() - 1 - ctx.dim))
        norm = torch.linalg.vector_norm(x - bias, dim=dim, keepdim=True)
        factor = log_scale.exp().mul_(math.sqrt(len(bias))) / norm
        y = x * factor
        ctx.save_for_backward(y if keeps_output else x, bias, norm, factor)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (kept, bias, norm, factor), (gradient,) = ctx.saved_tensors, gradients
        x = kept / factor if ctx.keeps_output else kept
        through_x = gradient * factor
        by_log_factor = (through_x * x).sum(ctx.dim, keepdim=True)
        by_bias = (x - bias).mul_(by_log_factor / norm.square())
        return through_x.sub_(by_bias), by_bias.sum_to_size(bias.shape).flatten(), by_log_factor.sum(), None, None


def trial(normalize: Function, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    bias, log_scale = torch.randn(12).to(device), torch.tensor(0.7).to(device)
    x = (torch.randn(5, 7, 12) * torch.logspace(-2, 1, 7).unsqueeze(1)).to(device, dtype)
    return [
        *output_and_gradients(normalize, x, bias, log_scale, -1, False),
        *output_and_gradients(normalize, x, bias / 100, log_scale, -1, False),  # where an epsilon would show
        *output_and_gradients(normalize, x.mT, bias, log_scale, 1, True),
    ]
