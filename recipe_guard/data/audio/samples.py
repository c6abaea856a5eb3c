"""Samples and their features: how channels are mixed down, and which levels are plausible."""

import math

import numpy as np
from numpy.typing import NDArray

from recipe_guard.common.features import LEAST_MEL_ENERGY

Samples = NDArray[np.float32]

_LEAST_SHARE_LEFT = 0.25  # of the channels' energy, in their sum. Unrelated channels leave all of it

LOUDEST_FLOAT = 100.0  # clipped or amplified audio passes 1, but only the scale of integers passes this

_FLOOR = math.log(LEAST_MEL_ENERGY)
_LOUDEST_SILENCE = -11.0  # as far as dither in the last of 16 bits reaches
_HIGHEST_MEAN = 5.0  # white noise at full scale has 4
_KALDI_OFFSET = 2 * math.log(32768)
_CENTRED = 1.0


class Energies:
    """Of each channel and of their sum. Channels in opposite phase, as a miswired cable gives, add up to silence."""

    def __init__(self) -> None:
        self._by_channel, self._of_sum = dict[int, float](), 0.0

    @property
    def has_channels(self) -> bool:
        return bool(self._by_channel)

    def add(self, block: Samples, mix: Samples) -> None:
        """`block` is (frames, channels), and `mix` is their mean."""
        if (count := block.shape[1]) > 1:
            for channel, energy in enumerate(np.einsum("fc,fc->c", block, block)):
                self._by_channel[channel] = self._by_channel.get(channel, 0.0) + float(energy)
            self._of_sum += count**2 * float(np.einsum("f,f->", mix, mix))

    def instead_of_mix(self) -> int | None:
        """The loudest channel, if the mix has lost most of the sound."""
        if self._of_sum < _LEAST_SHARE_LEFT * sum(self._by_channel.values()):
            return max(self._by_channel, key=self._by_channel.__getitem__)
        return None


def mix_down(channels: Samples) -> Samples:
    """Of (channels, frames), as lhotse loads audio."""
    energies, mix = Energies(), channels.mean(axis=0)
    energies.add(channels.T, mix)
    samples: Samples = mix if (channel := energies.instead_of_mix()) is None else channels[channel]
    return samples


def peak_of(samples: Samples) -> float:
    """Of those that are finite."""
    return float(np.abs(samples).max(initial=0, where=np.isfinite(samples)))


def full_scale(peak: float) -> int:
    """What to divide floats by. A script that saves 16-bit or 32-bit integers as floats leaves them on that scale."""
    return next((scale for scale in (1, 2**15) if peak <= LOUDEST_FLOAT * scale), 2**31)


def is_silent(highest_value: float) -> bool:
    return highest_value < _LOUDEST_SILENCE


def other_scale(features: Samples) -> str | None:
    """Why these cannot be ours, reading on from "the features"."""
    if (mean := float(features.mean())) > _HIGHEST_MEAN:
        return (
            f"average {mean:.1f}, where ours stay under {_HIGHEST_MEAN:g} "
            f"(Kaldi's, of 16-bit integers, lie {_KALDI_OFFSET:.1f} above ours)"
        )
    if (median := float(np.median(features))) < _FLOOR - 1:
        return f"lie around {median:.1f}, where ours stop at {_FLOOR:.1f} (they may be in decibels)"
    return None


def other_normalisation(features: Samples) -> str | None:
    """Likewise, of the frames of many utterances."""
    if np.abs(features.mean(axis=0)).max() < _CENTRED:
        return "average about 0 in every bin, as after mean normalisation, which ours have not had"
    return None
