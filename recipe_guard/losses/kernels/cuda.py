"""The kernels for CUDA: launches the Triton programs.

Block sizes are fixed, and no length is compiled in, so a new batch shape never waits for the compiler.
"""

from typing import Any

import torch
from torch import Tensor

from recipe_guard.losses.kernels import cuda_programs

CLASSES_PER_BLOCK = 512
SYMBOLS_PER_BLOCK = 128  # one for each thread
# One stage: a load must not be issued early, across the barrier that makes its value ready.
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 1}


def score_arcs(logits: Tensor, symbols: Tensor, blank_id: int) -> tuple[Tensor, Tensor, Tensor]:
    emit, blank, norms = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(3))
    tensors = logits, symbols, emit, blank, norms
    _launch(cuda_programs.score_arcs, tensors, logits.size(1), blank_id, CLASSES_PER_BLOCK)
    return emit, blank, norms


def logit_gradients(
    logits: Tensor, symbols: Tensor, blank_id: int, norms: Tensor, emit_grad: Tensor, blank_grad: Tensor
) -> Tensor:
    gradients = torch.empty_like(logits)
    tensors = logits, symbols, norms, emit_grad, blank_grad, gradients
    _launch(cuda_programs.logit_gradients, tensors, logits.size(1), blank_id, CLASSES_PER_BLOCK)
    return gradients


def sum_alignments(
    emit: Tensor, blank: Tensor, starts: Tensor, boundary: Tensor, emit_takes_a_frame: bool
) -> tuple[Tensor, Tensor, Tensor]:
    results = blank.new_empty(len(blank)), torch.zeros_like(emit), torch.zeros_like(blank)
    # In double precision: the odds of an arc are a small difference of sums in the thousands.
    remaining = torch.empty_like(blank, dtype=torch.float64)
    tensors = emit, blank, starts, boundary, remaining, *results
    _launch(cuda_programs.sum_alignments, tensors, *blank.shape[1:], int(emit_takes_a_frame), SYMBOLS_PER_BLOCK)
    return results


def _launch(program: Any, tensors: tuple[Tensor, ...], *numbers: int) -> None:
    """One program for each row of the first tensor."""
    with torch.cuda.device_of(tensors[0]):  # Triton runs on the current device, wherever its arguments are
        program[(len(tensors[0]),)](*tensors, *numbers, **LAUNCH_OPTIONS)
