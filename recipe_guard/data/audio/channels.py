"""Mixing channels down, unless they cancel."""

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]

_LEAST_SHARE_LEFT = 0.25  # of the channels' energy, in their sum. Unrelated channels leave all of it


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
