"""Running something that may crash or hang, and saying how it went."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from recipe_guard.common.files import Json
from recipe_guard.doctor import probes

_TIMEOUT_SECONDS = 180  # a first import from a network disk is slow
_LONGEST_COMPLAINT = 300


@dataclass(frozen=True)
class Trial:
    failure: str = ""  # reads on from the name of what was tried
    output: bytes = b""
    facts: Json = field(default_factory=dict)

    @property
    def missing(self) -> str:
        """The top-level module whose absence was the failure, if that it was."""
        return str(self.facts.get("missing") or "").partition(".")[0]


def try_program(argv: Sequence[str], environment: Mapping[str, str] | None = None) -> Trial:
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS, env=environment
        )
    except subprocess.TimeoutExpired as error:
        return Trial(f"gave no answer in {_TIMEOUT_SECONDS} s", error.stdout or b"")
    except OSError as error:
        return Trial(f"does not start: {error.strerror}")
    if done.returncode == 0:
        return Trial(output=done.stdout)
    how = f"exits with code {done.returncode}"
    if done.returncode < 0:
        how = f"kills the process ({signal.strsignal(-done.returncode)})"
    last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return Trial(f"{how}: {one_line(last_words)}" if last_words else how, done.stdout)


def try_probe(name: str, search_first: str = "") -> Trial:
    search_path = os.pathsep.join(filter(None, [search_first, os.environ.get("PYTHONPATH")]))
    # -B keeps bytecode out of the user's icefall, and -P keeps the probe's own folder off the path.
    trial = try_program([sys.executable, "-B", "-P", probes.__file__, name], os.environ | {"PYTHONPATH": search_path})
    facts: Json = {}
    for line in trial.output.decode(errors="replace").splitlines():
        if line.startswith(probes.MARK):
            facts |= json.loads(line.removeprefix(probes.MARK))
    if "error" in facts:
        return Trial(f"fails with {one_line(facts['error'])}", facts=facts)
    return Trial(trial.failure or ("" if "finished" in facts else "ends the process"), facts=facts)


def one_line(text: str) -> str:
    text = " ".join(text.split()).rstrip(".")
    return text if len(text) <= _LONGEST_COMPLAINT else f"{text[:_LONGEST_COMPLAINT]}.."
