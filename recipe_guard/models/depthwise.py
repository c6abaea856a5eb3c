"""Depthwise convolutions in torch's own CUDA kernel, which costs nothing to start.

cuDNN plans one anew for each shape of input, and in fp16 it may compile a kernel too. In speech, nearly every batch
has a new shape.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional


def is_depthwise(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv1d | nn.Conv2d) and layer.groups == layer.in_channels > 1


def convolve_without_cudnn(x: Tensor, layer: nn.Conv1d | nn.Conv2d) -> Tensor:
    """`layer(x)`, for a batch, and a layer that pads with a given number of zeros."""
    # The CUDA kernel would make this copy in each direction.
    return _WithoutCudnn.apply(x.contiguous() if x.is_cuda else x, layer.weight, layer.bias, layer)


class _WithoutCudnn(torch.autograd.Function):
    """torch chooses a library again in the backward pass, so a switch around the forward pass is not enough."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: nn.Conv1d | nn.Conv2d) -> Tensor:
        convolve: Any = functional.conv1d if isinstance(layer, nn.Conv1d) else functional.conv2d
        with _cudnn_off():
            y = convolve(x, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)
        ctx.save_for_backward(x, weight)
        ctx.layer = layer
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (gradient,), layer = gradients, ctx.layer
        x, weight = (saved.to(gradient.dtype) for saved in ctx.saved_tensors)  # as autocast had them
        geometry = layer.stride, layer.padding, layer.dilation, False, layer.output_padding, layer.groups
        with _cudnn_off():
            x_grad, weight_grad, bias_grad = torch.ops.aten.convolution_backward(
                gradient, x, weight, [len(weight)], *geometry, ctx.needs_input_grad[:3]
            )
        return x_grad, weight_grad, bias_grad if ctx.needs_input_grad[2] else None, None


@contextmanager
def _cudnn_off() -> Iterator[None]:
    """`cudnn.flags` would also reset every setting that it is not given."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled
