"""Scores for token sequences, in arrays. Both an n-gram model and a list of hotwords become an automaton."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

HASH_FACTOR = 0x5851F42D4C957F2D  # of Knuth's 64-bit generator

# A search jumps about in millions of states, so what it needs of one lies together.
TOKEN = np.dtype([("starts_word", "?"), ("ends_word", "?"), ("is_space", "?")])
ARC = np.dtype([("token", "i4"), ("target", "i4"), ("weight", "f4")])  # a higher weight is better
STATE = np.dtype(
    [
        ("first_arc", "i4"),
        ("arcs", "i4"),  # how many
        ("backoff", "i4"),
        ("backoff_weight", "f4"),
        ("after_word", "i4"),  # where the end of a word leads. A state between words leads to itself
        ("end_weight", "f4"),  # of going there
        ("final_weight", "f4"),  # of the utterance's end, in a state between words
    ]
)


class Automaton(NamedTuple):
    """A state that has no arc for a token backs off to another, until one has. The last state has them all."""

    start: int
    ends_words_anywhere: bool  # as a model of Chinese words does. The search then tries each token both ways
    tokens: Array
    arcs: Array  # by state, and then by token
    states: Array

    @classmethod
    def of(
        cls, start: int, tokens: Array, arcs: Sequence[Array], states: Sequence[Array], anywhere: bool = False
    ) -> "Automaton":
        """From columns. An arc's first is its source, and a state's are those of STATE from `backoff` on."""
        order = np.argsort(arcs[0] * len(tokens) + arcs[1], kind="stable")
        counts = np.bincount(arcs[0], minlength=len(states[0]))
        by_state = np.asarray(np.rec.fromarrays([counts.cumsum() - counts, counts, *states], STATE), STATE)
        by_arc = np.asarray(np.rec.fromarrays(arcs[1:], ARC), ARC)[order]
        if anywhere:
            tokens = tokens.copy()
            tokens["starts_word"] = tokens["ends_word"] = False
        return cls(start, anywhere, tokens, by_arc, by_state)


class Fusion(NamedTuple):
    """What an automaton adds to the score of a hypothesis, and what it takes from the acoustic model's."""

    automaton: Automaton
    scale: float = 1.0
    word_bonus: float = 0.0
    blank_penalty: float = 0.0  # this and the next count only in a search's first fusion
    ilme_scale: float = 0.0
    reach: float = 0.0  # by how much the beam must be wider, for it to overrule the acoustic model
