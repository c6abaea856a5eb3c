"""Opening audio with libsndfile, without believing the length in its header."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import soundfile as sf

_UNKNOWN_SIZE = 0x7FFF0000  # programs that cannot seek back write this much or more, or 0
_LONGEST_TRAILER_BYTES = 512


class OpenAudio(NamedTuple):
    file: sf.SoundFile
    as_is: bool  # any reader that opens the path gets the same samples
    cut_short: bool  # the header promises more than the file holds


class _Unseekable(sf.SoundFile):
    def seekable(self) -> bool:
        # Otherwise soundfile seeks after every read, which fails at the end of a FLAC file of unknown length.
        return False


class _Tail(io.RawIOBase):
    """A file, seen from an offset on."""

    def __init__(self, file: BinaryIO, offset: int) -> None:
        self._file, self._offset = file, offset
        file.seek(offset)

    def read(self, size: int = -1) -> bytes:
        return self._file.read(size)

    def readinto(self, buffer: bytearray) -> int:  # type: ignore[override]
        block = self._file.read(len(buffer))
        buffer[: len(block)] = block
        return len(block)

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        self._file.seek(position + self._offset if whence == os.SEEK_SET else position, whence)
        return self.tell()

    def tell(self) -> int:
        return self._file.tell() - self._offset


@contextmanager
def open_audio(path: str, offset: int = 0) -> Iterator[OpenAudio]:
    with open(path, "rb") as raw:
        if offset:
            with _Unseekable(_Tail(raw, offset)) as file:
                yield OpenAudio(file, as_is=False, cut_short=False)
            return
        start, declared = _wav_samples(raw)
        surplus = os.fstat(raw.fileno()).st_size - start - declared
        # soundfile takes the name for the format if it ends in .raw, and then demands a rate.
        with _Unseekable(_Tail(raw, 0) if path.lower().endswith(".raw") else os.fsencode(path)) as file:
            if start and sf.check_format("RAW", file.subtype) and _samples_follow(raw, start, declared, surplus):
                layout = (file.samplerate, file.channels, file.subtype, "LITTLE", "RAW")
                with _Unseekable(_Tail(raw, start), "r", *layout) as headerless:
                    yield OpenAudio(headerless, as_is=False, cut_short=False)
            else:
                yield OpenAudio(file, as_is=True, cut_short=bool(start) and surplus < -1 and declared < _UNKNOWN_SIZE)


def _wav_samples(file: BinaryIO) -> tuple[int, int]:
    """Where a WAV file's samples start and how many bytes they claim to take. Zeros for another format."""
    head = file.read(12)
    while head[:4] == b"RIFF" and head[8:] == b"WAVE" and len(chunk := file.read(8)) == 8:
        name, size = struct.unpack("<4sI", chunk)
        if name == b"data":
            return file.tell(), size
        file.seek(size + size % 2, os.SEEK_CUR)
    return 0, 0


def _samples_follow(file: BinaryIO, start: int, declared: int, surplus: int) -> bool:
    """Whether what lies past the declared samples is more of them, rather than tags."""
    if surplus <= (_LONGEST_TRAILER_BYTES if declared else 0):
        return False
    file.seek(start + declared + declared % 2)
    name, size = struct.unpack("<4sI", file.read(8).ljust(8))
    return not (name.startswith(b"ID3") or (all(32 <= byte < 127 for byte in name) and size <= surplus))


def ends_as_declared(file: sf.SoundFile) -> bool:
    """Decode the last sample that the header promises, which costs far less than counting them all."""
    try:
        file.seek(file.frames - 1)
        return len(file.read(1)) == 1
    except sf.SoundFileError:
        return False


def mp3_states_its_length(path: str) -> bool:
    """Without a Xing or Info frame, libsndfile stops at a length that it guessed from the first bit rate."""
    with open(path, "rb") as file:
        head = file.read(10)
        if head.startswith(b"ID3"):
            file.seek(sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:]))), os.SEEK_CUR)
        first_frame = file.read(64)
    return b"Xing" in first_frame or b"Info" in first_frame
