"""What is heard in a recording: from tokens to words, and from their frames to their times."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recipe_guard.common.features import FRAME_SECONDS
from recipe_guard.data.audio.samples import Samples
from recipe_guard.data.text.scripts import split_units
from recipe_guard.decode.token_path import TokenPath
from recipe_guard.decode.trained_model import TrainedModel

_REACH_FRAMES = 60  # how far a word may go on beyond its tokens
_QUIET_SHARE = 0.2  # of the way from the least to the greatest loudness within reach


@dataclass(frozen=True, slots=True)
class Word:
    """In a script without spaces, a character."""

    word: str
    start: float  # seconds
    end: float
    confidence: float  # from 0 to 1


@dataclass(frozen=True)
class Transcript:
    text: str
    words: list[Word]


@dataclass(frozen=True, slots=True)
class Spelling:
    """A word, or a character of a script without spaces."""

    text: str  # with the space before it, if there is one
    tokens: range  # positions, without a token that is only that space


def transcript_of(model: TrainedModel, path: TokenPath, loudness: Samples, start: float, end: float) -> Transcript:
    """Of the audio between these seconds. `loudness` has each of its input frames."""
    if not (spellings := spell_words(model.tokenizer.surfaces(path.tokens))):
        return Transcript("", [])
    emitted, words = [(path.frames[each.tokens[0]], path.frames[each.tokens[-1]]) for each in spellings], []
    for spelling, times in zip(spellings, word_times(emitted, loudness, model.subsampling), strict=True):
        first, last = (round(min(start + time, end), 3) for time in times)
        confidence = math.exp(sum(path.log_probs[token] for token in spelling.tokens))
        words.append(Word(spelling.text.strip(), first, last, round(confidence, 4)))
    return Transcript("".join(each.text for each in spellings).strip(), words)


def spell_words(surfaces: Sequence[str]) -> list[Spelling]:
    """`surfaces` has the text of each token. Characters that share a token stay together."""
    text, starts, position = "".join(surfaces), set(), 0
    for unit in split_units(text):
        position = text.index(unit, position)
        if not unicodedata.category(unit[0]).startswith("M") or text[position - 1] == " ":
            starts.add(position)
        position += len(unit)
    groups: list[list[int]] = []  # the first and last token, and the first and last character
    position = 0
    for index, surface in enumerate(surfaces):
        first, position = position + len(surface) - len(surface.lstrip()), position + len(surface)
        if not surface.strip():
            continue
        if first in starts or not groups:
            groups.append([index, index, first, position])
        groups[-1][1::2] = index, position
    return [
        Spelling(" " * text.endswith(" ", 0, start) + text[start:end].strip(), range(first, last + 1))
        for first, last, start, end in groups
    ]


def word_times(emitted: Sequence[tuple[int, int]], loudness: Samples, subsampling: int) -> list[tuple[float, float]]:
    """Start and end in seconds, from the output frames of each word's first and last token.

    A model emits a token at one moment within its sound. The word reaches from there to the quiet on either side.
    """
    centres = (np.array(emitted) + 1) * subsampling  # of the input frames that make each output frame
    marks = np.minimum(centres, len(loudness) - 1).ravel().tolist()
    marks, frames = [0, *marks, len(loudness)], [0]
    for before, first, last, after in zip(marks[::2], marks[1::2], marks[2::2], marks[3::2], strict=False):
        start = first - _frames_until_quiet(loudness[max(before, first - _REACH_FRAMES) : first][::-1])
        end = last + 1 + _frames_until_quiet(loudness[last + 1 : min(after, last + _REACH_FRAMES)])
        frames += [max(start, frames[-1]), end]
    return [(start * FRAME_SECONDS, end * FRAME_SECONDS) for start, end in zip(frames[1::2], frames[2::2], strict=True)]


def _frames_until_quiet(loudness: Samples) -> int:
    values = loudness.tolist()
    if not values:
        return 0
    quiet = min(values) + _QUIET_SHARE * (max(values) - min(values))
    return next(count for count, value in enumerate(values) if value <= quiet)
