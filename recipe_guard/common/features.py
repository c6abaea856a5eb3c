"""The features that every model here takes: 80-bin log mel energies of 16 kHz audio, every 10 ms."""

import math

FRAME_SECONDS = 0.01
SAMPLE_RATE = 16_000
FRAME_SAMPLES = round(FRAME_SECONDS * SAMPLE_RATE)
NUM_MEL_BINS = 80
PERTURBED_SPEEDS = (0.9, 1.1)  # of the copies that --perturb-speed makes
LEAST_MEL_ENERGY = 2.0**-23  # float32's epsilon, at which fbank stops
SILENCE = math.log(1e-10)  # the energy that lhotse and icefall pad with
FEATURE_SETTINGS = {
    "type": "kaldi-fbank",
    "num_features": NUM_MEL_BINS,
    "frame_shift": FRAME_SECONDS,
    "sampling_rate": SAMPLE_RATE,
}


def num_frames(seconds: float) -> int:
    """As lhotse counts them."""
    return (round(seconds * SAMPLE_RATE) + FRAME_SAMPLES // 2) // FRAME_SAMPLES


def speed_suffix(speed: float) -> str:
    return "" if speed == 1 else f"_sp{speed}"


def unperturbed(cut_id: str) -> str:
    """The id of the cut that a copy at another speed was made from."""
    return min((cut_id.removesuffix(speed_suffix(speed)) for speed in PERTURBED_SPEEDS), key=len)
