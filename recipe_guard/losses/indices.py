"""Checking symbols and boundaries. The kernels index memory by them, and on a GPU one bad index would end the process.

Those on the host are read, and a bad one raises an error. Reading those on a device would mean waiting for it. They
are clamped there instead, and the utterance is marked, so that its loss can be NaN.
"""

import torch
from torch import Tensor
from torch.nn import functional


def is_on_host(indices: Tensor) -> bool:
    return indices.device.type == "cpu"


def checked_indices(
    symbols: Tensor, blank_id: int, boundary: Tensor | None, scores: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For `scores` (B, T, ..., C), and on their device, three things.

    The symbol that follows each of the S + 1 positions (blank, for the last), the boundary, and the bad utterances.
    """
    (batch, length), frames, classes = symbols.shape, scores.size(1), scores.size(-1)
    if not -classes <= blank_id < classes:
        raise ValueError(f"termination_symbol is {blank_id}, but there are {classes} classes.")
    if boundary is None:
        boundary = torch.tensor([[0, 0, length, frames]] * batch)
    if boundary.shape != (batch, 4):
        raise ValueError(f"boundary is {tuple(boundary.shape)}; it must be ({batch}, 4).")
    following = functional.pad(symbols.long(), (0, 1), value=blank_id % classes)
    if is_on_host(following):
        _require_classes(following, classes)
    if is_on_host(boundary):
        _require_within(boundary, length, frames)

    given = torch.cat([each.to(scores.device, torch.int64, non_blocking=True) for each in (boundary, following)], 1)
    limits = torch.tensor([length, frames] * 2 + [classes - 1] * (length + 1)).to(scores.device, non_blocking=True)
    safe = given.clamp(min=0).minimum(limits)
    return safe[:, 4:], safe[:, :4], (safe != given).any(1)


def _require_classes(symbols: Tensor, classes: int) -> None:
    least, greatest = torch.stack(symbols.aminmax()).tolist()
    if least < 0 or greatest >= classes:
        raise ValueError(f"symbols holds {least if least < 0 else greatest}, but the classes are 0 to {classes - 1}.")


def _require_within(boundary: Tensor, length: int, frames: int) -> None:
    for index, row in enumerate(boundary.tolist()):
        first_s, first_t, last_s, last_t = row
        if not (0 <= first_s <= last_s <= length and 0 <= first_t <= last_t <= frames):
            raise ValueError(f"boundary[{index}] is {row}, which is not within {length} symbols and {frames} frames.")
