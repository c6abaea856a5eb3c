"""What a set of kernels provides. None of it is differentiable, and none of it checks its arguments.

Tensors are contiguous, and indices are int64. Logits may be in half precision; all else is in float32 or better.
"""

from typing import Protocol

from torch import Tensor


class Kernels(Protocol):
    def score_arcs(self, logits: Tensor, symbols: Tensor, blank_id: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each row of `logits` (N, C): the log probability of its symbol, that of blank, and its log-sum-exp."""

    def logit_gradients(
        self, logits: Tensor, symbols: Tensor, blank_id: int, norms: Tensor, emit_grad: Tensor, blank_grad: Tensor
    ) -> Tensor:
        """The backward pass of `score_arcs`, which computes the softmax again from `logits` and `norms`."""

    def sum_alignments(
        self, emit: Tensor, blank: Tensor, starts: Tensor, boundary: Tensor, emit_takes_a_frame: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The log total score of all paths (B), and the share of it that passes through each arc.

        `emit[b, t, r]` and `blank[b, t, r]` score the two arcs that leave frame t at s = `starts[b, t] + r` symbols.
        A row of `boundary` is (first s, first t, last s, last t). Where there is no path, the total is -inf and
        the shares are 0.
        """
