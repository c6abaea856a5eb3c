"""The transducer's decoder, asked as seldom as can be: it is stateless, so equal contexts have equal outputs."""

import itertools

import numpy as np
import torch
from torch import Tensor

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.feasibility import BLANK_ID
from recipe_guard.decode.arrays import Array, as_array, library_of
from recipe_guard.decode.trained_model import TransducerHead

_MOST_VALUES_IN_ADVANCE = 2**21  # some 50 ms of a CPU
_CONTEXTS_AT_A_TIME = 256  # to stay in a CPU's cache
_MOST_VALUES_KEPT = 2**25  # 128 MB


class Predictor:
    """A context is a number, whose digits in base `vocab_size` are the last tokens."""

    def __init__(self, head: TransducerHead, vocab_size: int, device: torch.device) -> None:
        if (count := vocab_size**head.context_size) >= 2**63:
            raise RecipeError(f"A context of {head.context_size} among {vocab_size:,} tokens is too long to search.")
        self._head, self._vocab_size, self._first_digit = head, vocab_size, count // vocab_size
        self._digits = vocab_size ** torch.arange(head.context_size - 1, -1, -1, device=device)
        first = self._compute(torch.zeros(1, dtype=torch.long, device=device))
        self._has_all = count * first.shape[1] <= _MOST_VALUES_IN_ADVANCE
        self._outputs = first
        if self._has_all:
            parts = torch.arange(count, device=device).split(_CONTEXTS_AT_A_TIME)
            self._outputs = library_of(first).concatenate([self._compute(part) for part in parts])
        self._rows: dict[int, int] = {}  # of `_outputs`, by context, unless it has all

    def advance(self, contexts: Array, labels: Array) -> tuple[Array, Array]:
        """The next contexts, and whether each label is a token."""
        is_token, moved_on = labels != BLANK_ID, contexts % self._first_digit * self._vocab_size + labels
        return library_of(contexts).where(is_token, moved_on, contexts), is_token

    def __call__(self, contexts: Array) -> Array:
        """Projected for the joiner."""
        if self._has_all:
            return self._outputs[contexts]
        if library_of(contexts) is torch:  # to see which contexts are new would be to wait for the device
            return self._compute(contexts)
        rows = self._rows_of(contexts.ravel().tolist())
        return self._outputs.take(rows, axis=0).reshape(*contexts.shape, -1)

    def _rows_of(self, contexts: list[int]) -> list[int]:
        if len(self._rows) + len(contexts) > len(self._outputs):
            width, self._rows = self._outputs.shape[1], {}
            self._outputs = np.empty((max(_MOST_VALUES_KEPT // width, len(contexts)), width), np.float32)
        if new := list(set(contexts).difference(self._rows)):
            first = len(self._rows)
            self._outputs[first : first + len(new)] = self._compute(torch.from_numpy(np.array(new)))
            self._rows.update(zip(new, itertools.count(first)))
        return [self._rows[context] for context in contexts]

    def _compute(self, contexts: Tensor) -> Array:
        tokens = contexts[..., None] // self._digits % self._vocab_size
        return as_array(self._head.decoder_projection(self._head.decoder(tokens)))
