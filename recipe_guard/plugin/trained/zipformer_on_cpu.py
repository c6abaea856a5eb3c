"""Zipformer's subsampling, arranged for inference on a CPU. As it stands, it waits on memory for most of its time."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from recipe_guard.runtime.replacement import Function, Replacement

_POINTS_AT_A_TIME = 512  # of time and frequency, so that their hidden activations stay in the cache


def speed_up_subsampling(model: nn.Module) -> None:
    """Of a model that is not to be trained. One without Zipformer's ConvNeXt block is left as it is."""
    subsampling: Any = getattr(model, "encoder_embed", None)
    if (block := getattr(subsampling, "convnext", None)) is None:
        return
    subsampling.to(memory_format=torch.channels_last)
    stock = block.forward

    def trial(function: Function, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        with torch.no_grad():
            return [function(torch.randn(2, block.depthwise_conv.in_channels, 20, 19))]

    faster = Replacement("ConvNeXt", stock, partial(_convnext_in_parts, block), trial)
    block.forward = lambda x: stock(x) if x.device.type != "cpu" or torch.jit.is_tracing() else faster(x)


def _convnext_in_parts(block: Any, x: Tensor) -> Tensor:
    up, down = ((layer.weight.flatten(1), layer.bias) for layer in (block.pointwise_conv1, block.pointwise_conv2))
    points = block.depthwise_conv(x).permute(0, 2, 3, 1).flatten(0, 2)
    parts = [
        functional.linear(block.activation(functional.linear(part, *up)), *down)
        for part in points.split(_POINTS_AT_A_TIME)
    ]
    return x + torch.cat(parts).view(x.size(0), *x.shape[2:], -1).permute(0, 3, 1, 2)
