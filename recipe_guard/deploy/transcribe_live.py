"""`recipe-guard transcribe -`: standard input as a stream, and its words printed as they are heard."""

import io
import itertools
import logging
import shutil
import sys
from collections.abc import Iterable, Iterator

import click
import numpy as np
import orjson
import soundfile as sf

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.faults import Unusable
from recipe_guard.common.features import SAMPLE_RATE
from recipe_guard.data.audio.containers import has_header, wav_samples
from recipe_guard.data.audio.samples import Samples
from recipe_guard.data.audio.waveform import open_waveform
from recipe_guard.deploy.stream import Stream, TranscriptSoFar
from recipe_guard.deploy.transcribe_files import ctm_lines, srt_lines
from recipe_guard.deploy.transcript import Transcript

log = logging.getLogger(__name__)

_SIGNATURE_BYTES, _LONGEST_HEADER_BYTES, _MOST_BYTES_AT_A_TIME = 32, 2**20, 2**16
_BYTES_BY_SUBTYPE = {"PCM_U8": 1, "ULAW": 1, "ALAW": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
_OVER_THE_LINE = "\r\x1b[K"

Pieces = Iterator[tuple[Samples, int]]  # each with its rate


def transcribe_live(stream: Stream, source: io.BufferedReader, raw_rate: int | None, output_format: str) -> None:
    """Whatever ends the input, Ctrl-C too, the last words are printed."""
    printer = _Printer(output_format)
    try:
        for samples, rate in _pieces(source, raw_rate):
            printer.show(stream.accept(samples, rate))
    except Unusable as error:
        raise RecipeError(f"Standard input {error.detail}") from None
    finally:
        printer.show(stream.finish())


def _pieces(source: io.BufferedReader, raw_rate: int | None) -> Pieces:
    if not (head := source.read(_SIGNATURE_BYTES)):
        raise Unusable("audio_unreadable", "is empty.")
    is_wav = head.startswith(b"RIFF")
    blocks = iter(lambda: source.read1(_MOST_BYTES_AT_A_TIME), b"")
    if not is_wav and (raw_rate or not has_header(head)):
        rate = raw_rate or SAMPLE_RATE
        log.info(f"Standard input has no header, and is read as mono 16-bit samples at {rate:,} Hz (--sample-rate).")
        return _headerless(itertools.chain([head], blocks), rate, 1, "PCM_16")
    while is_wav and not wav_samples(io.BytesIO(head))[0] and len(head) < _LONGEST_HEADER_BYTES:
        if not (block := next(blocks, b"")):
            break
        head += block
    return _of_wav(head, blocks) or _of_whole_file(head + source.read())


def _of_wav(head: bytes, blocks: Iterator[bytes]) -> Pieces | None:
    """None unless its samples are plain ones. A live writer cannot know their length, so that is seldom believed."""
    start, size = wav_samples(io.BytesIO(head))
    try:
        info = sf.info(io.BytesIO(head)) if start else None
    except sf.SoundFileError:
        info = None
    if not info or info.subtype not in _BYTES_BY_SUBTYPE:
        log.info("Standard input is read to its end first. To get words as they are spoken, pipe WAV or raw samples.")
        return None
    samples: Iterator[bytes] = itertools.chain([head[start:]], blocks)
    tags_follow = 0 < size < int.from_bytes(head[4:8], "little") + 8 - start - 1
    return _headerless(_up_to(size, samples) if tags_follow else samples, info.samplerate, info.channels, info.subtype)


def _up_to(size: int, blocks: Iterator[bytes]) -> Iterator[bytes]:
    for block in blocks:
        yield block[:size]
        size = max(size - len(block), 0)


def _headerless(blocks: Iterator[bytes], rate: int, channels: int, subtype: str) -> Pieces:
    held, layout = b"", {"samplerate": rate, "channels": channels, "subtype": subtype, "endian": "LITTLE"}
    for block in blocks:
        held += block
        if whole := len(held) - len(held) % (channels * _BYTES_BY_SUBTYPE[subtype]):
            samples, _ = sf.read(io.BytesIO(held[:whole]), dtype="float32", always_2d=True, format="RAW", **layout)
            held = held[whole:]
            yield np.asarray(samples.mean(1)), rate


def _of_whole_file(content: bytes) -> Pieces:
    with open_waveform(content, SAMPLE_RATE) as waveform:
        yield from ((piece, SAMPLE_RATE) for piece in waveform.pieces())


class _Printer:
    """It prints each utterance when it ends. Until then its words so far go into JSON, or else onto a terminal."""

    def __init__(self, output_format: str) -> None:
        self._format, self._cue_numbers, self._last_text = output_format, itertools.count(1), ""

    def show(self, so_far: TranscriptSoFar) -> None:
        for utterance in so_far.ended:
            self._show_under_way(None)
            click.echo("\n".join(self._lines(utterance)))
        if so_far.current.text != self._last_text:
            self._show_under_way(so_far.current)

    def _lines(self, utterance: Transcript) -> Iterable[str]:
        if self._format == "srt":
            return srt_lines(utterance, self._cue_numbers)
        if self._format == "ctm":
            return ctm_lines("-", utterance)
        return [_as_json(utterance, final=True) if self._format == "json" else utterance.text]

    def _show_under_way(self, utterance: Transcript | None) -> None:
        self._last_text = utterance.text if utterance else ""
        if self._format == "json" and utterance:
            click.echo(_as_json(utterance, final=False))
        elif self._format != "json" and sys.stderr.isatty():
            fitting = shutil.get_terminal_size().columns // 2 - 1  # a character may take two columns
            click.echo(_OVER_THE_LINE + self._last_text[-fitting:], nl=False, err=True)


def _as_json(utterance: Transcript, final: bool) -> str:
    return orjson.dumps({"text": utterance.text, "words": utterance.words, "final": final}).decode()
