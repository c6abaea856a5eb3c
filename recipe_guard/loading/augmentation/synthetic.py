"""Noises and rooms that are made from a number, so that augmentation needs no download."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.random import Generator

from recipe_guard.common.features import FRAME_SAMPLES, NUM_MEL_BINS, SAMPLE_RATE
from recipe_guard.loading.augmentation.bands import Floats, filtered, looped, power_of

_CLIP_SECONDS = 3.0
_CLIP_SAMPLES = round(_CLIP_SECONDS * SAMPLE_RATE)
_TIMES = np.arange(0, _CLIP_SECONDS, 0.001)  # at which a loudness or a pitch is drawn
_WAVE_TABLE_SAMPLES = 2048


@dataclass(frozen=True)
class SyntheticNoise:
    number: int
    may_have_words = False

    def samples(self, count: int, place: float) -> Floats:
        return looped(_cached_clip(self.number), count, place)

    def power(self, frames: int, place: float) -> Floats:
        return looped(_clip_power(self.number), frames, place)


@dataclass(frozen=True)
class SyntheticRoom:
    number: int

    def response(self) -> Floats:
        """The direct sound, then reflections that grow denser as they die away, the high ones sooner."""
        rng = np.random.default_rng([self.number, 1])
        decay_seconds = log_uniform(rng, 0.15, 3.5)  # by 60 dB
        times = np.arange(round(min(0.75 * decay_seconds, 1.5) * SAMPLE_RATE), dtype=np.float32) / SAMPLE_RATE
        density = np.clip((times / rng.uniform(0.01, 0.08)) ** 2, 0.02, 1)
        reflections = rng.standard_normal(len(times), np.float32) * (rng.random(len(times)) < density) / density**0.5
        low = filtered(reflections, np.linspace(0, -30, NUM_MEL_BINS))
        decay = 10 ** (-3 * times / decay_seconds)
        tail = filtered(low * decay + (reflections - low) * decay ** rng.uniform(1, 2), random_curve(rng, 3))
        response = tail / np.square(tail).sum() ** 0.5
        response[0] += 10 ** (rng.uniform(-20, 8) / 20)
        # Half a frame of delay makes room for the filter's ringing, which would wrap around to the end.
        return filtered(np.pad(response, (FRAME_SAMPLES // 2, 0)), random_curve(rng, 5, int(rng.integers(3, 20))))


NOISES = tuple(map(SyntheticNoise, range(384)))
ROOMS = tuple(map(SyntheticRoom, range(384)))


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def random_curve(rng: Generator, spread: float, points: int = 6, length: int = NUM_MEL_BINS) -> Floats:
    """Straight lines between so many normal values."""
    curve = np.interp(np.linspace(0, points - 1, length), np.arange(points), rng.normal(0, spread, points))
    return np.asarray(curve, np.float32)


def _clip(number: int) -> Floats:
    """A tone and a hiss that share a rhythm, each in a colour of its own.

    Most rhythms are of single sounds, since those are what a model takes for words.
    """
    rng = np.random.default_rng([number, 0])
    rhythms = _steady, _swelling, _throbbing, _calls, _calls, _calls, _calls, _knocks, _knocks
    rhythm = rhythms[number % len(rhythms)]
    loudness, balance = rhythm(rng), rng.normal(-10 if rhythm is not _calls else 8, 15)
    hiss = rng.standard_normal(_CLIP_SAMPLES, np.float32) * _at_each_sample(loudness)
    tone = _tone(rng, loudness) * _at_each_sample(loudness * _swelling(rng))
    clip = _coloured(rng, hiss) + 10 ** (balance / 20) * _coloured(rng, tone)
    return np.asarray(clip / clip.std(), np.float32)


def _coloured(rng: Generator, sound: Floats) -> Floats:
    """Most things resonate here and there, and fall off to either side of their strongest band."""
    distances = np.linspace(0, 1, NUM_MEL_BINS) - rng.uniform(0, 0.6)
    slopes = np.where(distances > 0, rng.uniform(-90, 0), rng.uniform(0, 120))
    sound = filtered(sound, random_curve(rng, 7, int(rng.integers(3, 24))) + slopes * distances)
    return np.asarray(sound / sound.std())


_cached_clip = cache(_clip)


@cache
def _clip_power(number: int) -> Floats:
    return power_of(_clip(number))


def _at_each_sample(values: Floats) -> Floats:
    return np.repeat(values.astype(np.float32), _CLIP_SAMPLES // len(_TIMES))


def _tone(rng: Generator, loudness: Floats) -> Floats:
    """Harmonics of a pitch that holds or wanders, and rises with the loudness: an engine, a siren, an animal."""
    octaves = random_curve(rng, log_uniform(rng, 0.02, 0.5), int(rng.integers(3, 30)), len(_TIMES))
    octaves += rng.uniform(0, 0.5) * loudness / loudness.max()
    roughness = random_curve(rng, log_uniform(rng, 0.002, 0.05), 300, len(_TIMES))
    hertz = log_uniform(rng, 90, 1000) * 2 ** (octaves + roughness)
    orders = np.arange(1, max(SAMPLE_RATE / 2 // hertz.max(), 1) + 1)
    harmonics = rng.lognormal(0, 0.7, len(orders)) * np.exp(2j * np.pi * rng.random(len(orders)))
    period = np.fft.irfft([0, *harmonics / orders ** rng.uniform(0, 1)], _WAVE_TABLE_SAMPLES)
    phase = np.cumsum(_at_each_sample(hertz), dtype=np.float64) * _WAVE_TABLE_SAMPLES / SAMPLE_RATE
    return period.astype(np.float32)[phase.astype(int) % _WAVE_TABLE_SAMPLES]


def _steady(rng: Generator) -> Floats:
    return 10 ** (random_curve(rng, 0.5, 4, len(_TIMES)) / 20)


def _swelling(rng: Generator) -> Floats:
    return 10 ** (random_curve(rng, rng.uniform(2, 9), int(rng.integers(3, 40)), len(_TIMES)) / 20)


def _throbbing(rng: Generator) -> Floats:
    beat = np.abs(np.sin(np.pi * log_uniform(rng, 2, 40) * _TIMES)) ** log_uniform(rng, 1, 8)
    return np.asarray(beat + log_uniform(rng, 0.05, 1))


def _calls(rng: Generator) -> Floats:
    """Sounds about as long as a syllable or a word, with pauses: barks, cries, coughs."""
    loudness, start = np.full(len(_TIMES), log_uniform(rng, 1e-4, 0.05)), rng.uniform(0, 0.3)
    while start < _CLIP_SECONDS:
        end = start + log_uniform(rng, 0.05, 0.9)
        rise = np.clip((_TIMES - start) / log_uniform(rng, 0.005, 0.15), 0, 1)
        fall = np.exp(-np.maximum(_TIMES - end, 0) / log_uniform(rng, 0.01, 0.15))
        loudness += rise * fall * rng.lognormal(0, 0.5)
        start = end + log_uniform(rng, 0.1, 0.8)
    return np.asarray(loudness * _swelling(rng) ** 0.5)


def _knocks(rng: Generator) -> Floats:
    """Sudden sounds that ring out, in time or at random: ticks, steps, crackling."""
    count = round(log_uniform(rng, 3, 40))
    is_in_time = rng.random() < 0.4
    starts = np.linspace(0, len(_TIMES) - 1, count, False, dtype=int) if is_in_time else rng.choice(len(_TIMES), count)
    strikes = np.zeros(len(_TIMES))
    strikes[starts] = rng.lognormal(0, 0.2 if is_in_time else 1, count)
    ringing = np.exp(-_TIMES[:600] / log_uniform(rng, 0.002, 0.12))
    return np.asarray(np.convolve(strikes, ringing)[: len(_TIMES)] + log_uniform(rng, 1e-4, 0.05))
