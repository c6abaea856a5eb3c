"""The pruned transducer loss without k2, under k2's names and signatures.

The method is that of Kuang et al., "Pruned RNN-T for fast, memory-efficient ASR training" (2022). A joiner
that only adds its inputs is cheap enough to score every alignment. Its result shows a narrow band in which
the likely alignments lie, and the real joiner runs on that band alone.

Shapes: B utterances, T frames, S symbols, C classes, R symbols in the band. A row of `boundary` is
(0, 0, symbols, frames). `rnnt_type` is "regular", "modified" (a symbol takes a frame) or "constrained"
(and also pays for the blank after it). Half-precision inputs are computed in float32.
"""

import torch
from torch import Tensor

from recipe_guard.losses.lattice import sum_alignments

__all__ = ["do_rnnt_pruning", "get_rnnt_prune_ranges", "rnnt_loss_pruned", "rnnt_loss_smoothed"]


def rnnt_loss_smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    lm_only_scale: float = 0.1,
    am_only_scale: float = 0.1,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
) -> Tensor | tuple[Tensor, tuple[Tensor, Tensor]]:
    """The loss of the joiner `am + lm`, interpolated with those of `lm` alone and of `am` alone.

    `lm` is (B, S + 1, C), `am` is (B, T, C) and `symbols` is (B, S). With `return_grad`, the result comes with
    the two tensors that `get_rnnt_prune_ranges` takes.
    """
    batch, length = symbols.shape
    if am.dim() != 3 or am.size(0) != batch or lm.shape != (batch, length + 1, am.size(2)):
        raise ValueError(
            f"Expected lm (B, S + 1, C), am (B, T, C) and symbols (B, S), but found {tuple(lm.shape)}, "
            f"{tuple(am.shape)} and {tuple(symbols.shape)}."
        )
    with torch.autocast(am.device.type, enabled=False):
        dtype = torch.promote_types(am.dtype, torch.float32)
        tiny = torch.finfo(dtype).tiny
        # Each joiner is blind to a constant per frame or per symbol, so both sides can be normalised first.
        am, lm = am.log_softmax(2, dtype=dtype), lm.log_softmax(2, dtype=dtype)
        am_probs, lm_probs = am.exp(), lm.exp()
        # Scaled so that each row peaks at 1, which keeps the product of two flat rows away from underflow.
        am_peak, lm_peak = am.detach().amax(2, keepdim=True), lm.detach().amax(2, keepdim=True)
        peaks = lm_peak + am_peak.transpose(1, 2)
        joint_norm = (torch.bmm(lm_probs / lm_peak.exp(), (am_probs / am_peak.exp()).transpose(1, 2)) + tiny).log()

        symbols = symbols.long()
        am_emit = am.gather(2, symbols.unsqueeze(1).expand(-1, am.size(1), -1)).transpose(1, 2)
        lm_emit = lm[:, :-1].gather(2, symbols.unsqueeze(2))
        am_blank, lm_blank = am[:, None, :, termination_symbol], lm[:, :, termination_symbol, None]

        joint_scale = 1.0 - lm_only_scale - am_only_scale
        am_scale, lm_scale = joint_scale + am_only_scale, joint_scale + lm_only_scale
        norm = joint_scale * (joint_norm + peaks)
        emit = am_scale * am_emit + lm_scale * lm_emit - norm[:, :-1]
        blank = am_scale * am_blank + lm_scale * lm_blank - norm
        if am_only_scale:  # `am` alone means `am` with the batch's average `lm`
            unigram = lm_probs.mean(dim=(0, 1)) + tiny
            am_only_norm = (am_probs @ unigram).log().unsqueeze(1)
            emit = emit + am_only_scale * (unigram[symbols].log().unsqueeze(2) - am_only_norm)
            blank = blank + am_only_scale * (unigram[termination_symbol].log() - am_only_norm)
        loss, emit_share, blank_share = _loss(emit, blank, boundary, rnnt_type, delay_penalty, reduction)
    if rnnt_type == "regular":  # k2 has a column for emitting after the last frame, which no path does
        emit_share = torch.nn.functional.pad(emit_share, (0, 1))
    return (loss, (emit_share, blank_share)) if return_grad else loss


@torch.no_grad()
def get_rnnt_prune_ranges(px_grad: Tensor, py_grad: Tensor, boundary: Tensor, s_range: int) -> Tensor:
    """For each frame, the positions of the band: (B, T, R), consecutive in the last dimension.

    R is `s_range`, but no more than S + 1, and wider if an utterance could not otherwise reach its last symbol.
    """
    _, states, frames = py_grad.shape
    is_regular = px_grad.size(2) == frames + 1
    if s_range < 1 + is_regular:
        raise ValueError(f"s_range is {s_range}, but no alignment fits a band narrower than {1 + is_regular}.")
    last_s, last_t = boundary[:, 2:3], boundary[:, 3:4]
    if is_regular:
        per_frame = torch.div(last_s + last_t - 1, last_t.clamp(min=1), rounding_mode="floor")
        s_range = max(s_range, int(per_frame.max()) + 1)
    width = min(s_range, states)

    # A band keeps the paths that leave the frame inside it, less those that entered it from below.
    leaving = py_grad.unfold(1, width, 1).sum(3)
    entering = torch.nn.functional.pad(px_grad[:, : states - width, :frames], (0, 0, 1, 0))
    low = (leaving - entering).argmax(1)
    t = torch.arange(frames, device=low.device)
    low = torch.where(t < last_t - 1, low, (last_s - width + 1).clamp(min=0))

    # The band starts at 0, never falls, and climbs no faster than a path inside it can.
    climb = (width - 1 if is_regular else 1) * t
    low = climb - _least_from_here_on(climb - _least_from_here_on(low)).clamp(min=0)
    return low.unsqueeze(2) + torch.arange(width, device=low.device)


def do_rnnt_pruning(am: Tensor, lm: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    """The joiner's two inputs on the band, each (B, T, R, dim), from `am` (B, T, dim) and `lm` (B, S + 1, dim)."""
    batch, frames, width = ranges.shape
    if am.shape[:2] != (batch, frames) or lm.size(0) != batch:
        raise ValueError(f"am {tuple(am.shape)} and lm {tuple(lm.shape)} do not fit ranges {tuple(ranges.shape)}.")
    positions = ranges.reshape(batch, frames * width, 1).expand(-1, -1, lm.size(2))
    return am.unsqueeze(2).expand(-1, -1, width, -1), lm.gather(1, positions).view(batch, frames, width, -1)


def rnnt_loss_pruned(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    use_hat_loss: bool = False,
) -> Tensor:
    """The transducer loss over the alignments inside the band, from the joiner's `logits` (B, T, R, C)."""
    if use_hat_loss:
        raise NotImplementedError("The built-in loss has no use_hat_loss. Install k2 for that.")
    if logits.dim() != 4 or logits.shape[:3] != ranges.shape or symbols.size(0) != logits.size(0):
        raise ValueError(
            f"Expected logits (B, T, R, C), ranges (B, T, R) and symbols (B, S), but found {tuple(logits.shape)}, "
            f"{tuple(ranges.shape)} and {tuple(symbols.shape)}."
        )
    batch, frames, _ = ranges.shape
    with torch.autocast(logits.device.type, enabled=False):
        log_probs = logits.log_softmax(3, dtype=torch.promote_types(logits.dtype, torch.float32))
        following = torch.nn.functional.pad(symbols.long(), (0, 1), value=termination_symbol)
        following = following.gather(1, ranges.reshape(batch, -1)).view_as(ranges)
        arcs = log_probs.gather(3, torch.stack([following, torch.full_like(following, termination_symbol)], 3))
        grid = arcs.new_full((batch, frames, symbols.size(1) + 1, 2), float("-inf"))
        emit, blank = grid.scatter(2, ranges.unsqueeze(3).expand_as(arcs), arcs).permute(3, 0, 2, 1)
        return _loss(emit[:, :-1], blank, boundary, rnnt_type, delay_penalty, reduction)[0]


def _least_from_here_on(values: Tensor) -> Tensor:
    return values.flip(1).cummin(1).values.flip(1)


def _loss(
    emit: Tensor, blank: Tensor, boundary: Tensor | None, rnnt_type: str, delay_penalty: float, reduction: str | None
) -> tuple[Tensor, Tensor, Tensor]:
    if rnnt_type not in ("regular", "modified", "constrained"):
        raise ValueError(f"rnnt_type is {rnnt_type!r}; it must be 'regular', 'modified' or 'constrained'.")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction is {reduction!r}; it must be 'none', 'mean' or 'sum'.")
    batch, length, frames = emit.shape
    if boundary is None:
        boundary = torch.tensor([[0, 0, length, frames]] * batch, device=emit.device)
    elif boundary.shape != (batch, 4):
        raise ValueError(f"boundary is {tuple(boundary.shape)}; it must be ({batch}, 4).")
    if rnnt_type == "constrained":
        emit = emit + blank[:, 1:]
    if delay_penalty > 0:
        earliness = (boundary[:, 3].view(-1, 1, 1) - 1) / 2 - torch.arange(frames, device=emit.device)
        emit = emit + delay_penalty * earliness.to(emit.dtype)
    total, emit_share, blank_share = sum_alignments(emit, blank, boundary.long(), rnnt_type != "regular")
    loss = -total if reduction == "none" else -total.sum() if reduction == "sum" else -total.mean()
    return loss, emit_share, blank_share
