"""Running jobs on a Dask cluster whose workers see the same files as this process."""

import concurrent.futures
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from recipe_guard.common.errors import RecipeError, UsageError, first_line
from recipe_guard.common.version import __version__

log = logging.getLogger(__name__)

Job = TypeVar("Job")
Result = TypeVar("Result")

_CONNECT_SECONDS = 10
_POLL_SECONDS = 5
_MOST_SECONDS_WITHOUT_WORKERS = 1800  # they may be waiting in a batch queue
_JOBS_PER_THREAD = 4  # submitted at a time: enough to keep it busy, without the scheduler holding the corpus
_FEWEST_JOBS_AHEAD = 64
_RUN_AGAIN = "Finished work is kept: run again."


@dataclass(frozen=True)
class Cluster:
    address: str  # of the scheduler
    shared_folder: Path  # absolute

    def run(self, function: Callable[[Job], Result], jobs: Sequence[Job], title: str) -> Iterator[tuple[Job, Result]]:
        """Yield each job with its result, as it finishes. Dask gives a dead worker's jobs to the others."""
        with self._connect() as client:
            from distributed import KilledWorker

            executor, waiting = client.get_executor(pure=False), iter(jobs)
            running: dict[concurrent.futures.Future[Result], Job] = {}
            try:
                for threads in self._threads(client):
                    ahead = max(_JOBS_PER_THREAD * threads, _FEWEST_JOBS_AHEAD)
                    for job in itertools.islice(waiting, max(ahead - len(running), 0)):
                        # As one callable, or Dask would search the job for keys of its own.
                        task = partial(_run_on_worker, function, job, self.shared_folder, __version__)
                        running[executor.submit(task)] = job
                    if not running:
                        return
                    done, _ = concurrent.futures.wait(running, _POLL_SECONDS, concurrent.futures.FIRST_COMPLETED)
                    for future in done:
                        yield running.pop(future), future.result()
            except KilledWorker:
                raise RecipeError(
                    f"{title}: one job killed several Dask workers, most likely for want of memory. {_RUN_AGAIN}"
                ) from None
            except concurrent.futures.CancelledError:
                raise self._lost_contact() from None
            except ImportError as error:
                raise RecipeError(f"A Dask worker cannot run the job ({error}). Install recipe_guard there.") from None

    def _connect(self) -> Any:
        try:
            from distributed import Client
        except ImportError:
            raise UsageError("--executor needs Dask: pip install distributed") from None
        for name in ("", ".client", ".batched"):  # these log tracebacks of what they also raise
            logging.getLogger(f"distributed{name}").setLevel(logging.CRITICAL)
        try:
            return Client(self.address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except ValueError as error:
            raise UsageError(f"--executor {self.address} is not like tcp://HOST:8786 ({first_line(error)}).") from None
        except OSError:
            raise RecipeError(f"No Dask scheduler answers at {self.address}. Start it, or fix --executor.") from None

    def _threads(self, client: Any) -> Iterator[int]:
        """How many the workers have, again and again, for as long as there is hope of any."""
        last_seen, has_warned = time.monotonic(), False
        while True:
            try:
                threads = sum(client.nthreads().values()) if client.status == "running" else None
            except OSError:
                threads = None
            if threads is None:
                raise self._lost_contact()
            now = time.monotonic()
            if threads:
                last_seen, has_warned = now, False
            elif not has_warned:
                log.warning(f"{self.address} has no workers. Waiting for some to join.")
                has_warned = True
            elif now - last_seen > _MOST_SECONDS_WITHOUT_WORKERS:
                raise RecipeError(f"{self.address} has had no workers for {now - last_seen:.0f} s. {_RUN_AGAIN}")
            while time.monotonic() - now < _POLL_SECONDS:
                yield threads

    def _lost_contact(self) -> RecipeError:
        return RecipeError(f"The Dask scheduler at {self.address} is gone, or cancelled the jobs. {_RUN_AGAIN}")


def _run_on_worker(function: Callable[[Job], Result], job: Job, shared_folder: Path, version: str) -> Result:
    """A worker that is set up wrongly must stop the stage, or the recordings would get the blame."""
    if version != __version__:
        raise RecipeError(f"A Dask worker has recipe_guard {__version__}. Install {version} there.")
    if not shared_folder.is_dir():
        raise RecipeError(f"A Dask worker cannot see {shared_folder}. Mount it, and the audio, at the same paths.")
    return function(job)
