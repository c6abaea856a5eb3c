"""Starting ranks, and giving each its device."""

import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from recipe_guard.common.errors import RecipeError, UsageError, first_line
from recipe_guard.runtime.gloo_interface import connecting_over_gloo
from recipe_guard.runtime.processes import exit_with_parent, usable_cores
from recipe_guard.runtime.ranks import Ranks


def is_a_rank() -> bool:
    """Whether torchrun started this process."""
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def local_rank() -> int:
    """Among the ranks of this machine."""
    return int(os.environ["LOCAL_RANK"]) if is_a_rank() else 0


def launch(world_size: int, arguments: Sequence[str]) -> None:
    """Run `recipe-guard ARGUMENTS` on each of `world_size` ranks of this machine, through torchrun's launcher."""
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    from recipe_guard.runtime.torchrun import supervising_ranks

    if 0 < torch.cuda.device_count() < world_size:
        raise UsageError(f"--world-size {world_size} needs as many GPUs, and there are {torch.cuda.device_count()}.")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // world_size)))
    # Not through torchrun's own arguments, which torch 1.13 cannot parse on Python 3.11.
    place: dict[str, Any] = {
        "rdzv_backend": "static",
        "rdzv_endpoint": f"127.0.0.1:{port}",
        "rdzv_configs": {"rank": 0},
    }
    with supervising_ranks():
        config = LaunchConfig(1, 1, world_size, run_id="recipe-guard", max_restarts=0, monitor_interval=0.2, **place)
        elastic_launch(config, sys.executable)("-P", "-m", "recipe_guard", *arguments)


@contextmanager
def process_group(backend: str, patience: timedelta | None = None) -> Iterator[None]:
    """Join the other ranks, if torchrun started this process. `patience` is how long to wait for a slow one."""
    if not is_a_rank():
        yield
        return
    exit_with_parent()
    timeout: dict[str, Any] = {"timeout": patience} if patience else {}
    try:
        with connecting_over_gloo():
            dist.init_process_group(backend, **timeout)
    except (RuntimeError, TimeoutError) as error:
        meeting_place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise RecipeError(
            f"Rank {os.environ['RANK']} could not join the others at {meeting_place}: {first_line(error)}\n"
            "Check that every node has started, and can reach that address."
        ) from None
    yield
    dist.destroy_process_group()


def require_same(ranks: Ranks, what: str, value: object) -> None:
    """Ranks on several machines that start from different files would drift apart, or wait for ever."""
    values = ranks.gather(value)
    if others := [rank for rank, other in enumerate(values) if other != values[0]]:
        raise RecipeError(f"Ranks 0 and {others[0]} have different {what}. Give every node the same files and flags.")
