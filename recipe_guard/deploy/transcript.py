"""What is heard in a recording."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Word:
    """In a script without spaces, a character."""

    word: str
    start: float  # seconds
    end: float
    confidence: float  # from 0 to 1


@dataclass(frozen=True, slots=True)
class Transcript:
    text: str
    words: list[Word]
