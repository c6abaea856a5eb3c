"""From features of any length to text."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.decode.ctc_search import collapse_to_path, log_probs_of
from recipe_guard.decode.ctc_topology import K2Topology, KaldiTopology, Topology, choose_topology
from recipe_guard.decode.options import DEFAULT_METHODS, METHODS, SearchOptions
from recipe_guard.decode.token_path import TokenPath
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.decode.transducer_search import greedy_search, modified_beam_search
from recipe_guard.losses.backend import import_k2

log = logging.getLogger(__name__)

_CTC_FRAMES_AT_A_TIME = 500


@dataclass(frozen=True)
class Hypothesis:
    text: str
    path: TokenPath
    retries: int = 0  # with a wider beam, after an empty lattice


class Decoder:
    def __init__(self, model: TrainedModel, options: SearchOptions) -> None:
        self.model, self.options, self.tokenizer = model, options, model.tokenizer

    def methods(self, requested: Sequence[str]) -> list[str]:
        """The searches to run: those asked for, or `all`, or by default the greedy one of each head."""
        heads = self.model.heads
        if not requested or "all" in requested:
            chosen = [method for method in (METHODS if requested else DEFAULT_METHODS) if METHODS[method] in heads]
        else:
            chosen = list(dict.fromkeys(requested))
        for method in chosen:
            if METHODS[method] not in heads:
                raise UsageError(f"{method} needs a {METHODS[method]} head, and this model has only {heads[0]}.")
        if "ctc-decoding" in chosen:
            library = "k2" if import_k2(self.options.backend) else "kaldi-decoder"
            log.info(f"CTC topology, in {library}: {choose_topology(self.options.ctc_topo, len(self.tokenizer))[1]}.")
        return chosen

    @torch.no_grad()
    def recognize(self, features: Sequence[Tensor], method: str) -> list[Hypothesis]:
        encoded = self.model.encode(features, self.options.batch_seconds)
        if not all(frames.isfinite().all() for frames in encoded):
            raise RecipeError("its features, or the encoder's output for them, are not finite")
        if METHODS[method] == "ctc":
            return [self._search_ctc(frames, method) for frames in encoded]
        batch = (self.model.transducer, pad_sequence(encoded, True), torch.tensor([len(x) for x in encoded]))
        is_greedy = method == "greedy_search"
        found = greedy_search(*batch) if is_greedy else modified_beam_search(*batch, self.options.beam_size)
        return [Hypothesis(self.tokenizer.decode(path.tokens), path) for path in found]

    def _search_ctc(self, encoded: Tensor, method: str) -> Hypothesis:
        # A topology allows every sequence of labels, so the best path of the whole is those of its parts.
        labels, scores, retries = [], [], 0
        for log_probs in map(self.model.ctc_log_probs, encoded.split(_CTC_FRAMES_AT_A_TIME)):
            if method == "ctc-greedy-search":
                part = log_probs.argmax(1).tolist()
            else:
                best = self._topology.best_path(log_probs)
                part, retries = best.labels, retries + best.retries
            labels += part
            scores += log_probs_of(part, log_probs)
        path = collapse_to_path(labels, scores)
        return Hypothesis(self.tokenizer.decode(path.tokens), path, retries)

    @cached_property
    def _topology(self) -> Topology:
        size = len(self.tokenizer)
        modified, k2 = choose_topology(self.options.ctc_topo, size)[0], import_k2(self.options.backend)
        return K2Topology(k2, size, modified, self.model.device) if k2 else KaldiTopology(size, modified)
