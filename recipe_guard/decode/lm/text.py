"""A language model from text, with a sentence on each line, by interpolated modified Kneser-Ney smoothing."""

import itertools
import logging
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from recipe_guard.common.errors import RecipeError
from recipe_guard.data.text.lines import has_undecoded_bytes, read_filled_lines
from recipe_guard.decode.lm.ngrams import (
    NEVER,
    SENTENCE_END,
    SENTENCE_START,
    SPECIAL_WORDS,
    UNKNOWN,
    Floats,
    Integers,
    Ngrams,
    first_keys,
    judge_unspellable,
    require_memory,
)
from recipe_guard.decode.speller import Speller, Spelling

log = logging.getLogger(__name__)

_SENTENCE_MARK = re.compile("</?s>")
_SPANS_WORDS = re.compile(r"[\[\u2018]")  # a note or a quotation, which is normalised as a whole
_PARTS_TO_REMEMBER = 500_000
_LINES_TO_JUDGE_IDS_BY = range(3, 1000)

_USUAL_DISCOUNTS = (0.5, 1.0, 1.5)  # for too little text to tell
_BYTES_PER_NGRAM = 40  # in the text, repeats included
_MOST_NGRAMS = 10_000_000  # of two words or more. Building the graph of 7 million takes 5 GB


@dataclass(frozen=True)
class Text:
    spellings: list[Spelling]  # by word
    words: NDArray[np.int32]  # each sentence between its start and its end


def read_text(path: Path, speller: Speller) -> Text:
    numbers: dict[Spelling, int] = {(): UNKNOWN}
    words, example, offset = array("i"), "", len(SPECIAL_WORDS) - 1

    @lru_cache(_PARTS_TO_REMEMBER)  # to normalise and spell every line anew would take minutes
    def numbers_of(part: str) -> list[int]:
        return [numbers.setdefault(word, len(numbers) + offset) for word in speller.words(part)]

    for number, line in _sentences(path):
        parts = [line] if _SPANS_WORDS.search(line) else line.split()
        if sentence := list(itertools.chain.from_iterable(map(numbers_of, parts))):
            words.extend([SENTENCE_START, *sentence, SENTENCE_END])
        if not example and UNKNOWN in sentence:
            example = f"{next(word for word in line.split() if () in speller.words(word))!r} in line {number}"
    if not words:
        raise RecipeError(f"{path} has no words to estimate a language model from.")
    text = Text([()] * offset + list(numbers), np.frombuffer(words, np.int32))
    unknown, known = (text.words == UNKNOWN).sum(), (text.words > SENTENCE_END).sum()
    judge_unspellable(path, float(unknown / (unknown + known)), example)
    return text


def _sentences(path: Path) -> Iterator[tuple[int, str]]:
    if has_ids := _starts_lines_with_ids(path):
        log.info(f"{path} starts each line with an id, as Kaldi's `text` does. The ids are left out.")
    for number, line in read_filled_lines(path):
        if has_undecoded_bytes(line):
            raise RecipeError(f"{path}:{number}: the line is not UTF-8. Convert the file with iconv.")
        yield number, _SENTENCE_MARK.sub(" ", "".join(line.split(maxsplit=1)[1:]) if has_ids else line)


def _starts_lines_with_ids(path: Path) -> bool:
    """An id is never repeated, has a digit, and as a rule has words after it."""
    lines = [line.split() for _, line in itertools.islice(read_filled_lines(path), _LINES_TO_JUDGE_IDS_BY.stop)]
    ids = {first for first, *_ in lines if first.isascii() and re.search(r"\d", first)}
    return len(ids) == len(lines) >= _LINES_TO_JUDGE_IDS_BY.start and any(len(line) > 1 for line in lines)


def estimate(text: Text, order: int) -> Ngrams:
    """After Chen and Goodman (1998), by sorting. What the unigrams' discounts leave over goes to the unknown word.

    An n-gram that is pruned is discounted by its whole count, so that the probabilities still sum to 1.
    """
    require_memory(len(text.words) * order * _BYTES_PER_NGRAM, f"Counting the n-grams of {len(text.words):,} words")
    keys, suffixes, counts, ends = _count(text, order)
    is_kept = _frequent_enough(counts, ends)
    contexts = np.bincount(suffixes, minlength=len(keys))  # how many different words come before each n-gram
    counts = np.where(contexts > 0, contexts, counts)
    counts[1 + SENTENCE_START] = 0
    histories, probabilities, left_over = keys // len(text.spellings), np.zeros(len(keys)), np.ones(len(keys))
    for rows in itertools.starmap(slice, itertools.pairwise(ends)):
        own, discounts = histories[rows], np.where(is_kept[rows], _discounts(counts[rows]), counts[rows])
        totals = np.bincount(own, counts[rows])[own]
        left_over[own] = np.bincount(own, discounts)[own] / totals
        probabilities[rows] = (counts[rows] - discounts) / totals + left_over[own] * probabilities[suffixes[rows]]
        if rows.start == 1:
            probabilities[1 + UNKNOWN] += left_over[0]
    kept, size = np.flatnonzero(is_kept), len(text.spellings)
    new_rows = np.append(is_kept.cumsum() - 1, -1)  # the empty n-gram's history is row -1
    keys, ends = new_rows[histories[kept]] * size + keys[kept] % size, np.unique(kept.searchsorted(ends)).tolist()
    log_probs = np.log(np.maximum(probabilities[kept], np.exp(NEVER)))
    return Ngrams(text.spellings, ends, keys, log_probs, np.log(left_over[kept]))


def _frequent_enough(counts: Integers, ends: list[int]) -> NDArray[np.bool_]:
    """While there are too many n-grams, the rarest go, and of those the longest first. No word goes."""
    is_kept, longest_first = np.ones(len(counts), bool), [slice(*each) for each in itertools.pairwise(ends[1:])][::-1]
    cutoffs = ((cutoff, rows) for cutoff in itertools.count(1) for rows in longest_first)
    while np.count_nonzero(is_kept[ends[1] :]) > _MOST_NGRAMS:
        cutoff, rows = next(cutoffs)
        is_kept[rows] = counts[rows] > cutoff
    return is_kept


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
