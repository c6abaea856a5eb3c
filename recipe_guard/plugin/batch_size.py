"""`--max-duration auto` for an icefall recipe."""

import logging
import math
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from recipe_guard.common import sizing
from recipe_guard.common.feasibility import LONG_SECONDS
from recipe_guard.common.history import read_history

log = logging.getLogger(__name__)

_SMALLEST, _LARGEST = 10, 4000  # seconds


def usual_max_duration(seconds: Sequence[float], device_type: str = "cuda") -> int:
    for_enough_steps = sum(seconds) / sizing.FEWEST_STEPS_PER_EPOCH[device_type]
    wanted = max(for_enough_steps, _SMALLEST, *(each for each in seconds if each <= LONG_SECONDS))
    return min(math.ceil(wanted), sizing.USUAL_GPU_BATCH_SECONDS)


def largest_useful_duration(seconds: Sequence[float], epochs: int, world_size: int) -> int:
    for_enough_updates = int(sum(seconds) * epochs / (sizing.FEWEST_UPDATES * world_size))
    return max(usual_max_duration(seconds), min(for_enough_updates, _LARGEST))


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
