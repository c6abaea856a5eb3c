"""A language model that is ready for a search. Its graph is kept in `EXP/lm/`, under a digest of its inputs."""

import logging
import time
import zipfile
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path

import numpy as np

from recipe_guard.common.console import plural
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import Json, atomic, digest, file_digest
from recipe_guard.common.version import __version__
from recipe_guard.decode.automaton import Automaton
from recipe_guard.decode.lm.arpa import is_arpa, read_arpa
from recipe_guard.decode.lm.contents import Contents
from recipe_guard.decode.lm.graph import build_graph
from recipe_guard.decode.lm.kneser_ney import estimate
from recipe_guard.decode.lm.text import read_text
from recipe_guard.decode.speller import Speller

log = logging.getLogger(__name__)

_NOTABLE_HELD_SHARE = 0.05  # of a set's words; short sentences recur by chance


@dataclass(frozen=True)
class LanguageModel:
    source: Path
    folder: Path
    speller: Speller
    graph: Automaton
    contents: Contents
    _examined: dict[tuple[str, str], Json] = field(default_factory=dict)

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

    def examine(self, name: str, references: Collection[str]) -> Json:
        """What the model lacks of a set, and what it has seen of it. That is logged once."""
        if (key := (name, digest(sorted(references)))) not in self._examined:
            self._examined[key] = self._examine(name, references)
        return self._examined[key]

    def _examine(self, name: str, references: Collection[str]) -> Json:
        sentences = list(map(self.speller.words, references))
        words = [word for sentence in sentences for word in sentence]
        unknown, held = self.contents.count_unknown(words), list(filter(self.contents.holds, sentences))
        share = unknown / max(len(words), 1)
        log.info(f"{name}: the language model lacks {unknown:,} of {plural(len(words), 'word')} ({share:.2%}).")
        if sum(map(len, held)) > _NOTABLE_HELD_SHARE * len(words):
            log.warning(
                f"{self.source} holds {len(held):,} of the {plural(len(sentences), 'sentence')} of {name}. Unless new "
                "speech repeats them as often, the error rate will be too low: take them out of the text."
            )
        has_text = len(self.contents.passages) > 0
        return {
            "oov": round(100 * share, 4),
            "oov_words": unknown,
            "sentences_in_text": len(held) if has_text else None,
        }


def _build(source: Path, order: int, speller: Speller) -> tuple[Automaton, Contents]:
    began, text = time.monotonic(), None if is_arpa(source) else read_text(source, speller)
    ngrams = estimate(text, order) if text else read_arpa(source, speller)
    graph, contents = build_graph(ngrams, speller), Contents.of(ngrams.spellings, text)
    log.info(
        f"{source}: a {ngrams.order}-gram model of {plural(len(contents.words), 'word')} and "
        f"{plural(len(ngrams.keys) - 1, 'n-gram')}. Its graph has {plural(len(graph.backoffs), 'state')}, "
        f"and took {time.monotonic() - began:.0f} s."
    )
    return graph, contents


def _read(path: Path) -> tuple[Automaton, Contents] | None:
    """None if it is absent, damaged or another release's."""
    with suppress(OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile), np.load(path) as stored:
        if stored["version"] == __version__:
            arrays = {each.name: stored[each.name] for each in fields(Automaton)}
            graph = Automaton(**{name: value if value.ndim else value.item() for name, value in arrays.items()})
            return graph, Contents(stored["words"], stored["passages"])
    return None


def _write(path: Path, graph: Automaton, contents: Contents) -> None:
    try:
        with atomic(path) as scratch:
            np.savez(scratch, version=__version__, **vars(graph), **vars(contents))
    except OSError as error:
        log.warning(f"Could not keep the graph in {path.parent}, so it will be built again: {error.strerror}.")
