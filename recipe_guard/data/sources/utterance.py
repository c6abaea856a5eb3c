"""An utterance on its way in, from whichever kind of source."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from recipe_guard.common.errors import UsageError
from recipe_guard.common.faults import Verdict, rejected, repaired
from recipe_guard.common.files import Json
from recipe_guard.data.audio.locations import AudioSource
from recipe_guard.data.ledger import Row, printable
from recipe_guard.data.text.lines import has_undecoded_bytes
from recipe_guard.data.text.markup import Choices

ROUNDING_SECONDS = 0.001  # times are often written to the millisecond; so much overrun is no fault
MODEL_LABELLED = "-model-labelled"  # `label` puts it in an id, where it outlasts subsets, merges and conversions
_LATEST_SECOND = 1e9
_CLOCK = re.compile(r"([0-9]{1,3}):([0-5][0-9]):([0-5][0-9]([.,][0-9]+)?)")


@dataclass(slots=True)
class Utterance:
    id: str
    source: str  # file:line
    text: str = ""
    speaker: str = ""
    recording_id: str = ""
    audio: AudioSource | None = None
    channel: int | None = None  # None: mix all channels down
    start: float = 0.0
    end: float | None = None  # None: where the audio ends
    is_said_to_be_whole: bool = False  # `end` is what the source gives as the length of the file
    cut: Json | None = None  # instead of `audio`: a lhotse cut that only lhotse can load
    place: tuple[object, float] | None = None  # a supervision's recording and start, whichever cut holds it
    verdict: Verdict | None = None
    commands: dict[str, AudioSource] = field(default_factory=dict)  # those among the sources of `cut`
    choices: Choices = ()  # the wordings that a score accepts, of which `text` is the first

    @property
    def is_rejected(self) -> bool:
        return self.verdict is not None and self.verdict.status == "rejected"

    @property
    def is_model_labelled(self) -> bool:
        return MODEL_LABELLED in self.id

    @property
    def seconds(self) -> float:
        return 0.0 if self.end is None else max(0.0, self.end - self.start)

    def judge(self, verdict: Verdict | None) -> None:
        """The first rejection stands."""
        if verdict and not self.is_rejected:
            self.verdict = verdict

    def rewrite(self, change: Callable[[str], str]) -> None:
        """Change the transcript, in each of its wordings."""
        self.text = change(self.text)
        self.choices = tuple(tuple(map(change, wordings)) for wordings in self.choices)

    def confine(self, available: float) -> None:
        """A mistyped time must not count as hours of audio."""
        self.start = min(max(self.start, 0.0), max(available, 0.0))
        self.end = available if self.end is None else min(self.end, available)

    def row(self, stage: str) -> Row:
        row = Row(self.id, self.seconds, printable(self.source))
        if self.verdict:
            row.record(stage, self.verdict)
        return row


def judge_span(start: float, end: float, available: float, max_overrun: float, container: str) -> Verdict | None:
    """Whether a span can be clamped to the `available` seconds of its `container`."""
    overrun = end - available
    if start >= available:
        return rejected(
            "segment_outside_audio",
            f"starts at {start:.2f} s, but its {container} is {available:.2f} s long. Fix the segment.",
        )
    if overrun <= ROUNDING_SECONDS:
        return None
    facts = f"ends at {end:.2f} s, but its {container} is {available:.2f} s long ({overrun:.3f} s over"
    if overrun <= max_overrun + ROUNDING_SECONDS:
        return repaired("overrun_clamped", f"{facts}). Clamped.")
    return rejected(
        "segment_overrun", f"{facts}; the limit is {max_overrun:.2f} s). Fix the segment, or raise --max-overrun."
    )


def set_text(utterance: Utterance, text: str) -> None:
    utterance.text = printable(" ".join(text.split()))
    if has_undecoded_bytes(text):
        detail = f"has a transcript that is not UTF-8: '{utterance.text[:60]}'. Convert the file with iconv."
        utterance.judge(rejected("bad_encoding", detail))


def read_seconds(utterance: Utterance, value: object, name: str) -> float:
    """A value that is no time rejects the utterance, and counts as 0."""
    if isinstance(value, str) and (clock := _CLOCK.fullmatch(value.strip())):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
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


def as_id(name: str) -> str:
    return printable("_".join(name.split()))


def stem_of(name: str) -> str:
    base = name.replace("\\", "/").rpartition("/")[2]
    return base.rpartition(".")[0] or base


def row_id(source: str) -> str:
    """For a row that has nothing else to be known by."""
    file, _, number = source.rpartition(":")
    return as_id(f"{stem_of(file)}-{number}")


def refuse_models_label(name: str, source: str) -> None:
    """For an utterance of a dev or a test set."""
    if MODEL_LABELLED in name:
        raise UsageError(
            f"{source}: {name} is one of a model's labels, and a score against those would not say how good a model "
            f"is. Use them only for training. If a person has corrected the text, take {MODEL_LABELLED} out of the ids."
        )
