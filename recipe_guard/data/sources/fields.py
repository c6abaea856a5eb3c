"""Checking the transcript and the times that a source gives an utterance."""

import math

from recipe_guard.common.faults import rejected
from recipe_guard.data.ledger import printable
from recipe_guard.data.sources.utterance import ROUNDING_SECONDS, Utterance
from recipe_guard.data.text.lines import has_undecoded_bytes

_LATEST_SECOND = 1e9


def set_text(utterance: Utterance, text: str) -> None:
    utterance.text = printable(" ".join(text.split()))
    if has_undecoded_bytes(text):
        detail = f"has a transcript that is not UTF-8: '{utterance.text[:60]}'. Convert the file with iconv."
        utterance.judge(rejected("bad_encoding", detail))


def read_seconds(utterance: Utterance, value: object, name: str) -> float:
    """A value that is no time rejects the utterance, and counts as 0."""
    try:
        seconds = float(value) if isinstance(value, str | float | int) and not isinstance(value, bool) else math.nan
    except (ValueError, OverflowError):
        seconds = math.nan
    if -ROUNDING_SECONDS <= seconds <= _LATEST_SECOND:
        return max(seconds, 0.0)
    detail = f"has the {name} '{value}'. Write seconds from 0 on, as a number like 12.34."
    utterance.judge(rejected("bad_segment", detail))
    return 0.0


def set_span(utterance: Utterance, start: float, end: float) -> None:
    utterance.start, utterance.end = start, end
    if end <= start:
        utterance.judge(rejected("bad_segment", f"runs from {start:.2f} s to {end:.2f} s. Fix the times."))


def span_suffix(start: float, end: float | None) -> str:
    """For the id of a part of a recording: milliseconds, so that the id outlasts changes to other lines."""
    return f"-{round(start * 1000):08d}-" + ("end" if end is None else f"{round(end * 1000):08d}")
