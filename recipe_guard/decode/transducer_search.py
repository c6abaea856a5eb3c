"""Batched searches for the stateless transducer. As in icefall, a frame emits at most one token."""

import numpy as np
import torch
from torch import Tensor

from recipe_guard.common.feasibility import BLANK_ID
from recipe_guard.decode.token_path import TokenPath
from recipe_guard.decode.trained_model import TransducerHead


def greedy_search(head: TransducerHead, encoded: Tensor, lengths: Tensor) -> list[TokenPath]:
    frames, lengths = head.encoder_projection(encoded), lengths.to(encoded.device)
    contexts = lengths.new_full((len(frames), head.context_size), BLANK_ID)
    emitted, scores = [], []
    for t in range(frames.size(1)):
        score, best = _log_probs(head, frames[:, t], contexts).max(1)
        best = best.masked_fill(t >= lengths, BLANK_ID)
        moved_on = torch.cat([contexts[:, 1:], best.unsqueeze(1)], 1)
        contexts = torch.where((best != BLANK_ID).unsqueeze(1), moved_on, contexts)
        emitted.append(best)
        scores.append(score)
    rows = zip(torch.stack(emitted, 1).tolist(), torch.stack(scores, 1).tolist(), strict=True)
    return [TokenPath.of_emissions(zip(tokens, range(len(tokens)), each, strict=True)) for tokens, each in rows]


def modified_beam_search(head: TransducerHead, encoded: Tensor, lengths: Tensor, beam_size: int) -> list[TokenPath]:
    frames, counts = head.encoder_projection(encoded), lengths.tolist()
    prefixes = _Prefixes(head.context_size)
    beams = [{prefixes.start(): 0.0} for _ in counts]  # prefix to log probability
    for t in range(frames.size(1)):
        live = [(row, prefix) for row, beam in enumerate(beams) if t < counts[row] for prefix in beam]
        contexts = torch.tensor([prefixes.contexts[prefix] for _, prefix in live], device=frames.device)
        log_probs = _log_probs(head, frames[[row for row, _ in live], t], contexts)
        best = log_probs.topk(min(beam_size, log_probs.size(1)))

        candidates: dict[int, list[tuple[float, int, int, float]]] = {}
        for (row, prefix), scores, tokens in zip(live, best.values.tolist(), best.indices.tolist(), strict=True):
            candidates.setdefault(row, []).extend(
                (beams[row][prefix] + score, prefix, token, score) for score, token in zip(scores, tokens, strict=True)
            )
        for row, options in candidates.items():
            beam: dict[int, float] = {}
            for score, prefix, token, log_prob in sorted(options, key=lambda option: -option[0])[:beam_size]:
                extended = prefixes.extend(prefix, token, t, log_prob)
                beam[extended] = float(np.logaddexp(beam[extended], score)) if extended in beam else score
            beams[row] = beam
    return [prefixes.path(max(beam, key=beam.__getitem__)) for beam in beams]


def _log_probs(head: TransducerHead, frames: Tensor, contexts: Tensor) -> Tensor:
    return head.joiner(frames, head.decoder_projection(head.decoder(contexts))).float().log_softmax(-1)


class _Prefixes:
    """Token sequences as numbered nodes of a tree: to extend or compare one takes the same time at any length."""

    def __init__(self, context_size: int) -> None:
        self.contexts: list[tuple[int, ...]] = []
        self._context_size = context_size
        self._origins: dict[int, tuple[int, int, float]] = {}  # parent, frame and log probability
        self._children: dict[tuple[int, int], int] = {}

    def start(self) -> int:
        self.contexts.append((BLANK_ID,) * self._context_size)
        return len(self.contexts) - 1

    def extend(self, prefix: int, token: int, frame: int, log_prob: float) -> int:
        if token == BLANK_ID:
            return prefix
        if (prefix, token) not in self._children:
            self._children[prefix, token] = len(self.contexts)
            self._origins[len(self.contexts)] = prefix, frame, log_prob
            self.contexts.append((*self.contexts[prefix][1:], token))
        return self._children[prefix, token]

    def path(self, prefix: int) -> TokenPath:
        backwards = []
        while prefix in self._origins:
            token = self.contexts[prefix][-1]
            prefix, frame, log_prob = self._origins[prefix]
            backwards.append((token, frame, log_prob))
        return TokenPath.of_emissions(reversed(backwards))
