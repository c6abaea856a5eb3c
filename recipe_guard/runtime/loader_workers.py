"""The worker processes of a DataLoader."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from recipe_guard.common.errors import RecipeError, first_line
from recipe_guard.runtime.processes import exit_with_parent, usable_cores

_FEWEST_WORKERS, _MOST_WORKERS = 2, 8


def workers_beside_a_gpu(world_size: int = 1) -> int:
    """For each rank. A GPU step that is not held up needs the features of thousands of seconds each second."""
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    return min(max(usable_cores() // ranks_here - 1, _FEWEST_WORKERS), _MOST_WORKERS)


def worker_options(count: int, pin_memory: bool = False) -> dict[str, Any]:
    """For a DataLoader."""
    workers = {"num_workers": count, "multiprocessing_context": "fork" if count else None}
    return workers | {"worker_init_fn": _start_worker, "pin_memory": pin_memory}


@contextmanager
def explain_worker_deaths() -> Iterator[None]:
    """Explain a worker's death, and end the others: they ignore the SIGTERM that Python's exit would wait on."""
    try:
        try:
            yield
        finally:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise for each, at any moment
    except (RuntimeError, OSError, EOFError) as error:
        if str(error).startswith("DataLoader worker"):
            what = first_line(error)
        elif any(frame.name == "rebuild_storage_fd" for frame in traceback.extract_tb(error.__traceback__)):
            what = f"A loader worker failed to hand over its batch ({error!r})"
        else:
            raise
        raise RecipeError(f"{what}. Run again to resume, perhaps with a smaller --num-workers.") from None
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # in case the handler struck before it could be removed
        for worker in multiprocessing.active_children():
            worker.kill()


def unchanged(batch: Any) -> Any:
    return batch


def _start_worker(_: int) -> None:
    # A scheduler signals the whole job. The trainer still needs its workers until it has saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent()
