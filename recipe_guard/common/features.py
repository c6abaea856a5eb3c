"""The features that every model here takes: 80-bin log mel energies of 16 kHz audio, every 10 ms."""

import math

FRAME_SECONDS = 0.01
SAMPLE_RATE = 16_000
FRAME_SAMPLES = round(FRAME_SECONDS * SAMPLE_RATE)
NUM_MEL_BINS = 80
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
