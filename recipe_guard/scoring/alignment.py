"""Each hypothesis aligned to its reference, in the units that suit the script."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import kaldialign
from rapidfuzz.distance import Levenshtein

from recipe_guard.common.errors import RecipeError
from recipe_guard.data.text.scripts import NOTABLE_SHARE, split_units, unspaced_share

NO_WORD = ""  # in an alignment; unlike "*", no transcript can hold it
MAX_CHARACTERS = 250_000  # of one utterance, without its spaces: five hours of English. The time grows with its square
_LARGEST_KALDI_TABLE = 1000 * 1000  # reference units times hypothesis units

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
    def ref_units(self) -> int:
        return sum(ref != NO_WORD for ref, _ in self.alignment)


def align(
    references: Mapping[str, str], hypotheses: Mapping[str, str], speakers: Mapping[str, str], metric: str | None = None
) -> list[Scored]:
    """By default the references choose the metric, so that two models are measured alike."""
    for name, text in references.items():
        _require_short_enough(name, "reference", text)
        _require_short_enough(name, "hypothesis", hypotheses.get(name, ""))
    metric = metric or choose_metric(references.values())
    scored = []
    for name in sorted(references):
        ref, hyp = references[name].split(), hypotheses.get(name, "").split()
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
    """A letter and its accent are the same text, whether stored as one character or as two."""
    return unicodedata.normalize("NFC", " ".join(words))


def _align_units(ref: list[str], hyp: list[str]) -> Pairs:
    """Kaldi's choice among equally good alignments, while its table is small. rapidfuzz needs no such table."""
    if len(ref) * len(hyp) <= _LARGEST_KALDI_TABLE:
        return list(kaldialign.align(ref, hyp, NO_WORD))
    pairs: Pairs = []
    for run in Levenshtein.opcodes(ref, hyp, score_hint=0):
        pairs += zip_longest(ref[run.src_start : run.src_end], hyp[run.dest_start : run.dest_end], fillvalue=NO_WORD)
    return pairs


def _require_short_enough(name: str, side: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS and (length := sum(map(len, text.split()))) > MAX_CHARACTERS:
        raise RecipeError(
            f"The {side} of {name} has {length:,} characters, and the limit for scoring one utterance is "
            f"{MAX_CHARACTERS:,}. Split it into shorter utterances."
        )
