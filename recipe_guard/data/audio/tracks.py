"""Turning any recording into tracks: mono 16 kHz files in which a reader can seek exactly.

A file that is one already is used where it lies. Anything else is decoded once, block by block, into a
copy, so that no later stage runs a pipe again or meets another rate.
"""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile as sf
import soxr
from numpy.typing import NDArray

from recipe_guard.common.faults import Unusable
from recipe_guard.common.features import SAMPLE_RATE
from recipe_guard.common.files import atomic, digest
from recipe_guard.data.audio.libsndfile import OpenAudio, ends_as_declared, mp3_states_its_length, open_audio
from recipe_guard.data.audio.locations import AudioSource
from recipe_guard.data.audio.pipes import run_decoder
from recipe_guard.data.options import AudioOptions
from recipe_guard.data.text.kaldi_table import has_undecoded_bytes

Samples = NDArray[np.float32]

_BLOCK_FRAMES = 1 << 14  # also the most that is lost before the damage in a truncated file
_UNKNOWN_FRAMES = 2**63 - 1
_FLOATS = ("FLOAT", "DOUBLE")
_EXACTLY_SEEKABLE = ("PCM_16", "PCM_24", "PCM_32", "PCM_S8", "PCM_U8", "ULAW", "ALAW", *_FLOATS)
_FAMILIAR_SUFFIXES = (".wav", ".flac")  # lhotse picks its reader by the suffix
_LARGEST_COMPRESSED_BYTES = 1 << 30


@dataclass(frozen=True, slots=True)
class Track:
    path: str
    samples: int
    cut_short: bool = False


@dataclass(frozen=True, slots=True)
class TrackJob:
    audio: AudioSource
    channels: tuple[int | None, ...]  # None is the mix of all
    folder: Path
    options: AudioOptions

    @property
    def key(self) -> str:
        audio, hours = self.audio, self.options.max_recording_hours
        what = (audio.path, audio.offset, audio.command, audio.folder, audio.versions)
        return digest(what, self.channels, str(self.folder), hours, self.options.allow_pipes or not audio.command)


def make_tracks(job: TrackJob) -> list[Track | None] | Unusable:
    """A track for each of the job's channels, or None where the recording lacks that channel."""
    try:
        with ExitStack() as cleanup:
            scratch = [job.folder / f".{job.key}.{os.getpid()}.{step}" for step in ("pipe", "ffmpeg")]
            for path in scratch:
                cleanup.callback(path.unlink, missing_ok=True)
            return _tracks(job, _fetch(job, scratch[0]), scratch[1])
    except Unusable as error:
        return error


def _fetch(job: TrackJob, scratch: Path) -> str:
    """The file that holds the recording."""
    audio = job.audio
    if audio.command:
        if not job.options.allow_pipes:
            raise Unusable("pipe_refused", f"comes from the command `{audio.command}`. See --allow-pipes.")
        _decode(
            [shutil.which("bash") or "/bin/bash", "-o", "pipefail", "-c", audio.command], audio.command, job, scratch
        )
        return str(scratch)
    if not audio.versions:
        remedy = "Fix the path" + (f", or give --audio-root (looked first in {audio.folder})" if audio.folder else "")
        raise Unusable("audio_missing", f"has its audio in '{audio.path}', which is not a file. {remedy}.")
    if not os.access(audio.path, os.R_OK):
        raise Unusable("audio_unreadable", f"has its audio in {audio.path}. Make that file readable.")
    return audio.path


def _tracks(job: TrackJob, path: str, scratch: Path) -> list[Track | None]:
    shown = f"the output of `{job.audio.command}`" if job.audio.command else path
    has_ffmpeg = shutil.which("ffmpeg") is not None
    try:
        with open_audio(path, job.audio.offset) as opened:
            if not job.audio.command and _is_a_track(opened, path):
                _check_length(opened.file.frames / SAMPLE_RATE, job)
                track = Track(path, opened.file.frames, opened.cut_short)
                return [track if channel in (None, 0) else None for channel in job.channels]
            is_guessed = opened.file.format == "MP3" and not mp3_states_its_length(path)
        if not (is_guessed and has_ffmpeg):
            with open_audio(path, job.audio.offset) as opened:
                return _copy(opened, job, shown)
        complaint = "no length"
    except sf.SoundFileError as error:
        complaint = getattr(error, "error_string", str(error)).rstrip(".")

    unreadable = f"has its audio in {shown}, which libsndfile cannot read ({complaint})"
    if not has_ffmpeg:
        raise Unusable("audio_unreadable", f"{unreadable}. Replace the file, or install ffmpeg to try that.")
    # A playlist in the place of audio must not make ffmpeg open the network.
    reading = ["-protocol_whitelist", "file", "-skip_initial_bytes", str(job.audio.offset), "-i", f"file:{path}"]
    try:
        _decode(["ffmpeg", "-nostdin", "-v", "error", *reading, "-vn", "-f", "wav", "-"], "ffmpeg", job, scratch)
    except Unusable as error:
        if error.code != "pipe_failed":
            raise
        raise Unusable("audio_unreadable", f"{unreadable}, nor can ffmpeg. Replace the file.") from None
    with open_audio(str(scratch)) as opened:
        return _copy(opened, job, shown)


def _decode(argv: list[str], shown: str, job: TrackJob, output: Path) -> None:
    def inspect() -> None:
        try:
            with open_audio(str(output)) as opened:
                if opened.file.format in ("WAV", "WAVEX", "RAW", "AU"):
                    _check_length(opened.file.frames / opened.file.samplerate, job)
                    return
        except sf.SoundFileError:
            pass
        if output.stat().st_size > _LARGEST_COMPRESSED_BYTES:
            raise Unusable("recording_too_long", f"comes from `{shown}`, which wrote over 1 GiB that is not WAV.")

    run_decoder(argv, shown, job.audio.folder or None, output, job.options.pipe_timeout, inspect)


def _is_a_track(opened: OpenAudio, path: str) -> bool:
    file = opened.file
    return (
        opened.as_is
        and (file.channels, file.samplerate) == (1, SAMPLE_RATE)
        and file.subtype in _EXACTLY_SEEKABLE
        and path.lower().endswith(_FAMILIAR_SUFFIXES)
        and not has_undecoded_bytes(path)
        and file.frames > 0
        and ends_as_declared(file)
    )


def _check_length(seconds: float, job: TrackJob) -> None:
    if seconds > (limit := job.options.max_recording_hours) * 3600:
        detail = f"is in a recording of over {limit:g} hours. Split it, or raise --max-recording-hours."
        raise Unusable("recording_too_long", detail)


def _copy(opened: OpenAudio, job: TrackJob, shown: str) -> list[Track | None]:
    file = opened.file
    present = [channel for channel in job.channels if channel is None or channel < file.channels]
    if not present:
        return [None] * len(job.channels)
    # Floats may lie outside [-1, 1] or not be finite, and FLAC would hide either.
    suffix = "wav" if file.subtype in _FLOATS else "flac"
    paths = {c: job.folder / f"{job.key}-{'mix' if c is None else c}.{suffix}" for c in present}
    frames = samples = 0
    cut_short = opened.cut_short and not job.audio.command  # a pipe's header is only ever a guess
    resampler = soxr.ResampleStream(file.samplerate, SAMPLE_RATE, len(present))
    with ExitStack() as stack:
        writers = [stack.enter_context(_writer(path)) for path in paths.values()]
        while True:
            try:
                block = file.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)
            except sf.SoundFileError:
                if not frames:
                    raise
                block, cut_short = np.zeros((0, file.channels), np.float32), True
            frames += len(block)
            _check_length(frames / file.samplerate, job)
            chosen = np.stack([block.mean(axis=1) if c is None else block[:, c] for c in present], axis=1)
            if file.samplerate != SAMPLE_RATE:
                chosen = resampler.resample_chunk(chosen, last=not len(block))
            for writer, column in zip(writers, chosen.T, strict=True):
                _write(writer, column)
            samples += len(chosen)
            if not len(block):
                break
        cut_short |= file.format == "FLAC" and frames < file.frames < _UNKNOWN_FRAMES
        if not samples:
            raise Unusable("audio_empty", f"has its audio in {shown}, which holds no samples. Replace the file.")
    return [Track(str(paths[c]), samples, cut_short) if c in paths else None for c in job.channels]


def _unwritable(path: object) -> OSError:
    # libsndfile does not pass on the system's reason.
    return OSError(errno.ENOSPC, "could not write the decoded audio; the disk may be full", str(path))


@contextmanager
def _writer(path: Path) -> Iterator[sf.SoundFile]:
    flac = {"format": "FLAC", "subtype": "PCM_16", "compression_level": 0.0}
    layout = flac if path.suffix == ".flac" else {"format": "RF64", "subtype": "FLOAT"}
    with atomic(path) as scratch:
        scratch.touch()
        try:
            writer = sf.SoundFile(scratch, "w", SAMPLE_RATE, 1, **layout)
        except sf.SoundFileError:
            raise _unwritable(path) from None
        with writer:
            yield writer
            written = writer.frames
        try:  # the last block is written on closing, which reports no error
            with sf.SoundFile(scratch) as copy:
                is_whole = copy.frames == written and ends_as_declared(copy)
        except sf.SoundFileError:
            is_whole = False
        if not is_whole:
            raise _unwritable(path)


def _write(writer: sf.SoundFile, samples: Samples) -> None:
    try:
        writer.write(np.ascontiguousarray(samples))
    except (sf.SoundFileError, AssertionError):  # soundfile asserts on a short write
        raise _unwritable(writer.name) from None
