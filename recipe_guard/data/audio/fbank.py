"""Log mel features, exactly as lhotse's `Fbank` computes them, in bounded memory."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from recipe_guard.common.features import FRAME_SAMPLES, NUM_MEL_BINS, SAMPLE_RATE
from recipe_guard.data.audio.samples import Samples
from recipe_guard.data.audio.waveform import mono_16k

BLOCK_FRAMES = 3000  # a multiple of the 500 frames in which lhotse stores a matrix
MARGIN_FRAMES = 2  # a 25 ms window reaches less far than this beyond its own 10 ms
WINDOW_SAMPLES = 400


@cache
def extractor() -> Any:
    from lhotse import Fbank, FbankConfig  # it loads torch, which takes seconds

    return Fbank(FbankConfig(num_filters=NUM_MEL_BINS, sampling_rate=SAMPLE_RATE))


def _by_lhotse(samples: Samples) -> Samples:
    return np.asarray(extractor().extract(samples, SAMPLE_RATE))


def fbank_blocks(
    read: Callable[[int, int], Samples], num_samples: int, extract: Callable[[Samples], Samples] = _by_lhotse
) -> Iterator[Samples]:
    """`read(first, last)` gives samples. Even the shortest audio yields a frame."""
    frames = max(1, (num_samples + FRAME_SAMPLES // 2) // FRAME_SAMPLES)
    for start in range(0, frames, BLOCK_FRAMES):
        stop = min(start + BLOCK_FRAMES, frames)
        first = max(start - MARGIN_FRAMES, 0)
        samples = read(first * FRAME_SAMPLES, min((stop + MARGIN_FRAMES) * FRAME_SAMPLES, num_samples))
        if num_samples < WINDOW_SAMPLES:
            samples = np.pad(samples, (0, WINDOW_SAMPLES - num_samples))
        yield extract(samples)[start - first : stop - first]


def fbank(samples: Samples) -> Samples:
    return np.concatenate(list(fbank_blocks(lambda first, last: samples[first:last], len(samples))))


def fbank_of_audio(channels: Samples, rate: float) -> Samples:
    """Of audio as lhotse loads it, mixed down and at any rate."""
    return fbank(mono_16k(channels, rate))
