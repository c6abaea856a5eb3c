"""Running the product as a user does."""

import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import click

from recipe_guard.cli import cli, main

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
_OPTIONS = [each for command in cli.commands.values() for each in command.params if isinstance(each, click.Option)]
ONE_VALUE_FLAGS = {each.opts[0] for each in _OPTIONS} - {each.opts[0] for each in _OPTIONS if each.multiple}

# Each command gets a process of its own, forked from one that has already spent the seconds of importing.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *("torch", "torch._dynamo", "torch.utils.tensorboard", "lhotse", "lhotse.dataset", "scipy.signal", "pytest"),
        *("numba", "numba.cpython.charseq", "numba.cpython.listobj", "numba.cpython.setobj", "numba.np.linalg"),
        *("numba.np.arraymath", "numba.typed", "onnx", "hypothesis", "recipe_guard.cli"),
    ]
)


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    def expecting(self, code, traceback=False):
        assert code is None or self.code == code, self.text
        # torchrun logs one of its own, and still exits 0, if node 0's launcher happens to leave first.
        of_torchrun = self.text.count("Error waiting on exit barrier")
        assert traceback or self.text.count("Traceback") <= of_torchrun, self.text
        return self


def _child(target, arguments, cwd, environment, folder):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_APPEND), descriptor)
    try:
        target(*arguments)
    except Exception:
        traceback.print_exc()
        sys.exit(1)


def _command(arguments, setup):
    if setup:
        setup()
    sys.argv = ["recipe-guard", *arguments]
    main()


class Process:
    def __init__(self, target, *arguments, cwd=None, env=None):
        self._folder = tempfile.TemporaryDirectory()
        for name in ("out", "err"):
            Path(self._folder.name, name).touch()
        place = (cwd or self._folder.name, os.environ | (env or {}), self._folder.name)
        self.process = CONTEXT.Process(target=_child, args=(target, arguments, *place))
        self.process.start()

    def read(self, name):
        return Path(self._folder.name, name).read_text("utf-8", "replace")

    def wait(self, timeout=400):
        self.process.join(timeout)
        if self.process.is_alive():
            self.process.kill()
            raise AssertionError(f"It hangs:\n{self.read('err')}")
        return Done(self.process.exitcode, self.read("out"), self.read("err"))


def overridden(arguments):
    """A test may follow its usual flags with other values for some. The product refuses that, so keep the last."""
    words = [str(argument) for argument in arguments]
    ours = next((n for n, word in enumerate(words) if word == "--" or word.endswith(".py")), len(words))
    earlier = {n for n in range(ours) if words[n] in ONE_VALUE_FLAGS and words[n] in words[n + 1 : ours]}
    return [word for n, word in enumerate(words) if earlier.isdisjoint((n, n - 1))]


def start(*arguments, setup=None, **place):
    """`setup` runs in the command's process first, to plant a fault there."""
    return Process(_command, overridden(arguments), setup, **place)


def run(*arguments, code=0, traceback=False, **options):
    return start(*arguments, **options).wait().expecting(code, traceback)


def prepare(data, *import_flags, stages=("fbank", "bpe", "limits"), max_rejected=1, **options):
    """Returns all that the stages printed."""
    common = ("--data-dir", data, "--max-rejected", max_rejected)
    done = [run("import", *import_flags, *common, **options), *(run(stage, *common, **options) for stage in stages)]
    return "".join(step.text for step in done)


def script(name, *arguments, cwd, code=0, env=None):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | (env or {})
    command = [ROOT / name, *overridden(arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, encoding="utf-8", timeout=900)
    return Done(done.returncode, done.stdout, done.stderr).expecting(code)


def rank_environments(world_size):
    """What torchrun would set, for ranks that a test starts itself."""
    if world_size == 1:
        return [{}]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(world_size)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world_size)]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def has_ended(pid):
    """A zombie has too."""
    try:
        return not Path(f"/proc/{pid}/cmdline").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return True
