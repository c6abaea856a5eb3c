"""The conditions in which an utterance is heard: drawn once, and applied to its fbank or to its waveform."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

import numpy as np
import soxr
from numpy.random import Generator
from scipy.signal import fftconvolve

from recipe_guard.common.features import LEAST_MEL_ENERGY, NUM_MEL_BINS, SAMPLE_RATE
from recipe_guard.data.audio.waveform import FULL_SCALE, in_16_bits
from recipe_guard.loading.augmentation import bands, synthetic
from recipe_guard.loading.augmentation.bands import BAND_HERTZ, Floats
from recipe_guard.loading.augmentation.synthetic import log_uniform, random_curve

_ROUNDING_VARIANCE = 1 / 12 / FULL_SCALE**2  # of 16-bit samples
# Among utterances without words. Garbled speech is the nearest thing at hand to a bark, a cry or a sneeze.
_ODDS_OF_GARBLING = 0.4
_ODDS_OF_NOISE_ALONE = 0.95  # in the place of speech. The rest is the silence of a muted microphone


class Noise(Protocol):
    @property
    def may_have_words(self) -> bool: ...

    def samples(self, count: int, place: float) -> Floats: ...

    def power(self, frames: int, place: float) -> Floats: ...


class Room(Hashable, Protocol):
    def response(self) -> Floats:
        """From the direct sound on."""


@dataclass(frozen=True)
class Odds:
    """The share of utterances that get each condition."""

    speed: float = 0.5
    room: float = 0.45
    noise: float = 0.5
    band: float = 0.25
    gain: float = 0.7
    wordless: float = 0.16


@dataclass(frozen=True)
class Background:
    noise: Noise
    place: float  # in the noise, from 0 to 1
    colour: Floats  # in dB, for each band
    snr: float  # in dB

    def power(self, frames: int, speech_power: float) -> Floats:
        power = self.noise.power(frames, self.place) * 10 ** (self.colour / 10)
        return power * self._scale(speech_power, bands.mean_power(power))

    def samples(self, count: int, speech_power: float) -> Floats:
        samples = bands.filtered(self.noise.samples(count, self.place), self.colour)
        return samples * self._scale(speech_power, float(np.square(samples).mean())) ** 0.5

    def _scale(self, speech_power: float, own_power: float) -> float:
        return speech_power / own_power / 10 ** (self.snr / 10) if own_power else 0.0


@dataclass(frozen=True)
class Conditions:
    """An utterance never gets shorter, so its transcript still fits. Nor does it outgrow `longest`."""

    speed: float = 1.0
    pause: float = 0.0  # the share of the spare length that becomes a pause, before and after the words
    place: float = 0.0  # of the words in that pause, from 0 to 1
    room: Room | None = None
    backgrounds: Sequence[Background] = ()
    # In dB, for each band: the gain, the microphone and the band's limits.
    channel: Floats = field(default_factory=lambda: np.zeros(NUM_MEL_BINS, np.float32))
    is_rounded: bool = True  # to 16 bits
    is_reversed: bool = False
    is_replaced: bool = False  # the backgrounds take the place of the speech
    is_wordless: bool = False  # the speech is replaced, or garbled

    @classmethod
    def draw(
        cls,
        rng: Generator,
        odds: Odds = Odds(),
        noises: Sequence[Noise] = (),
        rooms: Sequence[Room] = (),
    ) -> "Conditions":
        """Recorded `noises` and `rooms` take turns with synthetic ones."""
        is_wordless, backgrounds, room = rng.random() < odds.wordless, [], None
        is_garbled = is_wordless and rng.random() < _ODDS_OF_GARBLING
        is_replaced = is_wordless and not is_garbled
        if rng.random() < (_ODDS_OF_NOISE_ALONE if is_replaced else odds.noise):
            count = 1 + (rng.random() < 0.3)
            backgrounds = [_draw_background(rng, noises, is_wordless, is_replaced) for _ in range(count)]
        if rng.random() < odds.room:
            choice = rooms if rooms and rng.random() < 0.5 else synthetic.ROOMS
            room = choice[int(rng.integers(len(choice)))]
        channel = np.zeros(NUM_MEL_BINS, np.float32)
        if rng.random() < odds.gain:
            channel += rng.uniform(-40, 15) + random_curve(rng, 2)
        if rng.random() < odds.band:
            channel += _draw_band(rng)
        speed = rng.uniform(0.9, 1.1) if rng.random() < odds.speed else 1.0
        is_reversed = is_garbled and rng.random() < 0.5
        if is_garbled:  # backwards, or higher than a child's voice
            speed = rng.uniform(1.1, 1.8) if is_reversed else rng.uniform(1.8, 2.6)
        return cls(
            speed=speed,
            pause=rng.random() if backgrounds or room or rng.random() < 0.2 else 0.0,
            place=rng.random(),
            room=room,
            backgrounds=backgrounds,
            channel=channel,
            is_rounded=rng.random() < 0.7,
            is_reversed=is_reversed,
            is_replaced=is_replaced,
            is_wordless=is_wordless,
        )

    def on_fbank(self, features: Floats, longest: int) -> Floats:
        spoken, before, after = self._lay_out(len(features), longest)
        features = features[::-1] if self.is_reversed else features
        if self.speed != 1:
            features = _at_pitch(features[np.arange(spoken) * len(features) // spoken], self.speed)
        power = np.zeros((frames := before + spoken + after, NUM_MEL_BINS), np.float32)
        level = bands.mean_power(np.exp(features, out=power[before : before + spoken]))
        noise = sum((background.power(frames, level) for background in self.backgrounds), np.zeros_like(power))
        if self.is_replaced:
            power, noise = noise, np.zeros_like(noise)
        if self.room:
            direct, later = np.split(_echoes(self.room), [1])
            # In double precision, since a pause may have 1e-10 of a vowel's power.
            tail = fftconvolve(power.astype(float), later.astype(float), axes=0)[: frames - 1]
            power *= direct
            power[1:] += tail * bands.graininess(frames - 1, self.place)
        power += noise
        power *= 10 ** (self.channel / 10)
        if self.is_rounded:
            power += _ROUNDING_VARIANCE * bands.hiss(frames, self.place)
        return np.asarray(np.log(power.clip(LEAST_MEL_ENERGY, out=power), out=power))

    def on_waveform(self, samples: Floats, longest: int) -> Floats:
        spoken, before, after = self._lay_out(len(samples), longest)
        level, length = float(np.square(samples).mean()), before + spoken + after
        samples = samples[::-1] if self.is_reversed else samples
        if spoken != len(samples):
            samples = soxr.resample(samples, SAMPLE_RATE, SAMPLE_RATE * spoken / len(samples), "LQ")[:spoken]
        sound = np.pad(samples, (before, length - before - len(samples)))
        noise = sum((background.samples(length, level) for background in self.backgrounds), np.zeros_like(sound))
        if self.is_replaced:
            sound, noise = noise, np.zeros_like(noise)
        if self.room:
            sound = fftconvolve(sound, _response(self.room))[:length]
        sound = bands.filtered(sound + noise, self.channel)
        sound /= max(np.abs(sound).max(), 1)
        return in_16_bits(sound) if self.is_rounded else sound

    def _lay_out(self, length: int, longest: int) -> tuple[int, int, int]:
        """The lengths of the words, and of the pauses before and after them."""
        spoken = min(math.ceil(length / self.speed), longest)
        pause = max(round(self.pause * (longest - spoken)), length - spoken)
        before = round(self.place * pause)
        return spoken, before, pause - before


def make_synthetic_sounds() -> None:
    """Otherwise each is made when it is first drawn."""
    for noise in synthetic.NOISES:
        noise.power(1, 0)
    for room in synthetic.ROOMS:
        _echoes(room)


def _draw_background(rng: Generator, recorded: Sequence[Noise], is_wordless: bool, is_alone: bool) -> Background:
    noise: Noise = synthetic.NOISES[rng.integers(len(synthetic.NOISES))]
    if recorded and rng.random() < 0.5:
        other = recorded[int(rng.integers(len(recorded)))]
        noise = noise if is_wordless and other.may_have_words else other
    colour = random_curve(rng, 5) + (_draw_band(rng) if rng.random() < 0.4 else 0)
    snr = rng.uniform(-15, 15) if is_alone else rng.uniform(13 if noise.may_have_words else 3, 28)
    return Background(noise, rng.random(), colour, snr)


def _draw_band(rng: Generator) -> Floats:
    """A telephone's 300 to 3,400 Hz lies well within what is drawn."""
    octaves_below = np.log2(rng.uniform(50, 450) / BAND_HERTZ).clip(0)
    octaves_above = np.log2(BAND_HERTZ / (rng.uniform(2800, 4000) if rng.random() < 0.8 else rng.uniform(4000, 7500)))
    loss = octaves_below * log_uniform(rng, 12, 80) + octaves_above.clip(0) * log_uniform(rng, 24, 600)
    return np.asarray(-loss.clip(max=rng.uniform(40, 90)), np.float32)


def _at_pitch(features: Floats, ratio: float) -> Floats:
    """With every frequency multiplied by `ratio`."""
    sources = np.interp(BAND_HERTZ / ratio, BAND_HERTZ, np.arange(NUM_MEL_BINS))
    below, above = features[:, np.floor(sources).astype(int)], features[:, np.ceil(sources).astype(int)]
    return np.asarray(below + (above - below) * (sources % 1).astype(np.float32))


@lru_cache(maxsize=16)
def _response(room: Room) -> Floats:
    response = room.response()
    return np.asarray(response / np.square(response).sum() ** 0.5, np.float32)


@lru_cache(maxsize=1024)
def _echoes(room: Room) -> Floats:
    return bands.echoes(_response(room))
