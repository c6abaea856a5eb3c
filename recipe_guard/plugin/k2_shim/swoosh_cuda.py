"""Swoosh on CUDA, as one Triton kernel where plain torch takes up to ten. `swoosh` has the meaning of each function."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def activate(
    x: Tensor, shift: float, leak: float, offset: float, slope_dtype: torch.dtype | None, levels: float
) -> tuple[Tensor, Tensor | None]:
    y = torch.empty_like(x, dtype=torch.float32)
    if y.stride() != x.stride():  # x has gaps or overlaps. Any other layout is read in the order of its memory
        x = torch.empty_like(y, dtype=x.dtype).copy_(x)
    slope = torch.empty_like(y, dtype=slope_dtype) if slope_dtype else None
    noise = None
    if slope_dtype == torch.uint8:
        noise = torch.rand(x.shape, device=x.device)
        noise = noise if y.is_contiguous() else torch.empty_like(y).copy_(noise)
    _launch(_activate, x, y, slope, noise, x.numel(), shift, leak, offset, levels)
    return y, slope


def times_slope(gradient: Tensor, slope: Tensor, leak: float, levels: float) -> Tensor:
    result = torch.empty_like(slope, dtype=torch.float32)
    if gradient.stride() != result.stride():
        gradient = result.copy_(gradient)
    _launch(_times_slope, gradient, slope, result, result.numel(), leak, levels)
    return result


def _launch(program: Any, first: Tensor, *others: Any) -> None:
    with torch.cuda.device_of(first):  # Triton runs on the current device, wherever its arguments are
        program[(triton.cdiv(first.numel(), _BLOCK),)](first, *others, _BLOCK)


@triton.jit
def _activate(
    inputs: tl.tensor,
    outputs: tl.tensor,
    slopes: tl.tensor,
    noise: tl.tensor,
    count: tl.tensor,
    shift: tl.tensor,
    leak: tl.tensor,
    offset: tl.tensor,
    levels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists = index < count
    x = tl.load(inputs + index, exists, other=0).to(tl.float32)
    shifted = x - shift
    small = tl.exp(-tl.abs(shifted))  # never overflows
    tl.store(outputs + index, tl.where(shifted > 0, shifted, 0.0) + tl.log(1 + small) - leak * x - offset, exists)
    if slopes is not None:
        sigmoid = tl.where(shifted > 0, 1.0, small) / (1 + small)
        if noise is None:
            tl.store(slopes + index, sigmoid - leak, exists)
        else:
            tl.store(slopes + index, (sigmoid * levels + tl.load(noise + index, exists, other=0)).to(tl.uint8), exists)


@triton.jit
def _times_slope(
    gradients: tl.tensor,
    slopes: tl.tensor,
    results: tl.tensor,
    count: tl.tensor,
    leak: tl.tensor,
    levels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists = index < count
    slope = tl.load(slopes + index, exists, other=0).to(tl.float32) / levels - leak
    tl.store(results + index, slope * tl.load(gradients + index, exists, other=0).to(tl.float32), exists)
