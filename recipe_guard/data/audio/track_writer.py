"""Writing decoded audio so that a full disk is noticed, which libsndfile does not see to."""

import errno
import filecmp
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile as sf

from recipe_guard.common.features import SAMPLE_RATE
from recipe_guard.common.files import atomic
from recipe_guard.data.audio.channels import Samples
from recipe_guard.data.audio.libsndfile import ends_as_declared


def _unwritable(path: object) -> OSError:
    # libsndfile does not pass on the system's reason.
    return OSError(errno.ENOSPC, "could not write the decoded audio; the disk may be full", str(path))


@contextmanager
def track_writer(path: Path) -> Iterator[sf.SoundFile]:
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
        if path.exists() and filecmp.cmp(scratch, path, shallow=False):
            shutil.copystat(path, scratch)  # so that nothing made from it counts as stale


def write_samples(writer: sf.SoundFile, samples: Samples) -> None:
    try:
        writer.write(np.ascontiguousarray(samples))
    except (sf.SoundFileError, AssertionError):  # soundfile asserts on a short write
        raise _unwritable(writer.name) from None
