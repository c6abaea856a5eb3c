"""The 80 mel bands of fbank, in which noises add and filters multiply. "Power" is fbank before its logarithm."""

from functools import cache
from typing import Any

import numpy as np
from lhotse import FbankConfig
from lhotse.features.kaldi.layers import get_mel_banks
from numpy.typing import NDArray
from scipy import fft

from recipe_guard.common.features import FRAME_SAMPLES, NUM_MEL_BINS, SAMPLE_RATE
from recipe_guard.data.audio.fbank import fbank

Floats = NDArray[np.floating[Any]]

_CONFIG = FbankConfig()
_FFT_SAMPLES = 512
_HISS_SECONDS = 10

_FILTERS, _centres = (
    each.numpy() for each in get_mel_banks(NUM_MEL_BINS, _FFT_SAMPLES, SAMPLE_RATE, _CONFIG.low_freq, _CONFIG.high_freq)
)
BAND_HERTZ = _centres.ravel()
_PRE_EMPHASIS = np.abs(1 - _CONFIG.preemph_coeff * np.exp(2j * np.pi * BAND_HERTZ / SAMPLE_RATE)) ** 2


def power_of(samples: Floats) -> Floats:
    return np.exp(fbank(samples))


def mean_power(power: Floats) -> float:
    """In proportion to the mean square of the samples."""
    return float(power.mean(0) @ (1 / _PRE_EMPHASIS))


@cache
def _hiss() -> Floats:
    return power_of(np.random.default_rng(0).standard_normal(_HISS_SECONDS * SAMPLE_RATE, np.float32))


def hiss(frames: int, place: float) -> Floats:
    """The power of white noise whose variance is 1."""
    return looped(_hiss(), frames, place)


@cache
def _graininess() -> Floats:
    return np.asarray(_hiss() / _hiss().mean(0))


def graininess(frames: int, place: float) -> Floats:
    """How the power of a steady noise scatters about its mean."""
    return looped(_graininess(), frames, place)


def looped(clip: Floats, length: int, place: float) -> Floats:
    """`place`, from 0 to 1, is where in the clip to start."""
    return clip.take(np.arange(length) + int(place * len(clip)), axis=0, mode="wrap")


def echoes(response: Floats) -> Floats:
    """(frames, bands): the share of a frame's power that a room gives back so many frames later."""
    padding = -len(response) % FRAME_SAMPLES + FRAME_SAMPLES  # so that even the driest room has a second frame
    frames = np.pad(response, (0, padding)).reshape(-1, FRAME_SAMPLES)
    spectra = np.abs(fft.rfft(frames, _FFT_SAMPLES)[:, :-1]) ** 2
    # Not `@`, which would wake numpy's threads on all cores, in each loader worker.
    return np.asarray(np.einsum("tf,bf->tb", spectra, _FILTERS) / _FILTERS.sum(1))


def filtered(samples: Floats, decibels: Floats) -> Floats:
    """With a gain for each band."""
    size = fft.next_fast_len(len(samples), real=True)
    gains = np.interp(fft.rfftfreq(size, 1 / SAMPLE_RATE), BAND_HERTZ, 10 ** (decibels / 20))
    return np.asarray(fft.irfft(fft.rfft(samples, size) * gains.astype(np.float32), size)[: len(samples)])
