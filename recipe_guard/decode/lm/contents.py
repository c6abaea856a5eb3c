"""Which words a language model has, and which sentences its text had, as hashes."""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from recipe_guard.decode.lm.ngrams import SENTENCE_END, SENTENCE_START, Integers, find
from recipe_guard.decode.lm.text import Text
from recipe_guard.decode.speller import Spelling

_PASSAGE_WORDS = 6  # so many in a row seldom recur by chance
_HASH_FACTOR = 0x5851F42D4C957F2D


@dataclass(frozen=True)
class Contents:
    words: Integers
    passages: Integers  # each line, and each six words in a row, across lines too. An ARPA file has none

    @classmethod
    def of(cls, spellings: Sequence[Spelling], text: Text | None) -> "Contents":
        hashes, passages = _hashes(spellings), np.zeros(0, np.int64)
        if text:
            running = hashes[text.words[text.words != SENTENCE_START]]
            ends = np.flatnonzero(text.words[text.words != SENTENCE_START] == SENTENCE_END)
            lines = [_hash(running[start + 1 : end]) for start, end in itertools.pairwise([-1, *ends])]
            passages = np.unique(np.append(_passages(np.delete(running, ends)), lines))
        return cls(np.unique(hashes[[bool(word) for word in spellings]]), passages)

    def count_unknown(self, words: Sequence[Spelling]) -> int:
        return int((find(self.words, _hashes(words)) < 0).sum())

    def holds(self, sentence: Sequence[Spelling]) -> bool:
        if not sentence or not len(self.passages):
            return False
        hashes = _hashes(sentence)
        wanted = _passages(hashes) if len(sentence) >= _PASSAGE_WORDS else np.array([_hash(hashes)])
        return bool((find(self.passages, wanted) >= 0).all())


def _hashes(spellings: Iterable[Spelling]) -> Integers:
    return np.array([_hash(np.array(word, np.int64)) for word in spellings], np.int64)


def _hash(numbers: Integers) -> int:
    return int.from_bytes(hashlib.blake2b(numbers.tobytes(), digest_size=8).digest(), "little", signed=True)


def _passages(hashes: Integers) -> Integers:
    count = max(len(hashes) - _PASSAGE_WORDS + 1, 0)
    columns = (hashes[start : start + count] for start in range(_PASSAGE_WORDS))
    return reduce(lambda so_far, column: so_far * _HASH_FACTOR + column, columns)
