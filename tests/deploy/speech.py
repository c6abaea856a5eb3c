"""Long speech whose words' times are known."""

import numpy as np
from builders import RATE, WORDS, speak


def spoken(count, seed=0):
    """The words, the samples, and the time at which each word's clip starts and the last one ends."""
    words = np.random.default_rng(seed).choice(WORDS, count).tolist()
    clips = [speak(word, seed + number) for number, word in enumerate(words)]
    return words, np.concatenate(clips).astype(np.float32), np.cumsum([0, *map(len, clips)]) / RATE
