"""Batched searches for the stateless transducer. As in icefall, a frame emits at most one token.

A search keeps its books in many operations on small arrays, written so that both NumPy and torch can run them. On a GPU
they are tensors, which stay there. On a CPU they are NumPy's, which starts an operation several times sooner.
"""

import itertools
import math
import operator
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from recipe_guard.common.errors import RecipeError
from recipe_guard.decode.automaton import HASH_FACTOR, Fusion
from recipe_guard.decode.chunks import Emission
from recipe_guard.decode.token_path import BLANK, TokenPath
from recipe_guard.models.transducer import TransducerHead

Array: TypeAlias = Any

_MOST_TO_PICK_ONE_BY_ONE = 8  # argmax is vectorised on a CPU, and topk is not

_MOST_VALUES_IN_ADVANCE = 2**21  # some 50 ms of a CPU
_CONTEXTS_AT_A_TIME = 256  # to stay in a CPU's cache
_MOST_VALUES_KEPT = 2**25  # 128 MB

_WINDOW_FRAMES = 4  # about the distance between tokens
_MOST_STEPS_UNSEEN = 64  # their logits are kept until then


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def library_of(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else torch


def as_array(tensor: Tensor) -> Array:
    """Without a copy, as is the way back."""
    return tensor.numpy() if is_on_host(tensor) else tensor


def as_tensor(array: Array) -> Tensor:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def to_host(array: Array) -> NDArray[Any]:
    """This waits for the device."""
    return as_tensor(array).cpu().numpy()


def take_top(matrix: Array, count: int) -> tuple[Array, Array]:
    """The highest values of each row, falling, and their places. It may spoil the matrix."""
    if library_of(matrix) is torch or count > _MOST_TO_PICK_ONE_BY_ONE:
        highest, where = as_tensor(matrix).topk(count)
        return as_array(highest), as_array(where)
    rows, values, places = np.arange(len(matrix)), [], []
    for _ in range(count):
        places.append(best := matrix.argmax(1))
        values.append(matrix[rows, best])
        matrix[rows, best] = -np.inf
    return np.array(values).T, np.array(places).T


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
        self._lock = threading.Lock()  # streams share it

    def after(self, contexts: Array, tokens: Array) -> Array:
        return contexts % self._first_digit * self._vocab_size + tokens

    def advance(self, contexts: Array, labels: Array) -> tuple[Array, Array]:
        """The next contexts, and whether each label is a token."""
        is_token, moved_on = labels != BLANK, self.after(contexts, labels)
        return library_of(contexts).where(is_token, moved_on, contexts), is_token

    def __call__(self, contexts: Array) -> Array:
        """Projected for the joiner."""
        if self._has_all:
            return self._outputs[contexts]
        if library_of(contexts) is torch:  # to see which contexts are new would be to wait for the device
            return self._compute(contexts)
        with self._lock:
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


class TransducerSearch:
    """Each search takes the encoder's output, padded to (B, T, dim)."""

    @torch.inference_mode()
    def __init__(self, head: TransducerHead, vocab_size: int, device: torch.device) -> None:
        self._head, self.predictor, self.device = head, Predictor(head, vocab_size, device), device

    @torch.inference_mode()
    def greedy(self, encoded: Tensor, lengths: Sequence[int]) -> list[TokenPath]:
        """Label looping (Bataev et al., 2024): each step takes every utterance to its own next token."""
        width, frames = encoded.size(1), self._head.encoder_projection(encoded).flatten(0, 1)
        windows = as_array(functional.pad(frames, (0, 0, 0, _WINDOW_FRAMES)).unfold(0, _WINDOW_FRAMES, 1).mT)
        # Places count frames through the whole batch.
        starts = np.arange(len(lengths) + 1) * width
        places, ends = (as_array(torch.from_numpy(x).to(frames.device)) for x in (starts[:-1], starts[:-1] + lengths))
        contexts, emissions = places * 0, []
        while len(places):
            # None of these steps can be spared, so the device is asked how far it has come only after them all.
            steps = min(math.ceil(int((ends - places).max()) / _WINDOW_FRAMES), _MOST_STEPS_UNSEEN)
            places, contexts, found = self._loop_over_labels(windows, places, ends, contexts, steps)
            emissions.append(found)
            is_live = places < ends
            places, ends, contexts = places[is_live], ends[is_live], contexts[is_live]
        return _paths_of(starts, *map(np.concatenate, zip(*emissions, strict=True)))

    def greedy_from(self, context: int, encoded: Tensor) -> tuple[list[Emission], int]:
        """For a stream: the tokens of its next frames (T, dim), and the context after them."""
        frames, first, emissions = self.project(encoded), 0, []
        while first < len(frames):
            contexts = np.array([context]) if is_on_host(encoded) else torch.tensor([context], device=self.device)
            logits = as_array(self.logits(frames[first:], contexts))
            labels = logits.argmax(1).tolist()
            if (place := next((at for at, label in enumerate(labels) if label != BLANK), None)) is None:
                break
            log_prob = -math.log(library_of(logits).exp(logits[place] - logits[place, labels[place]]).sum())
            emissions.append((labels[place], first + place, log_prob))
            first, context = first + place + 1, self.predictor.after(context, labels[place])
        return emissions, context

    @torch.inference_mode()
    def beam(self, encoded: Tensor, lengths: Sequence[int], size: int) -> list[TokenPath]:
        order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
        search = BeamSearch(self, len(order), size)
        search.advance(encoded[order], [lengths[row] for row in order])
        paths = search.best_paths()
        return [paths[place] for place in np.argsort(order)]

    @torch.inference_mode()
    def guided(self, encoded: Tensor, lengths: Sequence[int], size: int, fusions: Sequence[Fusion]) -> list[TokenPath]:
        from recipe_guard.decode.guided_search import GuidedSearch

        search = GuidedSearch(len(lengths), self._head.context_size, size, fusions)
        search.advance(self.likeliest(encoded, fusions[0]), lengths)
        found = search.best_paths()
        return [TokenPath.of_emissions(zip(labels, itertools.count(), log_probs)) for labels, log_probs in found]

    def likeliest(self, encoded: Tensor, fusion: Fusion) -> Callable[[int, Array, Array], list[Array]]:
        """As a guided search asks for them.

        What the joiner predicts with no audio is its internal language model (Meng et al., 2021), which is subtracted.
        """
        from recipe_guard.decode.guided_search import likeliest_labels

        frames = self.project(encoded)

        def at(time: int, *on_host: Array) -> list[Array]:
            utterances, contexts = (as_array(torch.from_numpy(each).to(self.device)) for each in on_host)
            log_probs = self.logits(frames[utterances, time], contexts).log_softmax(-1)
            internal = self.logits(0.0, contexts)[:, BLANK + 1 :].log_softmax(-1) if fusion.ilme_scale else 0.0
            return likeliest_labels(log_probs, fusion.blank_penalty, -fusion.ilme_scale * internal)

        return at

    def project(self, encoded: Tensor) -> Array:
        return as_array(self._head.encoder_projection(encoded))

    def logits(self, frames: Array, contexts: Array) -> Tensor:
        hidden = frames + self.predictor(contexts)
        return self._head.output(as_tensor(library_of(hidden).tanh(hidden, out=hidden)))

    def _loop_over_labels(
        self, windows: Array, places: Array, ends: Array, contexts: Array, steps: int
    ) -> tuple[Array, Array, tuple[Array, ...]]:
        """The new places and contexts, and the place, label and log probability of what each step stopped at."""
        xp, device, stops = library_of(places), as_tensor(places).device, []
        rows, offsets = (as_array(torch.arange(size, device=device)) for size in (len(places), _WINDOW_FRAMES))
        is_last = offsets == _WINDOW_FRAMES - 1
        for _ in range(steps):
            logits = as_array(self.logits(windows[places], contexts[:, None]))
            best = logits.argmax(2)
            skipped = xp.sign(best + is_last).argmax(1)  # to the window's first token, or else to its last blank
            places, labels = places + skipped, best[rows, skipped]
            stops.append((places, labels, logits[rows, skipped]))
            places, contexts = xp.minimum(places + 1, ends), self.predictor.advance(contexts, labels)[0]
        at, labels, logits = map(xp.stack, zip(*stops, strict=True))
        is_token = (labels != BLANK) & (at < ends)
        log_probs = as_tensor(logits[is_token]).log_softmax(1).amax(1)
        return places, contexts, tuple(map(to_host, (at[is_token], labels[is_token], log_probs)))


class BeamSearch:
    """icefall's modified beam search, on frames that may come piece by piece. Only `best_paths` waits for the device.

    Each array is (utterances, hypotheses). A place without a hypothesis has a score of minus infinity.
    """

    def __init__(self, head: TransducerSearch, utterances: int, size: int) -> None:
        self._head, self._size, self._steps = head, size, list[tuple[Array, ...]]()
        places = torch.arange(utterances * size, device=head.device).view(-1, size)
        self._firsts, self._ranks, self._lengths = as_array(places[:, :1]), as_array(places[0]), [0] * utterances
        self._scores = as_array(torch.where(places % size == 0, 0.0, -math.inf))
        self._contexts = self._hashes = as_array(torch.zeros_like(places))  # a hash stands for the tokens so far

    @np.errstate(divide="ignore")  # the logarithm of 0 is meant
    def advance(self, encoded: Tensor, lengths: Sequence[int]) -> None:
        """`lengths` must fall, so that the last row is the next to end."""
        frames, scores, contexts, hashes = self._head.project(encoded), self._scores, self._contexts, self._hashes
        xp = library_of(scores)
        for time in range(max(lengths)):
            live = sum(length > time for length in lengths)
            log_probs = as_array(self._head.logits(frames[:live, time, None], contexts[:live]).log_softmax(-1))
            scores, chosen = take_top((log_probs + scores[:live, :, None]).reshape(live, -1), self._size)
            chosen = chosen + self._firsts[:live] * log_probs.shape[2]
            parents, labels = chosen // log_probs.shape[2], chosen % log_probs.shape[2]
            contexts, is_token = self._head.predictor.advance(contexts.take(parents), labels)
            hashes = xp.where(is_token, (hashes.take(parents) + labels) * HASH_FACTOR, hashes.take(parents))
            # The first of equal hypotheses gets the sum of their probabilities, and the others nothing. Relative to
            # the best, float32 holds the scores as finely after an hour as after a second.
            is_equal = xp.asarray(hashes[:, :, None] == hashes[:, None, :], dtype=scores.dtype)
            sums = (is_equal @ xp.exp(scores - scores[:, :1])[:, :, None])[:, :, 0]
            scores = xp.log(sums * (is_equal.argmax(2) == self._ranks))
            self._steps.append((parents, labels, log_probs.take(chosen), scores))
        self._scores, self._contexts, self._hashes = scores, contexts, hashes
        self._lengths = list(map(operator.add, self._lengths, lengths))

    def best_paths(self) -> list[TokenPath]:
        return _trace_back(self._steps, self._size, self._lengths)


def _paths_of(starts: Array, places: Array, tokens: Array, log_probs: Array) -> list[TokenPath]:
    order = places.argsort()
    columns = [each[order].tolist() for each in (tokens, places % starts[1], log_probs)]
    bounds = itertools.pairwise(places[order].searchsorted(starts).tolist())
    return [TokenPath(*(column[first:last] for column in columns)) for first, last in bounds]


def _trace_back(steps: list[tuple[Array, ...]], size: int, lengths: Sequence[int]) -> list[TokenPath]:
    """`lengths` falls, so each step is of the first so many utterances. Parents count through the whole batch."""
    join = library_of(steps[0][0]).concatenate
    parents, labels, log_probs, scores = (to_host(join(each)).ravel() for each in zip(*steps, strict=True))
    offsets = size * np.cumsum([0, *(len(step[0]) for step in steps)])
    firsts = size * np.arange(len(lengths))
    places = firsts + scores.reshape(-1, size)[(offsets[np.array(lengths) - 1] + firsts) // size].argmax(1)
    path = np.zeros((len(steps), len(lengths)), np.int64)
    for time in reversed(range(len(steps))):
        live = len(steps[time][0])
        path[time, :live] = offsets[time] + places[:live]
        places[:live] = parents[path[time, :live]]
    owns = (path[:end, row] for row, end in enumerate(lengths))
    return [TokenPath.of_emissions(zip(labels[x].tolist(), itertools.count(), log_probs[x].tolist())) for x in owns]
