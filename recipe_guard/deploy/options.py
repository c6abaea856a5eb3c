"""What a user can ask of a stream, of `segment`, of `label` and of `export`. Imports no torch."""

from dataclasses import dataclass

import click

from recipe_guard.common.options import COUNT, NOT_NEGATIVE, POSITIVE, Number, automatic, check_values, option, switch


@dataclass(frozen=True)
class StreamOptions:
    pause: float = option(1.2, POSITIVE, "Seconds without a new token that end an utterance of a stream.")

    def __post_init__(self) -> None:
        check_values(self)


@dataclass(frozen=True)
class SegmentOptions:
    max_segment_duration: float = option(10.0, POSITIVE, "Seconds. Only a single word can be longer.")
    gap_cost: float = option(8.0, POSITIVE, "In nats, to leave a stretch out. Raise it to trust the transcript more.")


@dataclass(frozen=True)
class LabelOptions:
    min_confidence: float = option(0.7, Number(0, 1), "Keep an utterance whose words are this probable, on average.")
    max_segment_duration: float = option(15.0, Number(2, 30), "Seconds.")
    language: str | None = automatic(click.STRING, "CODE", "For Whisper, such as en. auto keeps the commonest.")


@dataclass(frozen=True)
class ExportOptions:
    int8: bool = switch(False, "Also write *.int8.onnx, with 8-bit weights.")
    tolerance: float = option(
        1.0, NOT_NEGATIVE, "The percentage of words that may change. For int8, the points that the error rate may rise."
    )
    num_threads: int = option(1, COUNT, "For sherpa-onnx.")
    chunk_size: int | None = automatic(COUNT, "N", "Of a causal model, in frames of 20 ms. auto is as in decoding.")
    left_context_frames: int | None = automatic(COUNT, "N", "Likewise.")
