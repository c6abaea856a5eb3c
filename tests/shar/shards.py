"""Shar that lhotse itself writes, and ways to damage it."""

import itertools
import os

import numpy as np
from builders import RATE, wav
from lhotse import CutSet, MonoCut, Recording, SupervisionSegment
from lhotse.shar import SharWriter


def write_shar(folder, cuts, sizes, **fields):
    """A shard of each size."""
    folder.mkdir(parents=True, exist_ok=True)
    cuts = iter(cuts)
    for number, size in enumerate(sizes):
        with SharWriter(folder, fields, None, warn_unused_fields=False, shard_suffix=f".{number:06d}") as writer:
            for cut in itertools.islice(cuts, size):
                writer.write(cut)
    return folder


def tones(folder, count):
    """Cuts of 0.1 to 0.5 s, whose label says whether their pitch is high."""

    def cut(number):
        name, label, samples = f"tone-{number:03d}", number % 2, 1600 + 160 * (number * 7 % 41)
        path = wav(folder / f"{name}.wav", 0.3 * np.sin(np.arange(samples) * (0.1, 1.0)[label]))
        supervision = SupervisionSegment(name, name, 0, samples / RATE, custom={"label": label})
        return MonoCut(name, 0, samples / RATE, 0, [supervision], recording=Recording.from_file(path))

    return CutSet([cut(number) for number in range(count)])


def truncate(path, share=0.5):
    os.truncate(path, int(path.stat().st_size * share))


def swap(first, second):
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])


def ids_in(manifest):
    return [cut.id for cut in CutSet.from_file(manifest)]
