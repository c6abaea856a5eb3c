"""What samples can be, between -1 and 1, and our features: natural logarithms of their energies."""

import math

import numpy as np

from recipe_guard.data.audio.channels import Samples

LOUDEST_FLOAT = 100.0  # clipped or amplified audio passes 1, but only the scale of integers passes this

_FLOOR = math.log(np.finfo(np.float32).eps)
_LOUDEST_SILENCE = -11.0  # as far as dither in the last of 16 bits reaches
_HIGHEST_MEAN = 5.0  # white noise at full scale has 4
_KALDI_OFFSET = 2 * math.log(32768)
_CENTRED = 1.0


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
