"""The kernels for a CPU: hands tensors to the numba loops, on as many threads as torch uses."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from recipe_guard.losses.allocation import large_empty
from recipe_guard.losses.kernels import cpu_loops

_LEAST_PER_THREAD = 1 << 19  # logits; fewer are done before a thread has started
_CELL_COST = 32  # a cell of the lattice takes about as long as this many logits
_WIDENED_AT_ONCE = 1 << 21  # logits; 8 MB in float32


def score_arcs(logits: Tensor, symbols: Tensor, blank_id: int) -> tuple[Tensor, Tensor, Tensor]:
    emit, blank, norms = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(3))
    for rows in _blocks(logits):
        block = logits[rows].float()
        _run(cpu_loops.score_arcs, block.numel(), blank_id, block, symbols[rows], emit[rows], blank[rows], norms[rows])
    return emit, blank, norms


def logit_gradients(
    logits: Tensor, symbols: Tensor, blank_id: int, norms: Tensor, emit_grad: Tensor, blank_grad: Tensor
) -> Tensor:
    gradients = large_empty(logits.shape, like=logits)
    for rows in _blocks(logits):
        block, result = logits[rows].float(), gradients[rows].float()
        per_row = symbols[rows], norms[rows], emit_grad[rows], blank_grad[rows]
        _run(cpu_loops.logit_gradients, block.numel(), blank_id, block, *per_row, result)
        if gradients.dtype != result.dtype:
            gradients[rows] = result
    return gradients


def sum_alignments(
    emit: Tensor, blank: Tensor, starts: Tensor, boundary: Tensor, emit_takes_a_frame: bool
) -> tuple[Tensor, Tensor, Tensor]:
    results = blank.new_empty(len(blank)), torch.zeros_like(emit), torch.zeros_like(blank)
    cost = _CELL_COST * blank.numel()
    _run(cpu_loops.sum_alignments, cost, int(emit_takes_a_frame), emit, blank, starts, boundary, *results)
    return results


def _blocks(logits: Tensor) -> list[slice]:
    """numba has no half precision, so such rows are widened a block at a time, never all at once."""
    if logits.dtype == torch.float32:
        return [slice(None)]
    rows = max(1, _WIDENED_AT_ONCE // logits.size(1))
    return [slice(first, first + rows) for first in range(0, len(logits), rows)]


def _run(loop: Callable[..., None], cost: int, setting: int, *tensors: Tensor) -> None:
    """Share out the first dimension. Each row is one thread's work, so their number does not change the result.

    The threads end with the call. numba's own pool would outlive it, and is not safe to fork.
    """
    threads = max(1, min(torch.get_num_threads(), cost // _LEAST_PER_THREAD, len(tensors[0])))
    pieces = ([piece.numpy() for piece in tensor.detach().tensor_split(threads)] for tensor in tensors)
    own, *others = zip(*pieces, strict=True)
    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(loop, setting, *arrays) for arrays in others]
        loop(setting, *own)
        for job in running:
            job.result()
