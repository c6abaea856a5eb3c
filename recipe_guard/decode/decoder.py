"""From features of any length to text."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.files import digest
from recipe_guard.decode.automaton import Fusion
from recipe_guard.decode.chunks import JoinedPath
from recipe_guard.decode.ctc_search import (
    K2Topology,
    KaldiTopology,
    Topology,
    choose_topology,
    collapse_to_path,
    guided_ctc_search,
    log_probs_of,
)
from recipe_guard.decode.guidance import Guidance
from recipe_guard.decode.options import DEFAULT_METHODS, GUIDED_METHODS, METHODS, SearchOptions
from recipe_guard.decode.streaming import StreamingEncoder
from recipe_guard.decode.token_path import TokenPath
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.decode.transducer_search import TransducerSearch
from recipe_guard.losses.backend import import_k2

log = logging.getLogger(__name__)

_BEAM_SIZE, _BEAM_SIZE_WITH_LM = 4, 64  # a language model can only choose among the words that the beam still holds


@dataclass(frozen=True)
class Hypothesis:
    text: str
    path: TokenPath
    retries: int = 0  # with a wider beam, after an empty lattice


class Decoder:
    def __init__(self, model: TrainedModel, options: SearchOptions, guidance: Guidance | None = None) -> None:
        self.model, self.options, self.tokenizer = model, options, model.tokenizer
        self.guidance = guidance or Guidance()

    @property
    def fingerprint(self) -> str:
        """Of the weights, and of the options that can change a result."""
        versions = [(path.name, path.stat().st_mtime_ns) for path in self.model.checkpoints]
        return digest(versions, replace(self.options, max_duration=None), list(map(self.beam_of, GUIDED_METHODS)))

    def beam_of(self, method: str) -> int:
        """How many hypotheses a beam search keeps."""
        if METHODS[method] == "ctc":
            return self.guidance.options.max_active_states
        return self.options.beam_size or (_BEAM_SIZE_WITH_LM if self.guidance.lm else _BEAM_SIZE)

    def guidance_of(self, method: str) -> Guidance:
        return self.guidance if method in GUIDED_METHODS else Guidance()

    def methods(self, requested: Sequence[str]) -> list[str]:
        """Those asked for, or `all`. By default each head's greedy search, and its beam search if that is guided."""
        heads, is_guided = self.model.heads, self.guidance.options.is_wanted
        self.guidance.options.check_methods(requested)
        if not requested or "all" in requested:
            offered = METHODS if requested or is_guided else DEFAULT_METHODS
            chosen = [method for method in offered if METHODS[method] in heads]
        else:
            chosen = list(dict.fromkeys(requested))
        for method in chosen:
            if METHODS[method] not in heads:
                raise UsageError(f"{method} needs a {METHODS[method]} head, and this model has only {heads[0]}.")
        if "ctc-decoding" in chosen and not is_guided:
            library = "k2" if import_k2(self.options.backend) else "kaldi-decoder"
            log.info(f"CTC topology, in {library}: {choose_topology(self.options.ctc_topo, len(self.tokenizer))[1]}.")
        return chosen

    def recognize(self, features: Sequence[Tensor], method: str) -> list[Hypothesis]:
        return self.search(self.encode(features), method, self.guidance_of(method).fusions(method))

    def encode(self, features: Sequence[Tensor]) -> list[list[Tensor]]:
        """The encoder's output for each chunk of each utterance. A causal model takes any length in one."""
        chunking, streaming = self.model.chunking, self.streaming
        chunks = [
            [x] if streaming else [x[start : start + chunking.frames] for start in chunking.starts(len(x))]
            for x in features
        ]
        encoded = self.model.encode(list(itertools.chain(*chunks)), self.options.batch_seconds, streaming)
        if not all(frames.isfinite().all() for frames in encoded):
            raise RecipeError("its features, or the encoder's output for them, are not finite")
        outputs = iter(encoded)
        return [[next(outputs) for _ in own] for own in chunks]

    def search(
        self, encoded: list[list[Tensor]], method: str, fusions: Sequence[Fusion], beam: int | None = None
    ) -> list[Hypothesis]:
        beam = beam or self.beam_of(method)
        found, hypotheses = iter(self._search_chunks(list(itertools.chain(*encoded)), method, fusions, beam)), []
        for chunks in encoded:
            joined, retries = JoinedPath(self.model.chunking), 0
            for path, own_retries in itertools.islice(found, len(chunks)):
                joined.add(path)
                retries += own_retries
            hypotheses.append(Hypothesis(self.tokenizer.decode((path := joined.path).tokens), path, retries))
        return hypotheses

    @torch.no_grad()
    def _search_chunks(
        self, encoded: list[Tensor], method: str, fusions: Sequence[Fusion], beam: int
    ) -> list[tuple[TokenPath, int]]:
        if METHODS[method] == "ctc" and not fusions:
            return [self._search_ctc(frames, method) for frames in encoded]
        if METHODS[method] == "ctc":
            log_probs = list(map(self.model.ctc_log_probs, encoded))
            paths = guided_ctc_search(log_probs, beam, fusions)
        elif method == "greedy_search":
            paths = self.transducer_search.greedy(pad_sequence(encoded, True), list(map(len, encoded)))
        else:
            search, batch = self.transducer_search, (pad_sequence(encoded, True), list(map(len, encoded)))
            paths = search.guided(*batch, beam, fusions) if fusions else search.beam(*batch, beam)
        return [(path, 0) for path in paths]

    def _search_ctc(self, encoded: Tensor, method: str) -> tuple[TokenPath, int]:
        log_probs = self.model.ctc_log_probs(encoded)
        best = self._topology.best_path(log_probs) if method == "ctc-decoding" else None
        labels = best.labels if best else log_probs.argmax(1).tolist()
        return collapse_to_path(labels, log_probs_of(labels, log_probs)), best.retries if best else 0

    @cached_property
    def streaming(self) -> StreamingEncoder | None:
        return self.model.streaming(None, None)

    @cached_property
    def transducer_search(self) -> TransducerSearch:
        return TransducerSearch(self.model.transducer, len(self.tokenizer), self.model.device)

    @cached_property
    def _topology(self) -> Topology:
        size = len(self.tokenizer)
        modified, k2 = choose_topology(self.options.ctc_topo, size)[0], import_k2(self.options.backend)
        return K2Topology(k2, size, modified, self.model.device) if k2 else KaldiTopology(size, modified)
