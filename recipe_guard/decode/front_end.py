"""From audio to the input of a model's encoder."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from lhotse import FbankConfig
from lhotse.features.kaldi.layers import create_frame_window, get_mel_banks
from torch import Tensor
from torch.nn import functional

from recipe_guard.common.features import FRAME_SAMPLES, LEAST_MEL_ENERGY, NUM_MEL_BINS, SAMPLE_RATE, SILENCE
from recipe_guard.data.audio.fbank import BLOCK_FRAMES, WINDOW_SAMPLES, fbank_blocks
from recipe_guard.data.audio.samples import Samples
from recipe_guard.loading.loader import as_rows, features_from_shard, load_features, load_samples

_CONFIG = FbankConfig()
_FFT_SAMPLES = 512
_LEAST_ENERGY = 1e-10


class FrontEnd:
    """It gives a row of features for each 10 ms: here fbank."""

    width, padding = NUM_MEL_BINS, SILENCE
    needs_audio = False  # stored features do

    def of_cut(self, cut: Any) -> Tensor:
        """Of a prepared lhotse cut."""
        return load_features(cut)

    def of_shard(self, cut: Any) -> Tensor:
        """Of a cut that a shard has given its data."""
        return features_from_shard(cut)

    def of_audio(self, read: Callable[[int, int], Samples], num_samples: int) -> Iterator[Samples]:
        """In blocks of rows, so that memory is bounded. `read(first, last)` gives mono samples at 16 kHz."""
        return fbank_blocks(read, num_samples, _fast_fbank)

    def loudness(self, features: Samples) -> Samples:
        """Of each row, on a logarithmic scale."""
        return np.asarray(features.mean(1))


class WaveformFrontEnd(FrontEnd):
    """A row is the samples of its 10 ms."""

    width, padding = FRAME_SAMPLES, 0.0
    needs_audio = True

    def of_cut(self, cut: Any) -> Tensor:
        return load_samples(cut)

    of_shard = of_cut

    def of_audio(self, read: Callable[[int, int], Samples], num_samples: int) -> Iterator[Samples]:
        frames = max(1, (num_samples + FRAME_SAMPLES // 2) // FRAME_SAMPLES)
        for start in range(0, frames, BLOCK_FRAMES):
            stop = min(start + BLOCK_FRAMES, frames)
            yield as_rows(read(start * FRAME_SAMPLES, min(stop * FRAME_SAMPLES, num_samples)), stop - start)

    def loudness(self, features: Samples) -> Samples:
        return np.asarray(np.log(features.var(1) + _LEAST_ENERGY))


@cache
def _window_and_filters() -> tuple[Samples, Tensor]:
    """Each filter's weight stands twice: for the real and for the imaginary part."""
    filters, _ = get_mel_banks(NUM_MEL_BINS, _FFT_SAMPLES, SAMPLE_RATE, _CONFIG.low_freq, _CONFIG.high_freq)
    window = create_frame_window(WINDOW_SAMPLES, _CONFIG.window_type).numpy()
    return window, functional.pad(filters, (0, 1)).T.repeat_interleave(2, 0)


def _fast_fbank(samples: Samples) -> Samples:
    """lhotse's `Fbank` within rounding, in a third of the time. For a small model that costs as much as the encoder.

    NumPy starts an operation sooner, which counts on a stream's chunk. torch has the faster FFT.
    """
    window, filters = _window_and_filters()
    shape = (len(samples) + FRAME_SAMPLES // 2) // FRAME_SAMPLES, WINDOW_SAMPLES
    before, after = samples[: (WINDOW_SAMPLES - FRAME_SAMPLES) // 2], samples[-WINDOW_SAMPLES:]
    signal = np.concatenate([before[::-1], samples, after[::-1]], dtype=np.float32)
    # Once for all frames. That differs only in each frame's first sample, where the window is zero.
    emphasised = signal.copy()
    emphasised[1:] -= _CONFIG.preemph_coeff * signal[:-1]
    strides = FRAME_SAMPLES * signal.itemsize, signal.itemsize
    plain, framed = (np.ndarray(shape, np.float32, each, strides=strides) for each in (signal, emphasised))
    offsets = np.einsum("fs->f", plain)[:, None] * ((1 - _CONFIG.preemph_coeff) / WINDOW_SAMPLES)
    frames = np.zeros((shape[0], _FFT_SAMPLES), np.float32)
    np.multiply(framed - offsets, window, out=frames[:, :WINDOW_SAMPLES])
    parts = torch.fft.rfft(torch.from_numpy(frames)).numpy().view(np.float32)
    energies = torch.mm(torch.from_numpy(np.square(parts, out=parts)), filters).numpy()
    return np.asarray(np.log(np.maximum(energies, LEAST_MEL_ENERGY)))
