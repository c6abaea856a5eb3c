"""From a CTC head's label at each frame to tokens, and the head as the beam search sees it."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from recipe_guard.common.feasibility import BLANK_ID
from recipe_guard.decode.arrays import Array, as_array, as_tensor
from recipe_guard.decode.token_path import TokenPath


class CtcScorer:
    """A context is the last frame's label. That is the standard topology, with no arcs to store for any vocabulary."""

    def __init__(self, log_probs: Callable[[Tensor], Tensor]) -> None:
        self._log_probs = log_probs

    def log_probs(self, frames: Array, contexts: Array) -> Array:
        return as_array(self._log_probs(as_tensor(frames)))

    def advance(self, contexts: Array, labels: Array) -> tuple[Array, Array]:
        return labels, (labels != BLANK_ID) & (labels != contexts)


def log_probs_of(labels: Sequence[int], log_probs: Tensor) -> list[float]:
    """Of each frame's label. `log_probs` is (T, vocabulary)."""
    return log_probs.gather(1, torch.tensor(labels, device=log_probs.device).unsqueeze(1)).flatten().tolist()


def collapse_to_path(labels: Sequence[int], log_probs: Sequence[float]) -> TokenPath:
    """A token that is held has the first of its frames, and the best of their log probabilities."""
    runs = (list(frames) for _, frames in itertools.groupby(range(len(labels)), labels.__getitem__))
    return TokenPath.of_emissions((labels[run[0]], run[0], max(log_probs[run[0] : run[-1] + 1])) for run in runs)
