"""Finding and opening the audio in a file, without believing its header.

A file may be an archive, or several files joined with `cat`. Decoders stop at the end of the first, and say nothing.
"""

import io
import itertools
import math
import mmap
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import soundfile as sf

_SIGNATURES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"RIFF....WAVE",
        rb"fLaC[\0\x80]\0\0\x22",
        rb"OggS\0\x02\0{8}",
        rb"NIST_1A\n",
        rb"FORM....AIF[FC]",
        rb"RF64\xff{4}WAVE",
        rb"riff\x2e\x91\xcf\x11",  # Wave64
        rb"caff\0\x01\0\0desc",
        rb"\.snd\0\0\0.{5}\0\0\0",
        rb"\0\0\0[\x10-\x40]ftyp[ -~]{4}",  # MP4
        rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81\x01",  # Matroska and WebM
    )
]
_OGG_FIRST_PAGE_BYTES = 160  # first pages closer than this open streams that play together, as in a video
_ESPNET_ENTRY = b"AUDIO"  # then the size of the length, the length, and a whole audio file

_MP3_HEADER = re.compile(rb"ID3[\x02-\x04]\0.[\0-\x7f]{4}|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]..", re.DOTALL)  # layer III
_SUMMARY = re.compile(rb"(?:Xing|Info)\0\0\0(.)(....)", re.DOTALL)
_SUMMARY_BYTES = 52  # a frame's header and side information, and then the summary's own start
_KBITS_MPEG1 = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_KBITS_MPEG2 = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_RATES_MPEG1 = (44100, 48000, 32000, 0)
_RATE_DIVISORS = {3: 1, 2: 2, 0: 4}  # by version: MPEG 1, 2 and 2.5
_FEWEST_FRAMES = 4  # of a stream without a summary. Fewer are padding, or chance in a tag

HARMLESS_SECONDS = 0.05  # no word is so short, and some writers count their header among the samples
HEADERLESS_SUFFIXES = (
    *(".raw", ".pcm", ".au", ".snd", ".vox", ".vox6", ".vox8", ".gsm"),
    *(".ul", ".al", ".sb", ".sw", ".ub", ".uw"),  # ffmpeg's
)

_GSM_FRAME_BYTES = 33
_UNKNOWN_SIZE = 0x7F000000  # programs that cannot seek back write this much or more, or 0
_UNKNOWN_FRAMES = 2**63 - 1
_LONGEST_TRAILER_BYTES = 512
_SPHERE_HEADER_BYTES = 1024
_SPHERE_FRAMES = re.compile(rb"sample_count -i ([0-9]+)")
# libsndfile shortens AIFF, AU, Wave64 and RF64 to what is there, and says so only in its log.
_LOGGED_SIZES = re.compile(r"(?:SSND|Data Size|riff|Riff size) *: ([0-9]+) \(should be ([0-9]+)\)")
_OGG_HEADER_BYTES, _LONGEST_OGG_PAGE_BYTES, _OGG_LAST_PAGE = 27, 1 << 16, 0x04


class Part(NamedTuple):
    """The bytes of a file that hold one container."""

    path: str
    start: int
    end: int
    is_whole_file: bool = False
    unstated_seconds: float = 0.0  # counted, for an MP3 stream that does not state its length
    breaks_off: bool = False  # known only of an MP3 stream


def has_header(head: bytes) -> bool:
    """Whether these first bytes open a container or an MP3 stream."""
    return any(signature.match(head) for signature in (*_SIGNATURES, _MP3_HEADER))


def find_parts(path: str, offset: int = 0) -> list[Part]:
    if offset >= (size := os.path.getsize(path)):
        return [Part(path, size, size, is_whole_file=not offset)]
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[offset : offset + len(_ESPNET_ENTRY)] == _ESPNET_ENTRY:
            width = int.from_bytes(data[offset + 5 : offset + 6])
            start = min(offset + 6 + width, size)
            return _split(path, data, start, min(start + int.from_bytes(data[offset + 6 : start], "little"), size))
        if offset:  # in a Kaldi archive, what follows belongs to other utterances
            return [Part(path, offset, next(_later_starts(data, offset, size), size))]
        parts = _split(path, data, 0, size)
    return parts if len(parts) > 1 else [parts[0]._replace(is_whole_file=True)]


def _split(path: str, data: mmap.mmap, start: int, end: int) -> list[Part]:
    audio = _after_tag(data, start)
    streams = _mp3_streams(data, audio, end) if _MP3_HEADER.match(data, audio, audio + 10) else []
    later = [stream.start for stream in streams[1:]] if streams else _later_starts(data, audio, end)
    parts = [Part(path, *span) for span in itertools.pairwise([start, *later, end])]
    for number, stream in enumerate(streams):
        unstated = 0.0 if stream.states_length else stream.seconds
        parts[number] = parts[number]._replace(unstated_seconds=unstated, breaks_off=stream.breaks_off)
    return parts


def _later_starts(data: mmap.mmap, start: int, end: int) -> Iterator[int]:
    """Where further containers of the first one's kind begin."""
    signature = next((signature for signature in _SIGNATURES if signature.match(data, start, end)), None)
    magic, position = data[start : start + 4], start + 1
    if magic == b"RIFF":  # a size that can be true spares reading the samples
        declared_end = start + 8 + int.from_bytes(data[start + 4 : start + 8], "little")
        position = declared_end if declared_end <= end else position
    previous = start
    while signature and (found := signature.search(data, position, end)):
        at = found.start()
        if magic != b"OggS" or at - previous > _OGG_FIRST_PAGE_BYTES:
            yield at
        previous, position = at, at + 1


class _Mp3Stream(NamedTuple):
    start: int
    seconds: float
    states_length: bool  # in a Xing or Info frame. Without one, libsndfile stops at a length that it guessed
    breaks_off: bool  # inside a frame, and before that length


def _after_tag(data: mmap.mmap, start: int) -> int:
    """Where the audio begins, if an ID3 tag stands at `start`."""
    head = data[start : start + 10]
    if not head.startswith(b"ID3"):
        return start
    return start + 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))


def _mp3_streams(data: mmap.mmap, start: int, end: int) -> list[_Mp3Stream]:
    """One for each file that was joined. Only hopping from frame to frame tells all that an MP3 file holds."""
    starts, lengths, counts, stated = list[int](), list[float](), list[int](), list[int]()
    reached = start
    for position, size, seconds in _mp3_frames(data, start, end):
        reached = position + size
        summary = _SUMMARY.search(data, position, position + _SUMMARY_BYTES)
        if summary or not starts or 0 < stated[-1] < counts[-1]:  # the summary does not count its own frame
            starts.append(position)
            lengths.append(0.0)
            counts.append(0)
            stated.append(int.from_bytes(summary[2]) if summary and summary[1][0] & 1 else 0)
        lengths[-1] += seconds
        counts[-1] += 1
    found = zip(starts, lengths, counts, stated, strict=True)
    return [
        _Mp3Stream(at, seconds, told > 0, breaks_off=count < told and at == starts[-1] and reached > end)
        for at, seconds, count, told in found
        if told or count >= _FEWEST_FRAMES
    ]


def _mp3_frames(data: mmap.mmap, position: int, end: int) -> Iterator[tuple[int, int, float]]:
    """The offset, the bytes and the seconds of each."""
    while header := _MP3_HEADER.search(data, position, end):
        at, (first, second, third) = header.start(), header[0][:3]
        if first != 0xFF:
            position = _after_tag(data, at)
            continue
        version = second >> 3 & 3
        kbits, samples = (_KBITS_MPEG1[third >> 4], 1152) if version == 3 else (_KBITS_MPEG2[third >> 4], 576)
        rate = _RATES_MPEG1[third >> 2 & 3] // _RATE_DIVISORS[version]
        size = samples * kbits * 125 // rate + (third >> 1 & 1) if kbits and rate else 0
        # After other bytes, such as a picture, it takes two headers in a row to be sure.
        if size and (at == position or _MP3_HEADER.match(data, at + size, end)):
            yield at, size, samples / rate
            position = at + size
        else:
            position = at + 1


class OpenAudio(NamedTuple):
    file: sf.SoundFile
    as_is: bool  # any reader that opens the path gets the same samples
    promised_frames: float  # by the header. 0 if it does not say, and infinite if it says only that there are more
    has_gap: bool = False  # if it holds fewer frames than that, they are not known to be missing from its end


class _Unseekable(sf.SoundFile):
    def seekable(self) -> bool:
        # Otherwise soundfile seeks after every read, which fails at the end of a FLAC file of unknown length.
        return False


class _Slice(io.RawIOBase):
    """Some bytes of a file, seen as a file."""

    def __init__(self, descriptor: int, start: int, end: int) -> None:
        self._descriptor, self._start, self.size, self._position = descriptor, start, end - start, 0

    def read(self, size: int = -1) -> bytes:
        left = max(self.size - self._position, 0)
        block = os.pread(self._descriptor, left if size < 0 else min(size, left), self._start + self._position)
        self._position += len(block)
        return block

    def readinto(self, buffer: bytearray) -> int:  # type: ignore[override]
        block = self.read(len(buffer))
        buffer[: len(block)] = block
        return len(block)

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        self._position = max(origin + position, 0)
        return self._position

    def tell(self) -> int:
        return self._position


@contextmanager
def open_audio(part: Part) -> Iterator[OpenAudio]:
    with open(part.path, "rb", buffering=0) as whole:

        def view(skip: int = 0) -> _Slice:
            return _Slice(whole.fileno(), part.start + skip, part.end)

        start, declared = wav_samples(view())
        held = part.end - part.start - start
        # Without a header, libsndfile goes by these names and guesses a rate. Frames of GSM have a mark and one rate.
        is_gsm = part.path.lower().endswith(".gsm") and view().read(1) >= b"\xd0" and part.end % _GSM_FRAME_BYTES == 0
        by_name = part.is_whole_file and (is_gsm or not part.path.lower().endswith(HEADERLESS_SUFFIXES))
        with _Unseekable(os.fsencode(part.path) if by_name else view()) as file:
            if start and sf.check_format("RAW", file.subtype) and _samples_follow(view(start), declared):
                layout = (file.samplerate, file.channels, file.subtype, "LITTLE", "RAW")
                with _Unseekable(view(start), "r", *layout) as headerless:
                    yield OpenAudio(headerless, as_is=False, promised_frames=0)
            elif start:
                yield OpenAudio(file, part.is_whole_file, _scaled(file.frames, declared, held))
            else:
                promised = _promised_frames(file, view())
                # Decoders of these pass over damage, and go on after it.
                has_gap = file.format in ("MP3", "OGG") and promised < math.inf and not part.breaks_off
                yield OpenAudio(file, part.is_whole_file, promised, has_gap)


def is_cut_short(part: Part) -> bool:
    """As far as its header and its end tell, without decoding it."""
    with suppress(sf.SoundFileError), open_audio(part) as (file, _, promised, _):
        return (
            part.breaks_off
            or promised > file.frames + HARMLESS_SECONDS * file.samplerate
            or (file.format == "FLAC" and promised > 0 and not ends_as_declared(file))
        )
    return False


def wav_samples(file: io.RawIOBase | io.BytesIO) -> tuple[int, int]:
    """Where a WAV file's samples start and how many bytes they claim to take. Zeros for another format."""
    head = file.read(12)
    while head[:4] == b"RIFF" and head[8:] == b"WAVE" and len(chunk := file.read(8)) == 8:
        name, size = struct.unpack("<4sI", chunk)
        if name == b"data":
            return file.tell(), size
        file.seek(size + size % 2, os.SEEK_CUR)
    return 0, 0


def _samples_follow(samples: _Slice, declared: int) -> bool:
    """Whether what lies past the declared samples is more of them, rather than tags."""
    surplus = samples.size - declared
    if surplus <= (_LONGEST_TRAILER_BYTES if declared else 0):
        return False
    samples.seek(declared + declared % 2)
    name, size = struct.unpack("<4sI", samples.read(8).ljust(8))
    return not (name.startswith(b"ID3") or (all(32 <= byte < 127 for byte in name) and size <= surplus))


def _promised_frames(file: sf.SoundFile, raw: _Slice) -> float:
    if file.format == "NIST":
        count = _SPHERE_FRAMES.search(raw.read(_SPHERE_HEADER_BYTES))
        return int(count[1]) if count else 0
    if file.format == "OGG" and not _has_last_ogg_page(raw):
        return math.inf
    if sizes := _LOGGED_SIZES.search(file.extra_info):
        return _scaled(file.frames, int(sizes[1]), int(sizes[2]))
    return file.frames if file.format in ("FLAC", "MP3", "OGG") and file.frames < _UNKNOWN_FRAMES else 0


def _has_last_ogg_page(raw: _Slice) -> bool:
    raw.seek(-_LONGEST_OGG_PAGE_BYTES, os.SEEK_END)
    tail = raw.read()
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < _OGG_HEADER_BYTES or not page[5] & _OGG_LAST_PAGE:
        return False
    body = _OGG_HEADER_BYTES + page[_OGG_HEADER_BYTES - 1]  # after the sizes of its segments
    return len(page) >= body + sum(page[_OGG_HEADER_BYTES:body])


def _scaled(frames: int, declared_bytes: int, held_bytes: int) -> float:
    return frames * declared_bytes / held_bytes if 1 < held_bytes + 1 < declared_bytes < _UNKNOWN_SIZE else 0


def ends_as_declared(file: sf.SoundFile) -> bool:
    """Decode the last sample that the header promises, which costs far less than counting them all."""
    try:
        file.seek(file.frames - 1)
        return len(file.read(1)) == 1
    except sf.SoundFileError:
        return False
