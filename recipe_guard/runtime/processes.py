"""Worker processes that do not outlive their parent."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from typing import TypeVar

from recipe_guard.common.console import progress
from recipe_guard.common.errors import RecipeError
from recipe_guard.runtime.cluster import Cluster

Job = TypeVar("Job")
Result = TypeVar("Result")
Workers = int | Cluster  # so many processes on this machine, or those of a Dask cluster

_groups: set[int] = set()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def ended_with_this_process(group: int) -> Iterator[None]:
    """A process group of its own gets no Ctrl-C, and would outlive a worker."""
    _groups.add(group)
    try:
        yield
    finally:
        _groups.discard(group)


def _exit(*_: object) -> None:
    for group in list(_groups):
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
    os._exit(1)


def exit_with_parent() -> None:
    """After a `kill -9` of the parent, a worker that carried on would fight the next run for its files."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        _exit()

    threading.Thread(target=watch, daemon=True).start()


def _start_worker() -> None:
    exit_with_parent()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _exit)


def run_jobs(
    function: Callable[[Job], Result], jobs: Sequence[Job], workers: Workers, title: str
) -> Iterator[tuple[Job, Result]]:
    """Yield each job with its result, as it finishes."""
    if not jobs:
        return
    if isinstance(workers, Cluster):
        yield from progress(workers.run(function, jobs, title), title, len(jobs))
        return
    # Forking spares each worker the seconds that importing torch takes.
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(min(workers, len(jobs)), context, _start_worker)
    try:
        futures = {pool.submit(function, job): job for job in jobs}
        for future in progress(as_completed(futures), title, len(jobs)):
            yield futures.pop(future), future.result()
    except BrokenProcessPool:
        raise RecipeError(
            f"{title}: a worker process died, most likely for want of memory. "
            "Finished work is kept: run again with a smaller --nj."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
