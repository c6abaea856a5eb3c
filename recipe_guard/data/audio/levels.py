"""What the values of our features can be: natural logarithms of energies, of samples between -1 and 1."""

import math

import numpy as np

from recipe_guard.data.audio.channels import Samples

_FLOOR = math.log(np.finfo(np.float32).eps)
_LOUDEST_SILENCE = -11.0  # as far as dither in the last of 16 bits reaches
_HIGHEST_MEAN = 5.0  # white noise at full scale has 4
_KALDI_OFFSET = 2 * math.log(32768)
_CENTRED = 1.0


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
