"""Getting at a recording's samples: through its command, through libsndfile, or else through ffmpeg."""

import math
import os
import shutil
from collections.abc import Generator
from contextlib import ExitStack, suppress
from pathlib import Path

import soundfile as sf

from recipe_guard.common.faults import Unusable
from recipe_guard.data.audio.containers import Part, find_parts
from recipe_guard.data.audio.libsndfile import OpenAudio, open_audio
from recipe_guard.data.audio.locations import AudioSource
from recipe_guard.data.audio.pipes import run_decoder
from recipe_guard.data.options import AudioOptions

ESTIMATE_SECONDS = 0.25  # how far off the length of an MP3 stream, or in the header of a pipe's output, may be

_LARGEST_COMPRESSED_BYTES = 1 << 30
_FFMPEG_BREAKS = ("partial file", "ended prematurely")  # it says so, and exits with 0
_FFMPEG_SKIPS = ("Error while decoding", "Error submitting packet", "Decoding error", "EBML")  # likewise, of damage
# Subtitles count from the start of a video, and its sound may start later or have gaps.
_KEEP_TIMES = "aresample=async=1:first_pts=0"


def fetch(audio: AudioSource, options: AudioOptions, scratch: Path) -> tuple[list[Part], bool]:
    """Its parts, and whether its command said that its input breaks off."""
    if audio.command:
        if not options.allow_pipes:
            raise Unusable("pipe_refused", f"comes from the command `{audio.command}`. See --allow-pipes.")
        shell = [shutil.which("bash") or "/bin/bash", "-o", "pipefail", "-c", audio.command]
        said = _run(shell, audio.command, audio.folder or None, options, scratch)
        return find_parts(str(scratch)), any(sign in said for sign in _FFMPEG_BREAKS)
    if not audio.versions:
        remedy = "Fix the path" + (f", or give --audio-root (looked first in {audio.folder})" if audio.folder else "")
        raise Unusable("audio_missing", f"has its audio in '{audio.path}', which is not a file. {remedy}.")
    if not os.access(audio.path, os.R_OK):
        raise Unusable("audio_unreadable", f"has its audio in {audio.path}. Make that file readable.")
    return find_parts(audio.path, audio.offset), False


def open_parts(
    parts: list[Part], shown: str, options: AudioOptions, scratch: Path, complaint: str = ""
) -> Generator[OpenAudio, None, None]:
    """Each part in turn. With a `complaint`, libsndfile has failed on them already."""
    for part in parts:
        with ExitStack() as stack:
            opened, why = None, complaint
            try:
                if not why:
                    opened = stack.enter_context(open_audio(part))
            except sf.SoundFileError as error:
                why = complaint_of(error)
            if opened and part.unstated_seconds:
                is_too_short = opened.file.frames / opened.file.samplerate < part.unstated_seconds - ESTIMATE_SECONDS
                opened = None if is_too_short or shutil.which("ffmpeg") else opened._replace(promised_frames=0)
                why = "the MP3 does not state its length"
            if not opened:
                breaks_off = _convert(part, shown, why, options, scratch)
                opened = stack.enter_context(open_audio(_whole(scratch)))
                opened = opened._replace(as_is=False, promised_frames=math.inf if breaks_off else 0)
            yield opened


def complaint_of(error: sf.SoundFileError) -> str:
    return str(getattr(error, "error_string", error)).rstrip(".") or "it is damaged"


def check_length(seconds: float, options: AudioOptions) -> None:
    if seconds > (limit := options.max_recording_hours) * 3600:
        detail = f"is in a recording of over {limit:g} hours. Split it, or raise --max-recording-hours."
        raise Unusable("recording_too_long", detail)


def _convert(part: Part, shown: str, complaint: str, options: AudioOptions, output: Path) -> bool:
    """Have ffmpeg write the part as WAV. Returns whether it found that the part breaks off or is damaged."""
    unreadable = f"has its audio in {shown}, which libsndfile cannot read ({complaint})"
    if not shutil.which("ffmpeg"):
        raise Unusable("audio_unreadable", f"{unreadable}. Replace the file, or install ffmpeg to try that.")
    span = "" if part.is_whole_file else f"subfile,,start,{part.start},end,{part.end},,:"
    # A playlist in the place of audio must not make ffmpeg open the network.
    reading = ["-protocol_whitelist", "file,subfile", "-i", f"{span}file:{part.path}"]
    writing = ["-vn", "-af", _KEEP_TIMES, "-f", "wav", "-"]
    try:
        said = _run(["ffmpeg", "-nostdin", "-v", "error", *reading, *writing], "ffmpeg", None, options, output)
    except Unusable as error:
        if error.code != "pipe_failed":
            raise
        raise Unusable("audio_unreadable", f"{unreadable}, nor can ffmpeg. Replace the file.") from None
    skips = () if part.unstated_seconds else _FFMPEG_SKIPS  # it also fails to decode the tags among MP3 frames
    return any(sign in said for sign in (*_FFMPEG_BREAKS, *skips))


def _run(argv: list[str], shown: str, folder: str | None, options: AudioOptions, output: Path) -> str:
    def inspect() -> None:
        with suppress(sf.SoundFileError), open_audio(_whole(output)) as opened:
            if opened.file.format in ("WAV", "WAVEX", "RAW", "AU"):
                check_length(opened.file.frames / opened.file.samplerate, options)
                return
        if output.stat().st_size > _LARGEST_COMPRESSED_BYTES:
            raise Unusable("recording_too_long", f"comes from `{shown}`, which wrote over 1 GiB that is not WAV.")

    return run_decoder(argv, shown, folder, output, options.pipe_timeout, inspect)


def _whole(path: Path) -> Part:
    return Part(str(path), 0, path.stat().st_size, is_whole_file=True)
