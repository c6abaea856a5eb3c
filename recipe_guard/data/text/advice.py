"""Warning of what in the transcripts is hard to learn."""

import logging
from collections.abc import Mapping, Sequence

import regex

from recipe_guard.common.console import plural
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.text.normalize import SPELLING
from recipe_guard.data.text.scripts import TAG, case_of

log = logging.getLogger(__name__)

_SHARE_WORTH_A_WARNING = 0.01  # of a split's transcripts
_UNLIKE_PUNCTUATION = 3  # times as many of one corpus's transcripts have marks as of another's
_EXCERPT_MARGIN = 15  # characters on each side
_CAPITAL = regex.compile(rf"(?:{TAG})(*SKIP)(*FAIL)|\p{{Lu}}")
# Apostrophes, hyphens and tags are usual in transcripts made for recognition.
_PUNCTUATION = regex.compile(rf"(?:['-]|{SPELLING})(*SKIP)(*FAIL)|\p{{P}}", regex.V1)


def advise(tables: Mapping[str, CutTable], supplied_pieces: Sequence[str] = ()) -> None:
    """Warn while the text is still cheap to change. `tables` is by split, and `supplied_pieces` are --bpe-model's."""
    cases = {split: case_of(table.texts) for split, table in tables.items()}
    if cases["train"] == "mixed":
        advice = "Each spelling is learnt apart, and one for another is an error. --normalize-text folds the case."
        _warn({"train": tables["train"]}, _CAPITAL, "Mixed case: capitals", advice)
    cases["--bpe-model"] = case_of(supplied_pieces)
    for name, case in cases.items():
        if case and cases["train"] and case != cases["train"]:
            log.warning(
                f"Case mismatch: train is in {cases['train']} case, but {name} is in {case} case. "
                "--normalize-text upper or lower gives every split one case."
            )
    advice = "The model must guess them, and each wrong one is an error. --normalize-text upper or lower removes them."
    _warn(tables, _PUNCTUATION, "Punctuation: marks", advice)
    advice = (
        "A number can be read aloud in several ways, and --normalize-text leaves it as it is. Write numbers as they "
        "are spoken, or leave those utterances out of training with --exclude."
    )
    _warn(tables, regex.compile(r"\d"), "Digits: numbers", advice)


def warn_of_unlike_corpora(texts: Mapping[str, Sequence[str]]) -> None:
    """`texts` is by corpus."""
    cases = {name: case for name, own in texts.items() if (case := case_of(own))}
    marked = {name: sum(bool(_PUNCTUATION.search(text)) for text in own) / len(own) for name, own in texts.items()}
    advice = "The model would have to tell by ear which to write. --normalize-text upper or lower makes them alike."
    if len(set(cases.values())) > 1:
        found = ", ".join(f"{name} is in {case} case" for name, case in cases.items())
        log.warning(f"The corpora differ in case: {found}. {advice}")
    most, least = max(marked.values(), default=0), min(marked.values(), default=0)
    if most > max(_SHARE_WORTH_A_WARNING, _UNLIKE_PUNCTUATION * least):
        found = ", ".join(f"{share:.0%} of {name}" for name, share in marked.items())
        log.warning(f"The corpora differ in punctuation, which their transcripts have in {found}. {advice}")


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
    return f'{table.ids[row]} ({table.source(row)}), "{text[max(start - _EXCERPT_MARGIN, 0) : end + _EXCERPT_MARGIN]}"'
