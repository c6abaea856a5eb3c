"""The user's own noises and rooms, from `--noise` and `--rir`. They are read as they are needed."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import soundfile as sf

from recipe_guard.common.console import plural, progress, some
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.faults import Unusable
from recipe_guard.common.features import FRAME_SAMPLES, SAMPLE_RATE
from recipe_guard.common.files import file_version
from recipe_guard.data.audio.samples import Samples
from recipe_guard.data.audio.tracks import Track, TrackJob, make_tracks
from recipe_guard.data.options import AudioOptions
from recipe_guard.data.sources.audio_files import files_under, found_audio, is_audio
from recipe_guard.experiment.folder import Experiment
from recipe_guard.loading.augmentation.bands import looped, power_of

log = logging.getLogger(__name__)

_FOLDERS_WITH_WORDS = {"speech", "music"}  # MUSAN's
_LONGEST_EXCERPT = 10 * SAMPLE_RATE
_LONGEST_RESPONSE = 2 * SAMPLE_RATE
_SHORTEST_TAIL = SAMPLE_RATE // 10
_LEAST_DECAY = 10  # from a response's peak to its end. The peak of a steady noise is 4 or 5 times its level


@dataclass(frozen=True)
class RecordedNoise:
    path: str
    length: int
    may_have_words: bool

    def samples(self, count: int, place: float) -> Samples:
        length = min(count, self.length, _LONGEST_EXCERPT)
        return looped(_read(self.path, int(place * (self.length - length)), length), count, 0)

    def power(self, frames: int, place: float) -> Samples:
        samples = self.samples(min(frames * FRAME_SAMPLES, _LONGEST_EXCERPT), place)
        # At full level, since fbank has a floor.
        power = power_of(samples / samples.std()) if samples.std() else power_of(samples) * 0
        return looped(power, frames, 0)


@dataclass(frozen=True)
class RecordedRoom:
    path: str
    start: int  # of the direct sound

    def response(self) -> Samples:
        response = _read(self.path, self.start, _LONGEST_RESPONSE)
        return response if response.any() else np.ones(1, np.float32)


def find_noises(folder: Path, experiment: Experiment) -> list[RecordedNoise]:
    def describe(file: Path, track: Track) -> tuple[int, bool]:
        names = folder.resolve().name, *file.relative_to(folder).parts
        return track.samples, not _FOLDERS_WITH_WORDS.isdisjoint(names)

    return [RecordedNoise(*each) for each in _survey("--noise", "noise", folder, experiment, describe)]


def find_rooms(folder: Path, experiment: Experiment) -> list[RecordedRoom]:
    """Collections of responses hold noises too, which are left out."""

    def describe(_: Path, track: Track) -> tuple[int] | None:
        sizes = np.abs(_read(track.path, 0, _LONGEST_EXCERPT))
        end = sizes[max(len(sizes) * 9 // 10, _SHORTEST_TAIL) :]
        dies_away = sizes.max() > _LEAST_DECAY * (np.square(end).mean() ** 0.5 if len(end) else 0)
        return (int(np.argmax(sizes > sizes.max() / _LEAST_DECAY)),) if dies_away else None

    return [RecordedRoom(*each) for each in _survey("--rir", "impulse response", folder, experiment, describe)]


def _survey(
    flag: str, noun: str, folder: Path, experiment: Experiment, describe: Callable[[Path, Track], Sequence[Any] | None]
) -> list[Sequence[Any]]:
    """The path of each usable track, with its description. A later start finds them remembered."""
    files, copies = list(filter(is_audio, files_under(folder))), experiment.root.resolve() / ".sounds"
    versions = [(str(file.resolve()), file.exists() and file_version(file)) for file in files]
    remembered = experiment.cache("sounds", flag, versions, str(copies))
    found: list[Sequence[Any]] = remembered.get() or []
    if not found or not all(Path(path).exists() for path, *_ in found):
        found = [(track.path, *facts) for file, track in _tracks(files, copies) if (facts := describe(file, track))]
        remembered.put(found)
    if not found:
        raise RecipeError(
            f"{flag} {folder} holds no {noun} in {plural(len(files), 'audio file')}. Name another folder."
        )
    log.info(f"{flag} {folder}: {plural(len(found), noun)}, from {plural(len(files), 'audio file')}.")
    return found


def _tracks(files: Sequence[Path], copies: Path) -> Iterator[tuple[Path, Track]]:
    """Of the first channel: a mix of several microphones would sound like none of them."""
    copies.mkdir(parents=True, exist_ok=True)
    unusable = []
    for file in progress(files, "Reading sounds", len(files)):
        if isinstance(made := make_tracks(TrackJob(found_audio(file), (0,), copies, AudioOptions())), Unusable):
            unusable.append(str(file))
        elif made[0]:
            yield file, made[0]
    if unusable:
        log.warning(f"Augmentation does without {some(unusable)}, which cannot be read as audio.")


def _read(path: str, start: int, count: int) -> Samples:
    """Silence if the file fails, or the guards would blame the utterance."""
    with suppress(sf.SoundFileError):
        samples = sf.read(path, count, start, dtype="float32")[0]
        if len(samples) and np.isfinite(samples).all():
            return np.asarray(samples)
    _warn_once(path)
    return np.zeros(count, np.float32)


@cache
def _warn_once(path: str) -> None:
    log.warning(f"{path} is damaged or gone. Augmentation does without what cannot be read of it.")
