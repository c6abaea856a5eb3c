"""Shar that lhotse itself writes, ways to damage it, and watching what is trained on."""

import itertools
import os
import signal
from functools import partial

import numpy as np
from builders import RATE, wav
from commands import rank_environments, start
from lhotse import CutSet, MonoCut, Recording, SupervisionSegment
from lhotse.shar import SharWriter

QUICK = ("--shar", "true", "--num-epochs", 1, "--max-duration", 8, "--tensorboard", "false")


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


def _watch(folder, stop_at=None):
    """Write down each step's cuts, and leave as on SIGTERM after `stop_at` steps."""
    from recipe_guard.guards.guard import Guard

    step, path = Guard.step, folder / f"steps-{os.environ.get('RANK', 0)}"

    def watched(self, batch):
        with path.open("a") as file:
            print(*(batch or {}).get("cut_ids", ()), file=file)
        if len(path.read_text().splitlines()) == stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, batch)

    Guard.step = watched


def train(data, exp, *flags, world_size=1, stop_at=None, code=0):
    """What rank 0 printed, and the ids that have been trained on in `exp`."""
    exp.mkdir(exist_ok=True)
    command = ("train", "--data-dir", data, "--exp-dir", exp, *QUICK, *flags)
    ranks = [start(*command, env=env, setup=partial(_watch, exp, stop_at)) for env in rank_environments(world_size)]
    done = [rank.wait().expecting(code) for rank in ranks]
    return done[0].err, [name for path in sorted(exp.glob("steps-*")) for name in path.read_text().split()]
