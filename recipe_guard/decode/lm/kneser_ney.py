"""Interpolated modified Kneser-Ney smoothing (Chen and Goodman, 1998), by sorting."""

import itertools

import numpy as np

from recipe_guard.decode.lm.ngrams import (
    NEVER,
    SENTENCE_START,
    UNKNOWN,
    Floats,
    Integers,
    Ngrams,
    first_keys,
    require_memory,
)
from recipe_guard.decode.lm.text import Text

_USUAL_DISCOUNTS = (0.5, 1.0, 1.5)  # for too little text to tell
_BYTES_PER_NGRAM = 60  # in the text, repeats included


def estimate(text: Text, order: int) -> Ngrams:
    """What the unigrams' discounts leave over goes to the unknown word."""
    require_memory(len(text.words) * order * _BYTES_PER_NGRAM, f"Counting the n-grams of {len(text.words):,} words")
    keys, suffixes, counts, ends = _count(text, order)
    contexts = np.bincount(suffixes, minlength=len(keys))  # how many different words come before each n-gram
    counts = np.where(contexts > 0, contexts, counts)
    counts[1 + SENTENCE_START] = 0
    histories, probabilities, left_over = keys // len(text.spellings), np.zeros(len(keys)), np.ones(len(keys))
    for rows in itertools.starmap(slice, itertools.pairwise(ends)):
        own, discounts = histories[rows], _discounts(counts[rows])
        totals = np.bincount(own, counts[rows])[own]
        left_over[own] = np.bincount(own, discounts)[own] / totals
        probabilities[rows] = (counts[rows] - discounts) / totals + left_over[own] * probabilities[suffixes[rows]]
        if rows.start == 1:
            probabilities[1 + UNKNOWN] += left_over[0]
    log_probs = np.log(np.maximum(probabilities, np.exp(NEVER)))
    return Ngrams(text.spellings, ends, keys, log_probs, np.log(left_over))


def _count(text: Text, order: int) -> tuple[Integers, Integers, Integers, list[int]]:
    """Each n-gram's key, its row without the first word, and its count. Then where each length ends."""
    words, size = text.words.astype(np.int64), len(text.spellings)
    keys, suffixes, ends = [first_keys(size)], [np.zeros(1 + size, np.int64)], [1, 1 + size]
    rows = 1 + words  # of the n-gram that ends at each place, or 0 if its sentence has not that many words yet
    counts = [np.bincount(rows, minlength=1 + size)]
    for _ in range(1, order):
        places = 1 + np.flatnonzero((rows[:-1] > 0) & (words[1:] != SENTENCE_START))
        if not len(places):
            break
        own, which = np.unique(rows[places - 1] * size + words[places], return_inverse=True)
        keys.append(own)
        counts.append(np.bincount(which))
        suffixes.append(np.zeros_like(own))
        suffixes[-1][which] = rows[places]
        rows = np.zeros_like(rows)
        rows[places] = ends[-1] + which
        ends.append(ends[-1] + len(own))
    return np.concatenate(keys), np.concatenate(suffixes), np.concatenate(counts), ends


def _discounts(counts: Integers) -> Floats:
    """For each count, from how many n-grams were seen once, twice, three and four times."""
    seen, times = np.bincount(counts.clip(max=5), minlength=5)[1:5], np.arange(1, 4)
    with np.errstate(divide="ignore", invalid="ignore"):
        discounts = times - (times + 1) * seen[0] / (seen[0] + 2 * seen[1]) * seen[1:] / seen[:-1]
    is_valid = ((discounts > 0) & (discounts < times)).all()
    return np.array([0.0, *(discounts if is_valid else _USUAL_DISCOUNTS)])[counts.clip(max=3)]
