"""Batched searches for the stateless transducer. As in icefall, a frame emits at most one token."""

import numpy as np
import torch
from torch import Tensor

from recipe_guard.common.feasibility import BLANK_ID
from recipe_guard.models.transducer import Transducer


def greedy_search(head: Transducer, encoded: Tensor, lengths: Tensor) -> list[list[int]]:
    frames, lengths = head.encoder_projection(encoded), lengths.to(encoded.device)
    contexts = lengths.new_full((len(frames), head.context_size), BLANK_ID)
    emitted = []
    for t in range(frames.size(1)):
        best = _log_probs(head, frames[:, t], contexts).argmax(1).masked_fill(t >= lengths, BLANK_ID)
        moved_on = torch.cat([contexts[:, 1:], best.unsqueeze(1)], 1)
        contexts = torch.where((best != BLANK_ID).unsqueeze(1), moved_on, contexts)
        emitted.append(best)
    return [[token for token in row if token != BLANK_ID] for row in torch.stack(emitted, 1).tolist()]


def modified_beam_search(head: Transducer, encoded: Tensor, lengths: Tensor, beam_size: int) -> list[list[int]]:
    frames, counts = head.encoder_projection(encoded), lengths.tolist()
    prefixes = _Prefixes(head.context_size)
    beams = [{_Prefixes.EMPTY: 0.0} for _ in counts]  # prefix to log probability
    for t in range(frames.size(1)):
        live = [(row, prefix) for row, beam in enumerate(beams) if t < counts[row] for prefix in beam]
        contexts = torch.tensor([prefixes.contexts[prefix] for _, prefix in live], device=frames.device)
        log_probs = _log_probs(head, frames[[row for row, _ in live], t], contexts)
        best = log_probs.topk(min(beam_size, log_probs.size(1)))

        candidates: dict[int, list[tuple[float, int, int]]] = {}
        for (row, prefix), scores, tokens in zip(live, best.values.tolist(), best.indices.tolist(), strict=True):
            candidates.setdefault(row, []).extend(
                (beams[row][prefix] + score, prefix, token) for score, token in zip(scores, tokens, strict=True)
            )
        for row, options in candidates.items():
            beam: dict[int, float] = {}
            for score, prefix, token in sorted(options, key=lambda option: -option[0])[:beam_size]:
                extended = prefixes.extend(prefix, token)
                beam[extended] = float(np.logaddexp(beam[extended], score)) if extended in beam else score
            beams[row] = beam
    return [prefixes.tokens(max(beam, key=beam.__getitem__)) for beam in beams]


def _log_probs(head: Transducer, frames: Tensor, contexts: Tensor) -> Tensor:
    return head.joiner(frames, head.decoder_projection(head.decoder(contexts))).float().log_softmax(-1)


class _Prefixes:
    """Token sequences as numbered nodes of a tree: to extend or compare one takes the same time at any length."""

    EMPTY = 0

    def __init__(self, context_size: int) -> None:
        self.contexts = [(BLANK_ID,) * context_size]
        self._parents = [self.EMPTY]
        self._children: dict[tuple[int, int], int] = {}

    def extend(self, prefix: int, token: int) -> int:
        if token == BLANK_ID:
            return prefix
        if (prefix, token) not in self._children:
            self._children[prefix, token] = len(self._parents)
            self._parents.append(prefix)
            self.contexts.append((*self.contexts[prefix][1:], token))
        return self._children[prefix, token]

    def tokens(self, prefix: int) -> list[int]:
        backwards = []
        while prefix != self.EMPTY:
            backwards.append(self.contexts[prefix][-1])
            prefix = self._parents[prefix]
        return backwards[::-1]
