"""A language model that is ready for a search. Its graph is kept in `EXP/lm/`, under a digest of its inputs."""

import hashlib
import itertools
import logging
import time
import zipfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recipe_guard.common.console import plural
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import Json, atomic, digest, file_digest, read_json
from recipe_guard.common.version import __version__
from recipe_guard.data.text.markup import without_notes
from recipe_guard.decode.automaton import HASH_FACTOR, Automaton
from recipe_guard.decode.lm.arpa import is_arpa, read_arpa
from recipe_guard.decode.lm.graph import build_graph
from recipe_guard.decode.lm.ngrams import SENTENCE_END, SENTENCE_START, Integers, Ngrams, find
from recipe_guard.decode.lm.text import Text, estimate, read_text
from recipe_guard.decode.speller import Speller, Spelling

log = logging.getLogger(__name__)

_PASSAGE_WORDS = 6  # so many in a row seldom recur by chance
_MOST_PARTS_OF_A_WORD = 16
# Of a set's words. A large ARPA file has all the n-grams of many a sentence that it never saw.
_LEAKED_SHARE_OF_TEXT, _LEAKED_SHARE_OF_ARPA = 0.05, 0.5


class Contents(NamedTuple):
    """Which words a language model has, and which passages its text had, as sorted hashes."""

    words: Integers
    passages: Integers  # a text's run across its lines. An ARPA file's are its longest n-grams, from trigrams on
    passage_words: int
    lines: Integers  # of a text, for sentences that are shorter than a passage

    @classmethod
    def of_text(cls, text: Text) -> "Contents":
        hashes, words = _hashes(text.spellings), text.words[text.words != SENTENCE_START]
        running, ends = hashes[words], np.flatnonzero(words == SENTENCE_END)
        lines = [_hash(running[start + 1 : end]) for start, end in itertools.pairwise([-1, *ends])]
        passages = _passages(np.delete(running, ends), _PASSAGE_WORDS)
        return cls(_known(text.spellings), np.sort(passages), _PASSAGE_WORDS, np.sort(lines))

    @classmethod
    def of_arpa(cls, ngrams: Ngrams) -> "Contents":
        hashes, of_rows = _hashes(ngrams.spellings), np.zeros_like(ngrams.keys)
        for rows in itertools.starmap(slice, itertools.pairwise(ngrams.ends)):
            histories, words = np.divmod(ngrams.keys[rows], len(hashes))
            of_rows[rows] = of_rows[histories] * HASH_FACTOR + hashes[words]
        passages = of_rows[ngrams.ends[-2 if ngrams.order > 2 else -1] :]
        return cls(_known(ngrams.spellings), np.unique(passages), ngrams.order, passages[:0])

    def count_unknown(self, words: Sequence[Spelling]) -> int:
        return int((~_has(self.words, _hashes(words))).sum())

    def holds(self, sentence: Sequence[Spelling]) -> bool:
        if len(hashes := _hashes(sentence)) < self.passage_words:
            return bool(_has(self.lines, np.array([_hash(hashes)]))[0])
        return bool(_has(self.passages, _passages(hashes, self.passage_words)).all())


@dataclass(frozen=True)
class LanguageModel:
    source: Path
    folder: Path
    speller: Speller
    graph: Automaton
    contents: Contents

    @classmethod
    def load(cls, source: Path, order: int, speller: Speller, exp_dir: Path) -> "LanguageModel":
        """`order` is for a text."""
        if not source.is_file():
            raise RecipeError(f"{source} is not a file. A language model is a text or an ARPA file, or `train`.")
        inputs = file_digest(source), is_arpa(source) or order, speller.tokenizer.fingerprint, speller.case
        folder = exp_dir / "lm" / digest(*inputs)
        if parts := _read(folder / "graph.npz"):
            log.info(f"The graph of {source} is in {folder} already.")
        else:
            _write(folder / "graph.npz", *(parts := _build(source, order, speller)))
        return cls(source, folder, speller, *parts)

    def tuning_file(self, method: str) -> Path:
        return self.folder / f"{method}.json"

    def last_tuning(self, method: str) -> Json:
        """Empty if there was none, or its record is damaged."""
        with suppress(OSError, RecipeError):
            return read_json(self.tuning_file(method))
        return {}

    def examine(self, references: Collection[str]) -> tuple[Json, list[str]]:
        """What the model lacks of a set and has seen of it, for score.json. Then the leak, if that is one."""
        contents, sentences = self.contents, [self._words(without_notes(text)) for text in references]
        words = [word for sentence in sentences for word in sentence]
        unknown, with_notes = contents.count_unknown(words), map(self._words, references)
        held = [both[0] for both in zip(sentences, with_notes, strict=True) if any(map(contents.holds, both))]
        found: Json = {"oov": round(100 * unknown / max(len(words), 1), 4), "oov_words": unknown}
        found["sentences_in_text"] = len(held) if len(contents.lines) else None

        # Among few words, as of digits or commands, short sentences recur by chance, and as often backwards.
        by_chance = sum(len(sentence) for sentence in sentences if contents.holds(sentence[::-1]))
        share = _LEAKED_SHARE_OF_TEXT if len(contents.lines) else _LEAKED_SHARE_OF_ARPA
        if sum(map(len, held)) - 2 * by_chance <= share * len(words):
            return found, []
        what = "text holds" if len(contents.lines) else f"ARPA file has every {contents.passage_words}-gram of"
        return found, [f"the language model's {what} {len(held):,} of its {plural(len(sentences), 'sentence')}"]

    def _words(self, text: str) -> list[Spelling]:
        """Where the text does not show them, each is the longest that the model knows."""
        parts, words = self.speller.words(text), []
        while parts and self.graph.ends_words_anywhere:
            joined = list(itertools.accumulate(itertools.takewhile(bool, parts[:_MOST_PARTS_OF_A_WORD])))
            count = 1 + max(np.flatnonzero(_has(self.contents.words, _hashes(joined))), default=0)
            words.append(sum(parts[:count], ()))
            del parts[:count]
        return words + parts


def _build(source: Path, order: int, speller: Speller) -> tuple[Automaton, Contents]:
    log.info(f"Building the graph of {source}, of {source.stat().st_size / 1e6:,.1f} MB. 100 MB take about a minute.")
    began, text = time.monotonic(), None if is_arpa(source) else read_text(source, speller)
    ngrams = estimate(text, order) if text else read_arpa(source, speller)
    graph, contents = build_graph(ngrams, speller), Contents.of_text(text) if text else Contents.of_arpa(ngrams)
    log.info(
        f"{source}: a {ngrams.order}-gram model of {plural(len(contents.words), 'word')} and "
        f"{plural(len(ngrams.keys) - 1, 'n-gram')}. Its graph has {plural(len(graph.states), 'state')}, "
        f"and took {time.monotonic() - began:.0f} s."
    )
    return graph, contents


def _read(path: Path) -> tuple[Automaton, Contents] | None:
    """None if it is absent, damaged or another release's."""
    with suppress(OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile), np.load(path) as stored:
        if stored["version"] == __version__:
            values = {name: value if value.ndim else value.item() for name, value in stored.items()}
            return Automaton(*map(values.__getitem__, Automaton._fields)), Contents(
                *map(values.__getitem__, Contents._fields)
            )
    return None


def _write(path: Path, graph: Automaton, contents: Contents) -> None:
    try:
        with atomic(path) as scratch:
            np.savez(scratch, version=__version__, **graph._asdict(), **contents._asdict())
    except OSError as error:
        log.warning(f"Could not keep the graph in {path.parent}, so it will be built again: {error.strerror}.")


def _known(spellings: Sequence[Spelling]) -> Integers:
    return np.unique(_hashes(filter(None, spellings)))


def _has(keys: Integers, wanted: Integers) -> NDArray[np.bool_]:
    return find(keys, wanted) >= 0 if len(keys) else np.zeros(len(wanted), bool)


def _hashes(spellings: Iterable[Spelling]) -> Integers:
    return np.array([_hash(np.array(word, np.int64)) for word in spellings], np.int64)


def _hash(numbers: Integers) -> int:
    return int.from_bytes(hashlib.blake2b(numbers.tobytes(), digest_size=8).digest(), "little", signed=True)


def _passages(hashes: Integers, length: int) -> Integers:
    count = max(len(hashes) - length + 1, 0)
    columns = (hashes[start : start + count] for start in range(length))
    return reduce(lambda so_far, column: so_far * HASH_FACTOR + column, columns)
