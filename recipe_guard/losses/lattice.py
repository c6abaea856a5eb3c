"""Summing over a transducer's alignments, in plain torch.

An alignment is a path on a grid of symbols s and frames t. `emit[b, s, t]` scores the arc that emits
symbol s, and `blank[b, s, t]` the arc to the next frame. Counted in arcs, every path has the same length,
and each arc either stays at s or advances to s + 1: so one step of the recursion is one vector operation.
"""

from typing import Any

import torch
from torch import Tensor

_IMPOSSIBLE = float("-inf")


def sum_alignments(emit: Tensor, blank: Tensor, boundary: Tensor, emit_takes_a_frame: bool) -> tuple[Tensor, ...]:
    """The log total score (B), and the share of it that passes through each arc of `emit` and of `blank`.

    `emit` is (B, S, T), `blank` is (B, S + 1, T), and a row of `boundary` is (first s, first t, last s, last t).
    """
    return tuple(_SumAlignments.apply(emit, blank, boundary, emit_takes_a_frame))


class _SumAlignments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, emit: Tensor, blank: Tensor, boundary: Tensor, emit_takes_a_frame: bool) -> Any:
        batch, states, frames = blank.shape
        s = torch.arange(states, device=blank.device).view(1, -1, 1)
        t = torch.arange(frames, device=blank.device).view(1, 1, -1)
        first_s, first_t, last_s, last_t = boundary.view(batch, 4, 1, 1).unbind(1)
        inside = (s >= first_s) & (s <= last_s) & (t >= first_t) & (t < last_t)
        lag = 0 if emit_takes_a_frame else 1
        step_of = (t + lag * s).expand(batch, -1, -1)
        steps = frames + lag * (states - 1)

        def by_step(scores: Tensor, usable: Tensor) -> Tensor:
            # In double precision: a share is a small difference of sums that reach the thousands.
            grid = scores.new_full((batch, scores.size(1), steps), _IMPOSSIBLE, dtype=torch.float64)
            grid.scatter_(2, step_of[:, : scores.size(1)], scores.double().masked_fill(~usable, _IMPOSSIBLE))
            return grid.permute(2, 0, 1).contiguous()

        stay, advance = by_step(blank, inside), by_step(emit, (inside & (s < last_s))[:, :-1])
        rows = torch.arange(batch, device=blank.device)
        start = (boundary[:, 1] + lag * boundary[:, 0], rows, boundary[:, 0])
        end = (boundary[:, 3] + lag * boundary[:, 2], rows, boundary[:, 2])

        # Backwards is forwards on the mirrored grid, so both run as one batch.
        origins = stay.new_full((steps + 1, 2 * batch, states), _IMPOSSIBLE)
        origins[start] = 0.0
        origins[steps - end[0], rows + batch, states - 1 - end[2]] = 0.0
        both = _sweep(origins, torch.cat([stay, stay.flip(0, 2)], 1), torch.cat([advance, advance.flip(0, 2)], 1))
        before, after = both[:, :batch], both[:, batch:].flip(0, 2)
        total = before[end]

        before = before[:-1] - total.masked_fill(total == _IMPOSSIBLE, 0.0).view(1, -1, 1)
        emit_share = (before[..., :-1] + advance + after[1:, :, 1:]).permute(1, 2, 0).gather(2, step_of[:, :-1])
        blank_share = (before + stay + after[1:]).permute(1, 2, 0).gather(2, step_of)
        shares = emit_share.exp().to(blank.dtype), blank_share.exp().to(blank.dtype)
        ctx.save_for_backward(*shares)
        ctx.mark_non_differentiable(*shares)
        return total.to(blank.dtype), *shares

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        weight = gradients[0].view(-1, 1, 1)
        emit_share, blank_share = ctx.saved_tensors
        return weight * emit_share, weight * blank_share, None, None


def _sweep(scores: Tensor, stay: Tensor, advance: Tensor) -> Tensor:
    """Fill `scores` (steps + 1, B, S + 1), which is 0 where paths begin, with the sum of the paths to each point."""
    advanced = torch.full_like(scores[0], _IMPOSSIBLE)
    arrivals = advanced[:, 1:]
    for now, following, stay_now, advance_now in zip(scores, scores[1:], stay, advance, strict=False):
        torch.add(now[:, :-1], advance_now, out=arrivals)
        torch.maximum(following, torch.logaddexp(now + stay_now, advanced), out=following)
    return scores
