"""The searches, for frames that come a chunk at a time. Each finds what its batched form finds."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from recipe_guard.decode.chunks import Emission
from recipe_guard.decode.ctc_search import collapse_to_path
from recipe_guard.decode.decoder import Decoder
from recipe_guard.decode.options import METHODS
from recipe_guard.decode.token_path import BLANK, TokenPath
from recipe_guard.decode.transducer_search import BeamSearch


class LiveSearch(ABC):
    @abstractmethod
    def advance(self, encoded: Tensor) -> None:
        """By the encoder's next frames, (T, dim)."""

    @abstractmethod
    def path(self, has_ended: bool) -> TokenPath:
        """The best so far. A language model scores the end of the sentence too, if it `has_ended`."""

    @abstractmethod
    def forget(self, frames: int) -> None:
        """An utterance has ended after so many. Frames then count from there."""


def live_search(decoder: Decoder, method: str) -> LiveSearch:
    if decoder.guidance_of(method).fusions(method):
        return _Guided(decoder, method)
    if METHODS[method] == "ctc":  # without guidance, the best path through any topology is the greedy one
        return _GreedyCtc(decoder)
    return _GreedyTransducer(decoder) if method == "greedy_search" else _PlainBeam(decoder)


class _Greedy(LiveSearch):
    """It never takes a token back, and runs on across the ends of utterances."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._emissions, self._frames = decoder, list[Emission](), 0

    def path(self, has_ended: bool) -> TokenPath:
        return TokenPath.of_emissions(self._emissions)

    def forget(self, frames: int) -> None:
        self._emissions = [(token, at - frames, score) for token, at, score in self._emissions if at >= frames]
        self._frames -= frames


class _GreedyCtc(_Greedy):
    _last_label = BLANK

    def advance(self, encoded: Tensor) -> None:
        log_probs, labels = self._decoder.model.ctc_log_probs(encoded).max(1)
        for label, log_prob in zip(labels.tolist(), log_probs.tolist(), strict=True):
            if label not in (BLANK, self._last_label):
                self._emissions.append((label, self._frames, log_prob))
            elif label != BLANK and self._emissions:  # held, as in `collapse_to_path`
                _, first_frame, best = self._emissions[-1]
                self._emissions[-1] = label, first_frame, max(best, log_prob)
            self._last_label, self._frames = label, self._frames + 1


class _GreedyTransducer(_Greedy):
    _context = 0

    def advance(self, encoded: Tensor) -> None:
        emissions, self._context = self._decoder.transducer_search.greedy_from(self._context, encoded)
        self._emissions += [(token, self._frames + at, log_prob) for token, at, log_prob in emissions]
        self._frames += len(encoded)


class _Beam(LiveSearch):
    """It starts afresh for each utterance. The end of one is known only later, so the frames are kept to go back to."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._encoded = decoder, list[Tensor]()
        self._start()

    def advance(self, encoded: Tensor) -> None:
        self._encoded.append(encoded)
        self._search_on(encoded)

    def forget(self, frames: int) -> None:
        rest, self._encoded = torch.cat(self._encoded)[frames:].clone(), []
        self._start()
        self.advance(rest)

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _search_on(self, encoded: Tensor) -> None: ...


class _PlainBeam(_Beam):
    def _start(self) -> None:
        self._search = BeamSearch(self._decoder.transducer_search, 1, self._decoder.beam_of("modified_beam_search"))

    def _search_on(self, encoded: Tensor) -> None:
        self._search.advance(encoded.unsqueeze(0), [len(encoded)])

    def path(self, has_ended: bool) -> TokenPath:
        return self._search.best_paths()[0]


class _Guided(_Beam):
    def __init__(self, decoder: Decoder, method: str) -> None:
        self._is_ctc, self._fusions = METHODS[method] == "ctc", decoder.guidance.fusions(method)
        self._max_active = decoder.beam_of(method)
        super().__init__(decoder)

    def _start(self) -> None:
        from recipe_guard.decode.guided_search import GuidedSearch

        context_size = 0 if self._is_ctc else self._decoder.model.transducer.context_size
        self._search = GuidedSearch(1, context_size, self._max_active, self._fusions)

    def _search_on(self, encoded: Tensor) -> None:
        from recipe_guard.decode.guided_search import likeliest_of_ctc

        if self._is_ctc:
            likeliest = likeliest_of_ctc([self._decoder.model.ctc_log_probs(encoded)], self._fusions[0].blank_penalty)
        else:
            likeliest = self._decoder.transducer_search.likeliest(encoded.unsqueeze(0), self._fusions[0])
        self._search.advance(likeliest, [len(encoded)])

    def path(self, has_ended: bool) -> TokenPath:
        ((labels, log_probs),) = self._search.best_paths(has_ended)
        if self._is_ctc:
            return collapse_to_path(labels, log_probs)
        return TokenPath.of_emissions(zip(labels, range(len(labels)), log_probs, strict=True))
