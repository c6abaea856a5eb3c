"""The user's own noises and rooms, from `--noise` and `--rir`. They are read as they are needed."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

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
    def has_words(file: Path) -> bool:
        return not _FOLDERS_WITH_WORDS.isdisjoint((folder.resolve().name, *file.relative_to(folder).parts))

    files = _audio_files(folder)
    cached = experiment.cache("noises", _versions(files), str(experiment.root.resolve()))
    if not _are_there(found := cached.get()):
        tracks = _tracks(files, experiment)
        cached.put(found := [(track.path, track.samples, has_words(file)) for file, track in tracks])
    _report("--noise", folder, len(found), len(files), "noise")
    return [RecordedNoise(*each) for each in found]


def find_rooms(folder: Path, experiment: Experiment) -> list[RecordedRoom]:
    """Collections of responses hold noises too, which are left out."""
    files = _audio_files(folder)
    cached = experiment.cache("rooms", _versions(files), str(experiment.root.resolve()))
    if not _are_there(found := cached.get()):
        starts = ((track.path, _direct_sound(track)) for _, track in _tracks(files, experiment))
        cached.put(found := [(path, start) for path, start in starts if start is not None])
    _report("--rir", folder, len(found), len(files), "impulse response")
    return [RecordedRoom(*each) for each in found]


def _audio_files(folder: Path) -> list[Path]:
    return list(filter(is_audio, files_under(folder)))


def _versions(files: Sequence[Path]) -> list[object]:
    return [(str(file.resolve()), file.exists() and file_version(file)) for file in files]


def _are_there(found: Sequence[Sequence[str]] | None) -> bool:
    return bool(found) and all(Path(path).exists() for path, *_ in found or ())


def _tracks(files: Sequence[Path], experiment: Experiment) -> Iterator[tuple[Path, Track]]:
    """Of the first channel: a mix of several microphones would sound like none of them."""
    (copies := experiment.root.resolve() / ".sounds").mkdir(parents=True, exist_ok=True)
    unusable = []
    for file in progress(files, "Reading sounds", len(files)):
        if isinstance(made := make_tracks(TrackJob(found_audio(file), (0,), copies, AudioOptions())), Unusable):
            unusable.append(str(file))
        elif made[0]:
            yield file, made[0]
    if unusable:
        log.warning(f"Augmentation does without {some(unusable)}, which cannot be read as audio.")


def _direct_sound(track: Track) -> int | None:
    """None if the track does not die away as an impulse response does."""
    sizes = np.abs(_read(track.path, 0, _LONGEST_EXCERPT))
    end = sizes[max(len(sizes) * 9 // 10, _SHORTEST_TAIL) :]
    if sizes.max() <= _LEAST_DECAY * (np.square(end).mean() ** 0.5 if len(end) else 0):
        return None
    return int(np.argmax(sizes > sizes.max() / _LEAST_DECAY))


def _report(flag: str, folder: Path, usable: int, files: int, noun: str) -> None:
    if not usable:
        raise RecipeError(f"{flag} {folder} holds no {noun}, among {plural(files, 'audio file')}. Name another folder.")
    log.info(f"{flag} {folder}: {plural(usable, noun)}, of {plural(files, 'audio file')}.")


def _read(path: str, start: int, count: int) -> Samples:
    """Silence if the file fails, or the guards would blame the utterance."""
    try:
        samples = sf.read(path, count, start, dtype="float32")[0]
        if len(samples) and np.isfinite(samples).all():
            return np.asarray(samples)
    except sf.SoundFileError:
        pass
    _warn_once(path)
    return np.zeros(count, np.float32)


@cache
def _warn_once(path: str) -> None:
    log.warning(f"{path} is damaged or gone. Augmentation does without what cannot be read of it.")
