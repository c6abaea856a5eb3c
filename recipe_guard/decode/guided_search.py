"""The search of either head under a language model and hotwords, by token passing on the CPU.

Importing this compiles it, or loads it from numba's cache.
"""

from collections.abc import Callable, Sequence

import numba
import numpy as np
from numba import f4, f8, i8
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from recipe_guard.decode.automaton import ARC, HASH_FACTOR, STATE, TOKEN, Array, Automaton, Fusion
from recipe_guard.decode.token_path import BLANK
from recipe_guard.runtime.compiling import compiled

_MOST_LABELS = 24  # by which a hypothesis is extended
_BEAM = 13.0  # a hypothesis that falls so far behind the best is dropped

_HYPOTHESIS = np.dtype(
    [
        ("utterance", "i8"),
        ("parent", "i8"),  # its place in the frame before
        ("label", "i8"),  # of this frame
        ("log_prob", "f8"),  # of that label
        ("score", "f8"),
        ("context", "i8"),  # one number for all that the head remembers
        ("hash", "i8"),  # of the tokens so far
        ("state", "i8"),  # in the first automaton
        ("other_state", "i8"),
    ]
)
_NO_FUSION = Fusion(Automaton(0, False, *(np.zeros(0, kind) for kind in (TOKEN, ARC, STATE))))

# Of a frame, by utterance and context: what `likeliest_labels` gives.
Likeliest = Callable[[int, Array, Array], list[Array]]


def likeliest_labels(log_probs: Tensor, blank_penalty: float = 0.0, token_bonus: Tensor | float = 0.0) -> list[Array]:
    """Their scores, falling along the last axis, the labels, and their log probabilities."""
    scores = (log_probs := log_probs.float()).clone()
    scores[..., BLANK] -= blank_penalty
    scores[..., BLANK + 1 :] += token_bonus
    best, labels = scores.topk(min(_MOST_LABELS, scores.size(-1)))
    return [each.cpu().numpy() for each in (best, labels, log_probs.gather(-1, labels))]


def likeliest_of_ctc(log_probs: Sequence[Tensor], blank_penalty: float = 0.0) -> Likeliest:
    """`log_probs` is (T, vocabulary) for each utterance."""
    by_time = likeliest_labels(pad_sequence(list(log_probs)), blank_penalty)
    return lambda time, utterances, _: [each[time].take(utterances, 0) for each in by_time]


class GuidedSearch:
    """Of a batch of utterances, whose frames may come piece by piece. `context_size` is 0 for CTC."""

    def __init__(self, utterances: int, context_size: int, max_active: int, fusions: Sequence[Fusion]) -> None:
        first, other, *_ = (Fusion(each.automaton, *map(float, each[1:])) for each in (*fusions, _NO_FUSION))
        self._fusions, self._beam, self._max_active = (first, other), _BEAM + first.reach + other.reach, max_active
        self._contexts = len(first.automaton.tokens) ** context_size  # how many there are
        start = np.zeros(utterances, _HYPOTHESIS)
        start["utterance"] = range(utterances)
        start["state"], start["other_state"] = first.automaton.start, other.automaton.start
        self._frames, self._lengths = [start], np.zeros(utterances, np.int64)

    def advance(self, likeliest: Likeliest, lengths: Sequence[int]) -> None:
        """By so many new frames, which `likeliest` counts from 0. An utterance with fewer than the most has ended."""
        ends = np.array(lengths)
        for time in range(max(lengths)):
            last = self._frames[-1]
            alive = np.flatnonzero(ends[last["utterance"]] > time)
            labels = likeliest(time, last["utterance"][alive], last["context"][alive])
            self._frames.append(
                _next_frame(last, alive, *labels, self._contexts, *self._fusions, self._beam, self._max_active)
            )
        self._lengths += ends

    def best_paths(self, has_ended: bool = True) -> list[tuple[list[int], list[float]]]:
        """For each utterance, the label of each frame so far and its log probability."""
        places = np.array([self._winner(row, has_ended) for row in range(len(self._lengths))])
        paths = np.zeros((len(places), self._lengths.max()), _HYPOTHESIS)
        for time in reversed(range(paths.shape[1])):
            rows = np.flatnonzero(self._lengths > time)
            paths[rows, time] = self._frames[time + 1][places[rows]]
            places[rows] = paths["parent"][rows, time]
        owns = (path[:length] for path, length in zip(paths, self._lengths, strict=True))
        return [(path["label"].tolist(), path["log_prob"].tolist()) for path in owns]

    def _winner(self, utterance: int, has_ended: bool) -> int:
        last, (first, other) = self._frames[self._lengths[utterance]], self._fusions
        own = last[places := np.flatnonzero(last["utterance"] == utterance)]
        for_ending = finish(first, own["state"]) + finish(other, own["other_state"]) if has_ended else 0.0
        return int(places[(own["score"] + for_ending).argmax()])


def finish(fusion: Fusion, states: Array) -> Array | float:
    """What the end of the utterance adds."""
    if not len(every := fusion.automaton.states):
        return 0.0
    return (every["end_weight"][states] + every["final_weight"][every["after_word"][states]]) * fusion.scale


@numba.njit(_nrt=False)  # to count the references to its arrays would take longer than all the rest
def extend(fusion: Fusion, state: int, token: int, breaks: bool) -> tuple[int, float]:
    """The next state, and the score to add. If it `breaks`, the token starts a word whatever it is."""
    _, _, tokens, arcs, states = fusion.automaton
    weight = bonus = 0.0
    if breaks or tokens[token].starts_word:
        state, weight = states[state].after_word, states[state].end_weight
    if not tokens[token].is_space:
        bonus = fusion.word_bonus * (states[state].after_word == state)
        while True:
            arc, count = states[state].first_arc, states[state].arcs
            while count > 1:  # a binary search
                half = count // 2
                arc, count = arc + half * (arcs[arc + half].token <= token), count - half
            if count and arcs[arc].token == token:
                break
            state, weight = states[state].backoff, weight + states[state].backoff_weight
        state, weight = arcs[arc].target, weight + arcs[arc].weight
        if tokens[token].ends_word:
            state, weight = states[state].after_word, weight + states[state].end_weight
    return state, weight * fusion.scale + bonus


@numba.njit
def _keep_best(candidates: Array, kept: Array, beam: float) -> int:
    """Fills `kept`, best first, and returns how far.

    Hypotheses with the same context and states have the same future, so only the best of them is kept. It gains the
    probability of its other alignments.
    """
    count, order = 0, np.argsort(-candidates["score"])
    slots = np.full(4 * len(kept), -1)  # a hash table of places in `kept`
    for place in order:
        new = candidates[place]
        if new.score < candidates[order[0]].score - beam:
            break
        slot = ((new.state * HASH_FACTOR + new.context + new.other_state) * HASH_FACTOR >> 32) % len(slots)
        while slots[slot] >= 0:
            old = kept[slots[slot]]
            if old.state == new.state and old.context == new.context and old.other_state == new.other_state:
                if old.hash == new.hash:
                    old.score = np.logaddexp(old.score, new.score)
                break
            slot = (slot + 1) % len(slots)
        else:
            if count < len(kept):
                kept[count], slots[slot], count = new, count, count + 1
    return count


_HYPOTHESES, _FUSION = numba.from_dtype(_HYPOTHESIS)[::1], numba.typeof(_NO_FUSION)
_SIGNATURE = _HYPOTHESES(_HYPOTHESES, i8[::1], f4[:, ::1], i8[:, ::1], f4[:, ::1], i8, _FUSION, _FUSION, f8, i8)


@compiled(_SIGNATURE)
def _next_frame(
    last: Array,
    alive: Array,
    scores: Array,
    labels: Array,
    log_probs: Array,
    contexts: int,
    first: Fusion,
    other: Fusion,
    beam: float,
    max_active: int,
) -> Array:
    """The labels have a row for each of `last[alive]`, which go by utterance and best first."""
    words, vocab_size = first.automaton, len(first.automaton.tokens)
    candidates, kept = np.empty(2 * labels.size, _HYPOTHESIS), np.empty(2 * labels.size, _HYPOTHESIS)
    found, total, best = 0, 0, -np.inf
    for row, parent in enumerate(alive):
        old = last[parent]
        for rank, label in enumerate(labels[row]):
            score = old.score + scores[row, rank]
            if score < best - beam:
                break
            is_token = label != BLANK and (contexts > 1 or label != old.context)
            may_break = is_token and words.ends_words_anywhere and words.states[old.state].after_word != old.state
            for breaks in range(1 + (may_break and not words.tokens[label].is_space)):
                candidates[found] = old
                new, found = candidates[found], found + 1
                new.parent, new.label, new.log_prob, new.score = parent, label, log_probs[row, rank], score
                if contexts == 1:  # CTC remembers the last frame's label, which is the standard topology
                    new.context = label
                elif is_token:
                    new.context = old.context % (contexts // vocab_size) * vocab_size + label
                if is_token:
                    new.state, added = extend(first, old.state, label, breaks == 1)
                    new.score, new.hash = score + added, (old.hash + label) * HASH_FACTOR
                if is_token and len(other.automaton.states):
                    new.other_state, added = extend(other, old.other_state, label, False)
                    new.score += added
                best = max(best, new.score)
        if row + 1 == len(alive) or last[alive[row + 1]].utterance != old.utterance:
            total += _keep_best(candidates[:found], kept[total : total + max_active], beam)
            found, best = 0, -np.inf
    return kept[:total].copy()
