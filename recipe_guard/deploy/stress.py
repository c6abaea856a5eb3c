"""`evaluate --stress`: a set scored again quieter, in noise, in rooms and through a narrow band.

Its noises and rooms are made in other ways than training's, so that no model has heard them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from lhotse.cut.set import deserialize_cut
from numpy.random import Generator
from torch import Tensor

from recipe_guard.common.console import plural, progress
from recipe_guard.common.features import NUM_MEL_BINS, SAMPLE_RATE
from recipe_guard.common.files import Json, digest
from recipe_guard.data.audio.waveform import Waveform, open_cut
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.foreign_cuts import audio_sources, shar_origin
from recipe_guard.data.layout import DataDir
from recipe_guard.decode.front_end import FrontEnd
from recipe_guard.decode.test_sets import Failure, Workers
from recipe_guard.loading.augmentation.bands import BAND_HERTZ, Floats, filtered, looped, power_of
from recipe_guard.loading.augmentation.conditions import Background, Conditions
from recipe_guard.scoring.coverage import Coverage
from recipe_guard.scoring.error_rates import ErrorRate

_FLAT = np.zeros(NUM_MEL_BINS, np.float32)
_OCTAVES = np.log2(BAND_HERTZ / 1000)
_SECONDS = np.arange(8 * SAMPLE_RATE) / SAMPLE_RATE  # of each sample of a noise
_METRES_A_SECOND = 343
_MOST_NOISE_CLIPS = 100
_PIECE_SAMPLES = 300 * SAMPLE_RATE  # a longer recording is changed piece by piece, in bounded memory


def _pink(rng: Generator) -> Floats:
    return filtered(rng.standard_normal(len(_SECONDS)), -3 * _OCTAVES)


def _hum(rng: Generator) -> Floats:
    """Of the mains, over a fan."""
    buzz = sum(np.sin(2 * np.pi * (50 * order * _SECONDS + rng.random())) / order for order in range(1, 40))
    return np.asarray(buzz + 0.1 * filtered(rng.standard_normal(len(_SECONDS)), -6 * _OCTAVES))


def _struck(rng: Generator, count: int, seconds: float, partials: Sequence[float]) -> Floats:
    """Things that each ring at a pitch of their own."""
    sound, times = np.zeros(len(_SECONDS)), _SECONDS[: round(6 * seconds * SAMPLE_RATE)]
    for start in rng.integers(len(sound), size=count):
        phases = 2 * np.pi * rng.uniform(300, 1400) * np.outer(partials, times)
        ring = rng.lognormal() * np.sin(phases).sum(0) * np.exp(-times / seconds)
        sound[(start + np.arange(len(ring))) % len(sound)] += ring
    return sound


@dataclass(frozen=True)
class _Noise:
    make: Callable[[Generator], Floats]
    may_have_words = False

    def samples(self, count: int, place: float) -> Floats:
        return looped(_clip_of(self), count, place)

    def power(self, frames: int, place: float) -> Floats:
        return looped(power_of(_clip_of(self)), frames, place)


@cache
def _clip_of(noise: _Noise) -> Floats:
    return noise.make(np.random.default_rng(0)).astype(np.float32)


@dataclass(frozen=True)
class _Shoebox:
    """By the image method (Allen and Berkley, 1979)."""

    metres: tuple[float, float, float]
    reflection: float  # the share of the amplitude that a wall gives back

    def response(self) -> Floats:
        speaker, microphone, orders = (0.27, 0.31, 0.55), (0.62, 0.58, 0.42), np.arange(-40, 41)
        along_each_axis = (
            size * (orders + np.where(orders % 2, 1 - source, source) - listener)
            for size, source, listener in zip(self.metres, speaker, microphone, strict=True)
        )
        distances = np.sqrt(sum(np.ix_(*(offsets**2 for offsets in along_each_axis)))).ravel()
        # Turning over at each wall, or the images would pile up at the lowest frequencies.
        sizes = (-self.reflection) ** np.ravel(sum(np.ix_(*[np.abs(orders)] * 3))) / distances
        delays = (distances - distances.min()) * SAMPLE_RATE / _METRES_A_SECOND
        return np.bincount(delays.astype(int), sizes)[:SAMPLE_RATE].astype(np.float32)


_RAIN = partial(_struck, count=1500, seconds=0.003, partials=(1, 3.1))
_BELLS = partial(_struck, count=16, seconds=0.25, partials=(1, 2.76, 5.4))
NOISES = (_Noise(_pink), _Noise(_hum), _Noise(_RAIN), _Noise(_BELLS))
ROOMS = (_Shoebox((4, 3.5, 2.6), 0.85), _Shoebox((7, 5, 3), 0.87), _Shoebox((12, 9, 4), 0.87))


def _quiet(_: Generator) -> Conditions:
    return Conditions(channel=_FLAT - 30)


def _in_noise(rng: Generator, snr: float = 10, is_replaced: bool = False) -> Conditions:
    background = Background(NOISES[rng.integers(len(NOISES))], rng.random(), _FLAT, snr)
    return Conditions(backgrounds=[background], is_replaced=is_replaced)


def _in_a_room(rng: Generator) -> Conditions:
    return Conditions(room=ROOMS[rng.integers(len(ROOMS))])


def _narrow_band(_: Generator) -> Conditions:
    octaves_outside = np.maximum(np.log2(300 / BAND_HERTZ), np.log2(BAND_HERTZ / 3400)).clip(0)
    return Conditions(channel=(-120 * octaves_outside).astype(np.float32))


_CONDITIONS: dict[str, tuple[str, Callable[[Generator], Conditions]]] = {
    "quiet": ("30 dB quieter", _quiet),
    "noise": ("in noise at 10 dB", _in_noise),
    "room": ("in a room", _in_a_room),
    "band": ("through 300 to 3,400 Hz", _narrow_band),
}


class StressTest:
    """Of one set, under several searches."""

    def __init__(self, workers: Workers, methods: Sequence[str], data: DataDir, split: str) -> None:
        self._workers, self._methods, self._data, self._split = workers, methods, data, split
        self._table = CutTable.read(data.prepared(data.cuts(split)))

    def run(self) -> dict[str, Json]:
        """For each search, what its score.json holds under "stress"."""
        rows, results = range(len(self._table)), {method: Json(conditions=[]) for method in self._methods}
        for name, (description, draw) in _CONDITIONS.items():
            for method, texts in self._decode(rows, description, draw).items():
                score = Coverage.of_prepared(self._data, self._split).score(texts, None, {})
                rate = ErrorRate.of(score)
                figures = {"percent": rate.percent, "errors": rate.counts.errors, "missing": len(score["missing"])}
                results[method]["conditions"].append({"name": name, "description": description} | figures)
        # Each clip is as long and as loud as an utterance.
        some_rows, noise_alone = (
            rows[:: len(rows) // _MOST_NOISE_CLIPS + 1],
            partial(_in_noise, snr=0, is_replaced=True),
        )
        for method, texts in self._decode(some_rows, "noise alone", noise_alone).items():
            counts = [len(text.split()) for text in texts.values()]
            heard = {"clips": len(counts), "with_words": sum(map(bool, counts)), "words": sum(counts)}
            results[method]["noise_alone"] = heard
        return results

    def _decode(
        self, rows: Sequence[int], description: str, draw: Callable[[Generator], Conditions]
    ) -> dict[str, dict[str, str]]:
        """The text of each utterance, by search."""
        workers, decoder = self._workers, self._workers.decoder

        def recognize(features: dict[str, Tensor]) -> list[tuple[str, ...]]:
            encoded, guidance_of = decoder.encode(list(features.values())), decoder.guidance_of
            found = (decoder.search(encoded, each, guidance_of(each).fusions(each)) for each in self._methods)
            return [tuple(hypothesis.text for hypothesis in own) for own in zip(*found, strict=True)]

        features_of = partial(_features, decoder.model.front_end, draw)
        outcomes = workers.run(self._table, workers.own_batches(self._table, rows), recognize, features_of)
        decoded = dict(progress(outcomes, f"{self._split}, {description}", len(rows)))
        texts = {name: outcome for name, outcome in decoded.items() if not isinstance(outcome, Failure)}
        return {method: {name: own[n] for name, own in texts.items()} for n, method in enumerate(self._methods)}


def _features(front_end: FrontEnd, draw: Callable[[Generator], Conditions], cut: Json) -> Tensor:
    """From the audio. A cut that has only its fbank gets the nearest equal on that."""
    conditions = draw(np.random.default_rng(int(digest(cut["id"]), 16)))
    if not audio_sources(cut) and not shar_origin(cut):
        features = front_end.of_cut(deserialize_cut(cut)).numpy()
        return torch.from_numpy(conditions.on_fbank(features, len(features)))
    with open_cut(cut) as clean:
        edges = [*range(0, clean.samples, _PIECE_SAMPLES), clean.samples]
        pieces = itertools.starmap(clean.read, itertools.pairwise(edges))
        heard = Waveform.of(np.concatenate([conditions.on_waveform(piece, len(piece)) for piece in pieces]))
    return torch.from_numpy(np.concatenate(list(front_end.of_audio(heard.read, heard.samples))))


def stress_complaints(split: str, score: Json) -> list[str]:
    """As `Coverage.complaints`, for utterances that were lost only under stress."""
    rows = score["stress"]["conditions"] if "stress" in score else ()
    if (lost := max((row["missing"] for row in rows), default=0) - len(score["missing"])) > 0:
        return [
            f"{split}: --stress could not decode {plural(lost, 'utterance')}. Pass --allow-missing true to accept that."
        ]
    return []


def stress_lines(score: Json) -> Iterator[str]:
    """To print under the score's own, if it was tested."""
    if "stress" not in score:
        return
    for row in score["stress"]["conditions"]:
        missing = f", with {row['missing']} MISSING" if row["missing"] else ""
        yield f"  {row['description']:24} %{ErrorRate.of(score).name} {row['percent']:.2f}{missing}"
    alone = score["stress"]["noise_alone"]
    heard = f"{plural(alone['words'], 'word')}, in {alone['with_words']} of {plural(alone['clips'], 'clip')}"
    yield f"  {'noise alone':24} {heard}"
