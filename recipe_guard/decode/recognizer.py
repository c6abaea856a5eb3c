"""From features of any length to text."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from recipe_guard.common.batch import pad_to
from recipe_guard.common.console import plural
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.feasibility import SHORTEST_INPUT_FRAMES, SUBSAMPLING
from recipe_guard.common.features import FRAME_SECONDS
from recipe_guard.common.files import numbered
from recipe_guard.decode.ctc_search import collapse_to_path, log_probs_of
from recipe_guard.decode.ctc_topology import K2Topology, KaldiTopology, Topology, choose_topology
from recipe_guard.decode.options import DEFAULT_METHODS, METHODS, SearchOptions
from recipe_guard.decode.token_path import TokenPath
from recipe_guard.decode.transducer_search import greedy_search, modified_beam_search
from recipe_guard.losses.backend import import_k2
from recipe_guard.models import checkpoints
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.runtime.devices import device_of
from recipe_guard.runtime.failures import is_out_of_memory
from recipe_guard.runtime.halving import in_halves

log = logging.getLogger(__name__)

_CHUNK_SECONDS = (8.0, 30.0)  # the longest training utterance, within these bounds
_CTC_FRAMES_AT_A_TIME = 500
_MOST_AVERAGED = 10


@dataclass(frozen=True)
class Hypothesis:
    text: str
    path: TokenPath
    retries: int = 0  # with a wider beam, after an empty lattice


class Recognizer:
    def __init__(
        self, exp_dir: Path, bpe_model: Path, epoch: int | None, avg: int | None, options: SearchOptions
    ) -> None:
        """Averages the `avg` epochs up to `epoch`. By default, the last quarter."""
        self.options, self.tokenizer = options, Tokenizer.load(bpe_model)
        self.checkpoints = _choose_checkpoints(exp_dir, epoch, avg)
        remedy = f"Its own is {exp_dir}/bpe.model; name that with --bpe-model."
        self.model, last = checkpoints.average(self.checkpoints, self.tokenizer, bpe_model, remedy)
        seconds = min(max(last["plan"]["bounds"][-1], _CHUNK_SECONDS[0]), _CHUNK_SECONDS[1])
        self.chunk_frames = round(seconds / FRAME_SECONDS)

    def methods(self, requested: Sequence[str]) -> list[str]:
        """The searches to run: those asked for, or `all`, or by default the greedy one of each head."""
        heads = self.model.settings.heads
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

    def move_to_device(self, rank: int = 0) -> None:
        if torch.cuda.is_available():
            self.model.to(torch.device("cuda", rank % torch.cuda.device_count()))

    @torch.no_grad()
    def recognize(self, features: Sequence[Tensor], method: str) -> list[Hypothesis]:
        encoded = self._encode(features)
        if not all(frames.isfinite().all() for frames in encoded):
            raise RecipeError("its features, or the encoder's output for them, are not finite")
        if METHODS[method] == "ctc":
            return [self._search_ctc(frames, method) for frames in encoded]
        batch = (self.model.transducer, pad_sequence(encoded, True), torch.tensor([len(x) for x in encoded]))
        is_greedy = method == "greedy_search"
        found = greedy_search(*batch) if is_greedy else modified_beam_search(*batch, self.options.beam_size)
        return [Hypothesis(self.tokenizer.decode(path.tokens), path) for path in found]

    def _encode(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Attention is quadratic, so long utterances go through in chunks whose middles are joined."""
        plans = [plan_chunks(len(matrix), self.chunk_frames) for matrix in features]
        chunks = [
            pad_to(x[chunk], SHORTEST_INPUT_FRAMES)
            for x, plan in zip(features, plans, strict=True)
            for chunk, _ in plan
        ]
        at_a_time = max(1, int(self.options.batch_seconds / FRAME_SECONDS / max(map(len, chunks))))
        outputs = deque[Tensor]()
        for start in range(0, len(chunks), at_a_time):
            for _, encoded in in_halves(self._encode_together, chunks[start : start + at_a_time], is_out_of_memory):
                if isinstance(encoded, Exception):
                    raise encoded
                outputs.extend(encoded)
        return [torch.cat([outputs.popleft()[kept] for _, kept in plan]) for plan in plans]

    def _encode_together(self, chunks: Sequence[Tensor]) -> list[Tensor]:
        device = device_of(self.model)
        lengths = torch.tensor([len(chunk) for chunk in chunks], device=device)
        encoded, lengths = self.model.encoder(pad_sequence(list(chunks), True).to(device), lengths)
        return [frames[:length] for frames, length in zip(encoded, lengths.tolist(), strict=True)]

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
        return K2Topology(k2, size, modified, device_of(self.model)) if k2 else KaldiTopology(size, modified)


def plan_chunks(frames: int, chunk_frames: int) -> list[tuple[slice, slice]]:
    """Each chunk's input frames, and which of its output frames to keep. Neighbours overlap by a third."""
    margin = chunk_frames // 6 // SUBSAMPLING
    stride = chunk_frames // SUBSAMPLING - 2 * margin
    plan, start = [], 0
    while True:
        is_last = start + chunk_frames >= frames
        kept = slice(margin if start else 0, None if is_last else margin + stride)
        plan.append((slice(start, start + chunk_frames), kept))
        if is_last:
            return plan
        start += stride * SUBSAMPLING


def _choose_checkpoints(exp_dir: Path, epoch: int | None, avg: int | None) -> list[Path]:
    by_epoch = numbered(exp_dir, "epoch")
    if not by_epoch:
        raise RecipeError(f"{exp_dir} has no epoch-N.pt. Train first, or name another --exp-dir.")
    last = epoch or max(by_epoch)
    wanted = range(last - (avg or min(max(last // 4, 1), _MOST_AVERAGED)) + 1, last + 1)
    if last not in by_epoch or (avg and any(number not in by_epoch for number in wanted)):
        raise UsageError(
            f"--epoch {last} --avg {avg or 1} needs {plural(avg or 1, 'epoch')} that end with {last}, but {exp_dir} "
            f"has {len(by_epoch)}, from {min(by_epoch)} to {max(by_epoch)}."
        )
    return [by_epoch[number] for number in wanted if number in by_epoch]
