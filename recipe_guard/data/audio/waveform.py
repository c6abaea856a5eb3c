"""The one reader of a waveform: a file or its bytes, a command, an array or a lhotse cut as mono 16 kHz audio."""

import io
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np
import orjson
import soundfile as sf
import soxr

from recipe_guard.common.faults import Unusable
from recipe_guard.common.features import SAMPLE_RATE
from recipe_guard.common.files import Json
from recipe_guard.data.audio.locations import AudioSource
from recipe_guard.data.audio.samples import LOUDEST_FLOAT, Samples, mix_down
from recipe_guard.data.audio.tracks import TrackJob, make_tracks
from recipe_guard.data.foreign_cuts import audio_sources, load_cut, no_such_channel, shar_origin
from recipe_guard.data.options import AudioOptions
from recipe_guard.data.sources.audio_files import found_audio

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

Audio: TypeAlias = "str | os.PathLike[str] | bytes | IO[bytes] | np.ndarray[Any, Any] | torch.Tensor"

FULL_SCALE = 32768
_MOST_CHANNELS = 64
_AUDIO_OF = "audio_of"


@dataclass(frozen=True)
class Waveform:
    samples: int
    read: Callable[[int, int], Samples]  # from the first sample up to the last
    is_damaged: bool = False  # its file breaks off, or has lost a part

    @classmethod
    def of(cls, samples: Samples) -> "Waveform":
        return cls(len(samples), lambda first, last: samples[first:last])

    @property
    def seconds(self) -> float:
        return self.samples / SAMPLE_RATE

    def pieces(self) -> Iterator[Samples]:
        """Of a second each."""
        for first in range(0, self.samples, SAMPLE_RATE):
            yield self.read(first, min(first + SAMPLE_RATE, self.samples))

    def at_speed(self, speed: float) -> Samples:
        samples = self.read(0, self.samples)
        return samples if speed == 1 else soxr.resample(samples, SAMPLE_RATE * speed, SAMPLE_RATE)

    def between(self, start: float, end: float | None) -> "Waveform":
        first = round(start * SAMPLE_RATE)
        last = self.samples if end is None else min(round(end * SAMPLE_RATE), self.samples)
        return Waveform(max(last - first, 0), lambda a, b: self.read(first + a, first + b), self.is_damaged)


@contextmanager
def open_waveform(audio: Audio, sample_rate: float) -> Iterator[Waveform]:
    """`sample_rate` is that of an array."""
    if isinstance(audio, str | os.PathLike):
        with open_recording(found_audio(Path(audio)), None, AudioOptions()) as waveform:
            yield waveform
    elif is_file_content(audio):
        with tempfile.NamedTemporaryFile() as copy:  # the decoders take a path
            _write_content(audio, copy)
            try:
                with open_waveform(copy.name, sample_rate) as waveform:
                    yield waveform
            except Unusable as error:
                raise Unusable(error.code, error.detail.replace(copy.name, "bytes")) from None
    else:
        yield Waveform.of(_from_array(audio, sample_rate))


def is_file_content(audio: object) -> bool:
    """The bytes of an audio file, or that file opened."""
    return isinstance(audio, bytes | bytearray | memoryview) or hasattr(audio, "read")


def _write_content(audio: Any, copy: IO[bytes]) -> None:
    if isinstance(audio, io.TextIOBase) or getattr(audio, "closed", False):
        raise Unusable("audio_unreadable", "is not open for reading bytes. Open it with the mode 'rb'.")
    shutil.copyfileobj(audio if hasattr(audio, "read") else io.BytesIO(audio), copy)
    copy.flush()


@contextmanager
def open_recording(source: AudioSource, channel: int | None, options: AudioOptions) -> Iterator[Waveform]:
    """By the same path as a corpus. An error's message reads on from the recording's name."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(tracks := make_tracks(TrackJob(source, (channel,), Path(folder), options)), Unusable):
            raise tracks
        if not (track := tracks[0]):
            raise Unusable((verdict := no_such_channel(channel)).code, verdict.detail)
        if track.cut_short:
            seconds = track.samples / SAMPLE_RATE
            log.warning(f"{source.path or source.command} breaks off at {seconds:.2f} s, before its header says.")
        with sf.SoundFile(track.path) as file:
            yield Waveform(track.samples, partial(_read, file), track.cut_short)


@contextmanager
def open_cut(cut: Json, stored: Any = None, allow_pipes: bool | None = None) -> Iterator[Waveform]:
    """The audio of a cut of any kind. `stored` is as for `load_cut`."""
    if not audio_sources(cut) and not shar_origin(cut):
        raise Unusable("audio_unreadable", "has features but no audio.")
    with ExitStack() as stack:
        file = None
        if path := track_of(cut):
            with suppress(sf.SoundFileError):  # lhotse has further readers
                file = stack.enter_context(sf.SoundFile(path))
        if file and (file.channels, file.samplerate) == (1, SAMPLE_RATE):
            start = round(cut["start"] * SAMPLE_RATE)
            yield Waveform(round(cut["duration"] * SAMPLE_RATE), lambda a, b: _read(file, start + a, start + b))
        else:
            yield Waveform.of(mono_16k(*load_cut(cut, False, stored, allow_pipes)))


def link_to_audio(imported: Json, speed: float) -> Json:
    """Fields for a prepared cut that cannot keep its recording, such as a mixed one or one from a shard.

    The imported cut goes as text, so that neither lhotse nor we take its parts for those of the prepared one.
    """
    has_audio = audio_sources(imported) or shar_origin(imported)
    return {"custom": {_AUDIO_OF: orjson.dumps([imported, speed]).decode()}} if has_audio else {}


def prepared_samples(cut: Json) -> Samples:
    """The audio of a cut as stage 1 wrote it."""
    link = (cut.get("custom") or {}).get(_AUDIO_OF)
    imported, speed = orjson.loads(link) if link else (cut, 1)
    with open_cut(imported) as waveform:
        return waveform.at_speed(speed)


def track_of(cut: Json) -> str | None:
    """The file, if the cut is a plain part of one that it takes for a track."""
    recording = cut.get("recording")
    if not recording or recording.get("transforms") or len(recording["sources"]) > 1 or shar_origin(cut):
        return None
    (source,) = recording["sources"]
    is_track = (source["type"], source["channels"], recording["sampling_rate"]) == ("file", [0], SAMPLE_RATE)
    return str(source["source"]) if is_track else None


def mono_16k(channels: Samples, rate: float) -> Samples:
    """Of (channels, frames), as lhotse loads audio."""
    if rate == SAMPLE_RATE:
        return mix_down(channels)
    return in_16_bits(soxr.resample(mix_down(channels), rate, SAMPLE_RATE))


def in_16_bits(resampled: Samples) -> Samples:
    """Rounded as a corpus's resampled copies are. Above a low rate's band, that noise is all that a model has heard."""
    return np.asarray(np.round(resampled * FULL_SCALE) / FULL_SCALE)


def _read(file: sf.SoundFile, first: int, last: int) -> Samples:
    try:
        file.seek(first)
        if len(samples := file.read(last - first, dtype="float32")) < last - first:
            raise sf.SoundFileError("it ends too soon")
        return np.asarray(samples)
    except sf.SoundFileError as error:
        detail = (
            f"has its audio in {file.name}, which is damaged after {first / SAMPLE_RATE:.0f} s ({error}). Replace it."
        )
        raise Unusable("audio_unreadable", detail) from None


def _bad_samples(detail: str) -> Unusable:
    return Unusable("bad_samples", detail)


def _from_array(audio: Any, sample_rate: float) -> Samples:
    if not (samples := as_floats(audio, sample_rate)).size:
        return samples
    channels = np.atleast_2d(samples)
    return mono_16k(channels if len(channels) <= channels.shape[1] else channels.T, sample_rate)


def as_floats(audio: Any, sample_rate: float) -> Samples:
    """A user's samples, checked, between -1 and 1. They keep their channels."""
    if hasattr(audio, "detach"):  # a tensor
        audio = (audio.float() if audio.is_floating_point() else audio).detach().cpu().numpy()
    if not isinstance(audio, np.ndarray):
        raise _bad_samples(f"is of the type {type(audio).__name__}. Samples must be a numpy array or a tensor.")
    if not 0 < sample_rate < np.inf:
        raise _bad_samples(f"has the sample_rate {sample_rate}, which must be positive.")
    if audio.ndim not in (1, 2) or (audio.ndim == 2 and min(audio.shape) > _MOST_CHANNELS):
        raise _bad_samples(f"has the shape {audio.shape}. Pass one or two dimensions: time and channels.")
    if audio.dtype.kind != "f" and audio.dtype not in (np.int16, np.int32):
        raise _bad_samples(f"has samples of {audio.dtype}. Pass floats between -1 and 1, int16 or int32.")
    if not audio.size:
        return np.zeros(0, np.float32)
    samples = audio.astype(np.float32, copy=False)
    if audio.dtype.kind != "f":
        return np.asarray(samples / (np.iinfo(audio.dtype).max + 1.0))
    if not (peak := np.abs(samples).max()) <= LOUDEST_FLOAT:
        remedy = f"Divide them by {FULL_SCALE}, or pass them as int16" if np.isfinite(peak) else "They must be finite"
        raise _bad_samples(f"has samples that reach {peak:g}, and audio lies between -1 and 1. {remedy}.")
    return np.asarray(samples)
