"""What is heard in a recording: from tokens to words, and from their frames to their times."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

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


class TranscriptBuilder:
    """Of audio that begins at `start`, in seconds. Asked again as the audio goes on, it redoes only the last words."""

    def __init__(self, model: TrainedModel, start: float = 0.0) -> None:
        self._model, self._start = model, start
        self._last = TokenPath(), list[Spelling](), list[Word]()

    def build(self, path: TokenPath, loudness: Samples, end: float) -> Transcript:
        """`loudness` has each input frame. No word goes beyond `end`."""
        spellings, words = self._unchanged(path)
        # The word before is done again too, since it bounds the start of the next.
        first_token = spellings[-1].tokens.start if spellings else 0
        new = spell_words(self._model.tokenizer.surfaces(path.tokens[first_token:]), first_token)
        emitted = [(path.frames[each.tokens[0]], path.frames[each.tokens[-1]]) for each in new]
        timed = list(zip(new, word_times(emitted, loudness, self._model.subsampling), strict=True))
        for spelling, times in timed[1:] if spellings else timed:
            first, last = (round(min(self._start + time, end), 3) for time in times)
            confidence = math.exp(sum(path.log_probs[token] for token in spelling.tokens))
            words.append(Word(spelling.text.strip(), first, last, round(confidence, 4)))
            spellings.append(spelling)
        self._last = path, spellings, words[:]
        return Transcript("".join([each.text for each in spellings]).strip(), words)

    def _unchanged(self, path: TokenPath) -> tuple[list[Spelling], list[Word]]:
        """The last word may still grow. In bytes, a word may not be spelled without the tokens before it."""
        last, spellings, words = self._last
        count = len(last.tokens)
        has_grown = (path.tokens[:count], path.frames[:count]) == (last.tokens, last.frames)
        return (spellings[:-1], words[:-1]) if has_grown and not self._model.tokenizer.has_byte_tokens else ([], [])


def spell_words(surfaces: Sequence[str], first_position: int = 0) -> list[Spelling]:
    """`surfaces` has the text of each token. Characters that share a token stay together."""
    text, starts, position = "".join(surfaces), set(), 0
    for unit in split_units(text):
        position = text.index(unit, position)
        if not unicodedata.category(unit[0]).startswith("M") or text[position - 1] == " ":
            starts.add(position)
        position += len(unit)
    groups: list[list[int]] = []  # the first and last token, and the first and last character
    position = 0
    for index, surface in enumerate(surfaces, first_position):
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
    # The centre of the input frames that make each output frame.
    marks = [min((frame + 1) * subsampling, len(loudness) - 1) for word in emitted for frame in word]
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
