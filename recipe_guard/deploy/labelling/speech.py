"""Where a recording has speech, and at which pauses to cut it. No teacher is asked about the rest."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from scipy.ndimage import uniform_filter1d

from recipe_guard.common.console import progress
from recipe_guard.common.faults import Unusable
from recipe_guard.common.features import SAMPLE_RATE
from recipe_guard.data.audio.samples import Samples
from recipe_guard.data.audio.waveform import Waveform

Span = tuple[float, float]  # start and end, in seconds

_FRAME_SAMPLES = 512  # the detector's
_FRAME_SECONDS = _FRAME_SAMPLES / SAMPLE_RATE
# It hears short blocks apart, each brought to one level: its state drifts over long audio, and it misses quiet speech.
_BLOCK_FRAMES, _CONTEXT_FRAMES, _BLOCKS_AT_ONCE = 96, 32, 64
_PEAK = 0.5

_POSSIBLE_SPEECH, _CERTAIN_SPEECH = 0.3, 0.8  # probabilities
_FEWEST_CERTAIN_FRAMES = 4
_MARGIN_FRAMES = 12  # kept on either side of speech. A pause of twice that, 0.8 s, ends an utterance
_PAUSE_FRAMES = 7  # so that the closure of a stop is not taken for a pause
_WEIGHT_OF_LEVEL = 1.0  # against the probability of speech, in the choice of a pause


def find_speech(waveform: Waveform, max_seconds: float) -> list[Span]:
    if waveform.samples < _FRAME_SAMPLES:
        return []
    probability, level = np.concatenate(list(_measure(waveform)), axis=1)
    activity = uniform_filter1d(probability + _WEIGHT_OF_LEVEL * level, _PAUSE_FRAMES)
    return [
        (round(first * _FRAME_SECONDS, 3), round(min(last * _FRAME_SECONDS, waveform.seconds), 3))
        for stretch in _stretches(probability > _POSSIBLE_SPEECH)
        for first, last in _cut_at_pauses(*stretch, activity, int(max_seconds / _FRAME_SECONDS))
        if (probability[first:last] > _CERTAIN_SPEECH).sum() >= _FEWEST_CERTAIN_FRAMES
    ]


def _stretches(is_speech: Any) -> list[tuple[int, int]]:
    """The first frame and the one after the last, with their margins."""
    widened = np.convolve(is_speech, np.ones(2 * _MARGIN_FRAMES + 1))[_MARGIN_FRAMES:-_MARGIN_FRAMES] > 0
    edges = np.flatnonzero(np.diff(widened, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _cut_at_pauses(first: int, last: int, activity: Samples, longest: int) -> Iterator[tuple[int, int]]:
    """Each cut is at the clearest pause that leaves both sides a fifth of the `longest` frames."""
    while last - first > longest:
        earliest, latest = first + longest // 5, min(first + longest, last - longest // 5)
        cut = earliest + int(activity[earliest:latest].argmin())
        yield first, cut
        first = cut
    yield first, last


def _measure(waveform: Waveform) -> Iterator[Samples]:
    """Two rows, in parts: each frame's probability of speech, and its level as a share of the peak nearby."""
    frames, step = math.ceil(waveform.samples / _FRAME_SAMPLES), _BLOCK_FRAMES * _BLOCKS_AT_ONCE
    starts = range(0, frames, step)
    for first in progress(starts, "Parts of a long recording", len(starts)) if len(starts) > 1 else starts:
        count = min(step, frames - first)
        wanted = (first - _CONTEXT_FRAMES) * _FRAME_SAMPLES, (first + count) * _FRAME_SAMPLES
        samples = waveform.read(max(wanted[0], 0), min(wanted[1], waveform.samples))
        if not np.isfinite(samples).all():
            raise Unusable("bad_samples", "has samples that are not finite. Replace the file.")
        padding = max(-wanted[0], 0), -len(samples) % _FRAME_SAMPLES + -count % _BLOCK_FRAMES * _FRAME_SAMPLES
        signal = torch.from_numpy(np.pad(samples, padding))
        blocks = signal.unfold(0, (_CONTEXT_FRAMES + _BLOCK_FRAMES) * _FRAME_SAMPLES, _BLOCK_FRAMES * _FRAME_SAMPLES)
        blocks = blocks / blocks.abs().amax(1, keepdim=True).clamp(min=1e-5)
        with torch.no_grad():
            probability = _detector().audio_forward(_PEAK * blocks, SAMPLE_RATE)
        level = blocks.reshape(len(blocks), -1, _FRAME_SAMPLES).std(2)
        yield torch.stack([probability, level])[:, :, _CONTEXT_FRAMES:].reshape(2, -1)[:, :count].numpy()


@cache
def _detector() -> Any:
    threads = torch.get_num_threads()
    from silero_vad import load_silero_vad

    torch.set_num_threads(threads)  # which that import sets to 1
    return load_silero_vad()
