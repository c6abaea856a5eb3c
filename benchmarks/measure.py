"""Timing whole processes, start-up included."""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

# A child starts with its parent's peak memory, so a small process stands between them.
_REPORT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_maxrss, used.ru_utime + used.ru_stime)
"""


class Cost(NamedTuple):
    seconds: float
    peak_mb: float  # of the largest process
    output: str
    cpu_seconds: float = 0.0

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_mb:,.0f} MB"


def _measure(*arguments: object) -> Cost:
    began = time.perf_counter()
    command = [sys.executable, "-c", _REPORT_PEAK, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    *output, used = done.stdout.splitlines()
    peak_kb, cpu_seconds = map(float, used.split())
    return Cost(time.perf_counter() - began, peak_kb / 1024, "\n".join(output), cpu_seconds)


def command(*arguments: object) -> Cost:
    return _measure("-m", "recipe_guard", *arguments)


def call(function: Callable[..., object], *arguments: object) -> Cost:
    """In a fresh process, which gets the arguments as strings."""
    code = f"import sys, {function.__module__} as m; m.{function.__name__}(*sys.argv[1:])"
    return _measure("-c", code, *arguments)
