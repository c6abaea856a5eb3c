"""Each hypothesis aligned to its reference, in the units that suit the script."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest

import kaldialign
import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from recipe_guard.common.errors import RecipeError
from recipe_guard.data.text.markup import Choices, optional_notes
from recipe_guard.data.text.normalize import normalize
from recipe_guard.data.text.scripts import NOTABLE_SHARE, split_units, unspaced_share

NO_WORD = ""  # in an alignment; unlike "*", no transcript can hold it
MAX_CHARACTERS = 250_000  # of one utterance, without its spaces: five hours of English. The time grows with its square
_LARGEST_KALDI_TABLE = 1000 * 1000  # reference units times hypothesis units
NOTABLE_SHARE_OF_ERRORS = 0.1  # that are only of case or punctuation

Pairs = list[tuple[str, str]]


@dataclass(frozen=True)
class Scored:
    id: str
    speaker: str
    ref: list[str]  # the words, as they were written
    hyp: list[str]
    metric: str  # wer or cer
    alignment: Pairs  # of that metric's units
    is_missing: bool

    @property
    def errors(self) -> int:
        return sum(ref != hyp for ref, hyp in self.alignment)

    @property
    def errors_of_form(self) -> int:
        """Those that --normalize-text would take out: of case and of punctuation."""
        wrong = (pair for pair in self.alignment if pair[0] != pair[1])
        return sum(normalize(ref, "upper") == normalize(hyp, "upper") for ref, hyp in wrong)

    @property
    def ref_units(self) -> int:
        return sum(ref != NO_WORD for ref, _ in self.alignment)


def align(
    references: Mapping[str, str],
    hypotheses: Mapping[str, str],
    speakers: Mapping[str, str],
    metric: str | None = None,
    choices: Mapping[str, Choices] | None = None,
) -> list[Scored]:
    """By default the references choose the metric, so that two models are measured alike.

    `choices` has the references that accept several wordings.
    """
    for name, text in references.items():
        _require_short_enough(name, "reference", text)
        _require_short_enough(name, "hypothesis", hypotheses.get(name, ""))
    metric = metric or choose_metric(references.values())
    scored = []
    for name in sorted(references):
        ref, hyp = references[name].split(), hypotheses.get(name, "").split()
        if choices and name in choices:
            ref, pairs = _align_choices(choices[name], hyp, metric)
        else:
            pairs = align_words(ref, hyp, metric)
        scored.append(Scored(name, speakers.get(name, name), ref, hyp, metric, pairs, name not in hypotheses))
    return scored


def choose_metric(references: Iterable[str]) -> str:
    return "cer" if unspaced_share(references) >= NOTABLE_SHARE else "wer"


def align_words(ref: Sequence[str], hyp: Sequence[str], metric: str) -> Pairs:
    return _align_units(units_of(ref, metric), units_of(hyp, metric))


def units_of(words: Sequence[str], metric: str) -> list[str]:
    return split_units(_composed(words)) if metric == "cer" else _composed(words).split()


def character_errors(ref: Sequence[str], hyp: Sequence[str]) -> tuple[int, int]:
    """The errors and the reference's length, letter by letter. As in icefall, spaces are not characters."""
    ref_text, hyp_text = (_composed(words).replace(" ", "") for words in (ref, hyp))
    return Levenshtein.distance(ref_text, hyp_text, score_hint=0), len(ref_text)


def _composed(words: Iterable[str]) -> str:
    """Neither how an accent is stored nor the shape of an apostrophe makes an error."""
    return normalize(" ".join(words), None)


def _align_units(ref: list[str], hyp: list[str]) -> Pairs:
    """Kaldi's choice among equally good alignments, while its table is small. rapidfuzz needs no such table."""
    if len(ref) * len(hyp) <= _LARGEST_KALDI_TABLE:
        return list(kaldialign.align(ref, hyp, NO_WORD))
    pairs: Pairs = []
    for run in Levenshtein.opcodes(ref, hyp, score_hint=0):
        pairs += zip_longest(ref[run.src_start : run.src_end], hyp[run.dest_start : run.dest_end], fillvalue=NO_WORD)
    return pairs


def _align_choices(choices: Choices, hyp: list[str], metric: str) -> tuple[list[str], Pairs]:
    """The words of the closest wording, and their alignment. As in `sclite -D`, an omitted optional word is right."""
    units = [[units_of(wording.split(), metric) for wording in wordings] for wordings in choices]
    chosen = _closest_wordings(units, hyp_units := units_of(hyp, metric))
    pairs = _align_units([unit for own, index in zip(units, chosen, strict=True) for unit in own[index]], hyp_units)
    places = [place for place, (ref, _) in enumerate(pairs) if ref != NO_WORD] + [len(pairs)]
    for wordings, own, index in reversed(list(zip(choices, units, chosen, strict=True))):
        if own[index]:
            del places[-len(own[index]) :]
        elif len(own) == 2 and not optional_notes(wordings[1 - index]):  # a note is no word
            pairs[places[-1] : places[-1]] = [(f"({unit})",) * 2 for unit in own[1 - index]]
    return " ".join(wordings[index] for wordings, index in zip(choices, chosen, strict=True)).split(), pairs


def _closest_wordings(choices: list[list[list[str]]], hyp: list[str]) -> list[int]:
    """Which wording of each choice gives the fewest errors. This is Levenshtein's table, a row at a time."""
    heard, columns = np.array(hyp, dtype=str), np.arange(len(hyp) + 1)

    def next_row(row: NDArray[np.int64], unit: str) -> NDArray[np.int64]:
        ending = np.append(row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (heard != unit)))
        return np.minimum.accumulate(ending - columns) + columns  # with insertions after it

    # A row of the table of the reversed texts has the fewest errors that the rest of the utterance can make.
    heard, rests = heard[::-1], [columns]
    for wordings in choices[:0:-1]:
        rests.append(np.min([reduce(next_row, wording[::-1], rests[-1]) for wording in wordings], axis=0))
    heard, row, chosen = heard[::-1], columns, []
    for wordings, rest in zip(choices, rests[::-1], strict=True):
        rows = [reduce(next_row, wording, row) for wording in wordings]
        chosen.append(int(np.argmin([(each + rest[::-1]).min() for each in rows])))
        row = rows[chosen[-1]]
    return chosen


def _require_short_enough(name: str, side: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS and (length := sum(map(len, text.split()))) > MAX_CHARACTERS:
        raise RecipeError(
            f"The {side} of {name} has {length:,} characters, and the limit for scoring one utterance is "
            f"{MAX_CHARACTERS:,}. Split it into shorter utterances."
        )


class HotwordSplitter:
    """Divides an alignment between the hotwords and the rest, as B-WER and U-WER do (Le et al., 2021)."""

    def __init__(self, phrases: Iterable[str], metric: str) -> None:
        self._phrases = {tuple(units_of(phrase.split(), metric)) for phrase in phrases} - {()}
        self._lengths = {len(phrase) for phrase in self._phrases}

    def split(self, alignment: Pairs) -> tuple[Pairs, Pairs]:
        """The hotwords' pairs, and the rest. A pair goes by its reference, and an insertion by what was inserted."""
        in_ref = self._inside_a_phrase([ref for ref, _ in alignment])
        in_hyp = self._inside_a_phrase([hyp for _, hyp in alignment])
        hotwords: Pairs = []
        rest: Pairs = []
        for position, pair in enumerate(alignment):
            (hotwords if position in (in_hyp if pair[0] == NO_WORD else in_ref) else rest).append(pair)
        return hotwords, rest

    def _inside_a_phrase(self, side: Sequence[str]) -> set[int]:
        """Positions in one side of an alignment. A phrase's word counts only where the whole phrase stands."""
        positions = [position for position, unit in enumerate(side) if unit != NO_WORD]
        units = tuple(side[position] for position in positions)
        return {position for match in self._matches(units) for position in positions[match]}

    def _matches(self, units: tuple[str, ...]) -> Iterator[slice]:
        spans = (slice(start, start + length) for length in self._lengths for start in range(len(units) - length + 1))
        return (span for span in spans if units[span] in self._phrases)
