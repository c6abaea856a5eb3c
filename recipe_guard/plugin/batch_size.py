"""`--max-duration auto` for an icefall recipe."""

import logging
import math
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from recipe_guard.common.feasibility import LONG_SECONDS
from recipe_guard.common.history import read_history

log = logging.getLogger(__name__)

_BATCHES_IN_AN_EPOCH = 50  # at the least
_SMALLEST, _USUAL, _LARGEST = 10, 200, 4000  # seconds
_UPDATES = 10_000  # that a larger batch than the usual must leave: the recipes warm up for 2,000 to 4,000


def usual_max_duration(seconds: Sequence[float]) -> int:
    wanted = max(sum(seconds) / _BATCHES_IN_AN_EPOCH, _SMALLEST, *(each for each in seconds if each <= LONG_SECONDS))
    return min(math.ceil(wanted), _USUAL)


def largest_useful_duration(seconds: Sequence[float], epochs: int, world_size: int) -> int:
    return max(usual_max_duration(seconds), min(int(sum(seconds) * epochs / (_UPDATES * world_size)), _LARGEST))


def measure_max_duration(most: int, folder: Path, command_for: Callable[[int, Path], list[str]]) -> int:
    """A script fixes its sampler before its model is in reach, so a run of its own in `folder` does the OOM scan."""
    from recipe_guard.guards.oom_scan import fitting_duration

    log.info(f"Measuring how much of --max-duration {most} fits in memory.")
    try:
        if code := subprocess.run(command_for(most, folder)).returncode:
            raise SystemExit(max(code, 1))  # the script has said why
        seconds = fitting_duration(read_history(folder).scan, most)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    log.info(f"Using --max-duration {seconds}.")
    return seconds
