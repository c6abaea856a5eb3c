"""A file's transcript as lines of text, JSON, SRT or CTM."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

import orjson

from recipe_guard.deploy.transcript import Transcript

# A subtitle is one line, which is as wide as broadcasters allow and does not outstay a pause.
_CUE_COLUMNS, _CUE_SECONDS, _CUE_PAUSE_SECONDS = 42, 7.0, 0.8


def text_lines(file: str, transcript: Transcript) -> Iterator[str]:
    yield f"{file}\t{transcript.text}"


def json_lines(file: str, transcript: Transcript) -> Iterator[str]:
    yield orjson.dumps({"file": file, "text": transcript.text, "words": transcript.words}).decode()


def ctm_lines(recording_id: str, transcript: Transcript) -> Iterator[str]:
    for word in transcript.words:
        spelled = "_".join(word.word.split())
        yield f"{recording_id} 1 {word.start:.3f} {word.end - word.start:.3f} {spelled} {word.confidence:.4f}"


def srt_lines(_: str, transcript: Transcript) -> Iterator[str]:
    for number, cue in enumerate(_cues(transcript), start=1):
        yield from (str(number), f"{_timestamp(cue.start)} --> {_timestamp(cue.end)}", cue.text, "")


@dataclass
class _Cue:
    start: float
    end: float
    text: str


def _cues(transcript: Transcript) -> list[_Cue]:
    cues, position = list[_Cue](), 0
    for word in transcript.words:
        # From the text, which knows whether a space comes first.
        before, position = position, transcript.text.index(word.word, position) + len(word.word)
        longer = cues[-1].text + transcript.text[before:position] if cues else ""
        is_soon = cues and word.start - cues[-1].end < _CUE_PAUSE_SECONDS and word.end - cues[-1].start <= _CUE_SECONDS
        if is_soon and _columns(longer) <= _CUE_COLUMNS:
            cues[-1].end, cues[-1].text = word.end, longer
        else:
            cues.append(_Cue(word.start, word.end, word.word))
    return cues


def _columns(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)


def _timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02},{milliseconds % 1000:03}"
