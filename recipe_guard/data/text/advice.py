"""Warnings of what in the transcripts will cost accuracy, while it is still cheap to change."""

import logging
from collections.abc import Mapping, Sequence

import regex

from recipe_guard.common.console import plural
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.text.normalize import INVISIBLE, SPELLING
from recipe_guard.data.text.scripts import TAG, case_of

log = logging.getLogger(__name__)

_SHARE_WORTH_A_WARNING = 0.01  # of a split's transcripts
_EXCERPT_MARGIN = 15  # characters on each side
_CAPITAL = regex.compile(rf"(?:{TAG})(*SKIP)(*FAIL)|\p{{Lu}}")
_INVISIBLE = regex.compile(INVISIBLE, regex.V1)
_DIGIT = regex.compile(r"\d")
# Apostrophes, hyphens and tags are usual in transcripts made for recognition.
_PUNCTUATION = regex.compile(rf"(?:['-]|{SPELLING})(*SKIP)(*FAIL)|\p{{P}}", regex.V1)


def advise(tables: Mapping[str, CutTable], supplied_pieces: Sequence[str] = ()) -> None:
    """`tables` is by split, and `supplied_pieces` are those of --bpe-model."""
    cases = {split: case_of(table.texts) for split, table in tables.items()}
    if cases["train"] == "mixed":
        _warn(
            {"train": tables["train"]},
            _CAPITAL,
            "Mixed case: capitals",
            "Each spelling is learnt apart, and a word in the wrong case is an error. "
            "--normalize-text upper or lower folds the case.",
        )
    cases["--bpe-model"] = case_of(supplied_pieces)
    for name, case in cases.items():
        if case and cases["train"] and case != cases["train"]:
            log.warning(
                f"Case mismatch: train is in {cases['train']} case, but {name} is in {case} case. "
                "Words that differ in case count as errors. See --normalize-text."
            )
    _warn(
        tables,
        _PUNCTUATION,
        "Punctuation: marks",
        "The model must guess them, and each wrong one is an error. --normalize-text upper or lower removes them.",
    )
    _warn(
        tables,
        _DIGIT,
        "Digits: numbers",
        "A number can be read aloud in several ways, and --normalize-text leaves it as it is. Write numbers as they "
        "are spoken, or leave those utterances out of training with --exclude.",
    )
    _warn(
        tables,
        _INVISIBLE,
        "Invisible characters: these",
        "A word with one counts as another word. --normalize-text upper or lower removes them.",
    )


def _warn(tables: Mapping[str, CutTable], pattern: "regex.Pattern[str]", what: str, advice: str) -> None:
    counts, example = [], ""
    for split, table in tables.items():
        rows = [row for row, text in enumerate(table.texts) if text and pattern.search(text)]
        if len(rows) > _SHARE_WORTH_A_WARNING * len(table):
            counts.append(f"{len(rows):,} of {plural(len(table), 'transcript')} of {split}")
            example = example or _example(table, rows[0], pattern)
    if counts:
        log.warning(f"{what} are in {' and '.join(counts)}, as in {example}. {advice}")


def _example(table: CutTable, row: int, pattern: "regex.Pattern[str]") -> str:
    text = table.texts[row] or ""
    start, end = next(pattern.finditer(text)).span()
    excerpt = text[max(start - _EXCERPT_MARGIN, 0) : end + _EXCERPT_MARGIN]
    shown = _INVISIBLE.sub(lambda found: f"<U+{ord(found[0]):04X}>", excerpt)
    return f'{table.ids[row]} ({table.source(row)}), "{shown}"'
