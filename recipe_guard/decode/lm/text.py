"""The text that a language model is estimated from: a sentence on each line."""

import itertools
import logging
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from recipe_guard.common.errors import RecipeError
from recipe_guard.data.text.lines import has_undecoded_bytes, read_filled_lines
from recipe_guard.decode.lm.ngrams import SENTENCE_END, SENTENCE_START, SPECIAL_WORDS, UNKNOWN
from recipe_guard.decode.speller import Speller, Spelling

log = logging.getLogger(__name__)

_SENTENCE_MARK = re.compile("</?s>")
_LINES_TO_JUDGE_IDS_BY = range(3, 1000)
_NOTABLE_UNSPELLABLE_SHARE, _HIGHEST_UNSPELLABLE_SHARE = 0.01, 0.5


@dataclass(frozen=True)
class Text:
    spellings: list[Spelling]  # by word
    words: NDArray[np.int32]  # each sentence between its start and its end


def read_text(path: Path, speller: Speller) -> Text:
    numbers: dict[Spelling, int] = {(): UNKNOWN}
    words, example, offset = array("i"), "", len(SPECIAL_WORDS) - 1
    for number, line in _sentences(path):
        if spelled := speller.words(line):
            words.append(SENTENCE_START)
            words.extend([numbers.setdefault(word, len(numbers) + offset) for word in spelled])
            words.append(SENTENCE_END)
        if not example and () in spelled:
            example = f"{next(word for word in line.split() if () in speller.words(word))!r} in line {number}"
    if not words:
        raise RecipeError(f"{path} has no words to estimate a language model from.")
    text = Text([()] * offset + list(numbers), np.frombuffer(words, np.int32))
    unknown, known = (text.words == UNKNOWN).sum(), (text.words > SENTENCE_END).sum()
    judge_unspellable(path, float(unknown / (unknown + known)), example)
    return text


def judge_unspellable(path: Path, share: float, example: str) -> None:
    """`share` is of running words."""
    finding = f"{path}: the tokenizer cannot spell {share:.0%} of the words, such as {example}."
    if share > _HIGHEST_UNSPELLABLE_SHARE:
        raise RecipeError(f"{finding} Give --lm text that is written as the training transcripts are.")
    if share > _NOTABLE_UNSPELLABLE_SHARE:
        log.warning(f"{finding} The search cannot find them.")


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
