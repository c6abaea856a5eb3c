"""Worker processes that may die without costing more than the utterance that killed them."""

import logging
import multiprocessing
import signal
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from recipe_guard.processes import exit_with_parent

log = logging.getLogger(__name__)

_TRIES_ALONE = 2  # the first death may have been the operating system's doing
_MOST_DEATHS_IN_A_ROW = 20


@dataclass(frozen=True)
class Failure:
    reason: str


class _Worker:
    def __init__(self, rank: int, start: Callable[[int], None], work: Callable[[list[str]], dict[str, Any]]) -> None:
        # Forked, so that it has the averaged model. The parent has started no threads and no CUDA.
        context = multiprocessing.get_context("fork")
        self.rank = rank
        self.batch: list[str] = []
        self.connection, own_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(own_end, rank, start, work), daemon=True)
        self._process.start()
        own_end.close()

    def give(self, batch: list[str]) -> None:
        self.batch = batch
        with suppress(ConnectionError):  # its death shows when the answer is read
            self.connection.send(batch)

    def end(self) -> str:
        """How the process ended."""
        self._process.join(timeout=0.5 if self.batch else 0)
        self._process.kill()
        self._process.join()
        self.connection.close()
        status = self._process.exitcode or 0
        return signal.Signals(-status).name if status < 0 else f"exit status {status}"


def _serve(
    connection: Connection, rank: int, start: Callable[[int], None], work: Callable[[list[str]], dict[str, Any]]
) -> None:
    exit_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    start(rank)
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(work(connection.recv()))


def share_out(
    batches: Sequence[list[str]],
    world_size: int,
    start: Callable[[int], None],
    work: Callable[[list[str]], dict[str, Any]],
) -> Iterator[dict[str, Any]]:
    """Yield `work(batch)`, a result by id, until each id has had one result or one `Failure`."""
    waiting, deaths, deaths_in_a_row = deque(batches), Counter[str](), 0
    workers: dict[int, _Worker] = {}
    try:
        while waiting or any(worker.batch for worker in workers.values()):
            for rank in range(world_size):
                if waiting and not (rank in workers and workers[rank].batch):
                    workers[rank] = workers.get(rank) or _Worker(rank, start, work)
                    workers[rank].give(waiting.popleft())
            busy = {worker.connection: worker for worker in workers.values() if worker.batch}
            ready = wait(list(busy))
            for worker in (worker for connection, worker in busy.items() if connection in ready):
                try:
                    results = worker.connection.recv()
                except (EOFError, OSError):
                    cause, batch = workers.pop(worker.rank).end(), worker.batch
                    log.warning(f"Worker {worker.rank} died ({cause}) with {len(batch)} utterances in hand.")
                    deaths_in_a_row += 1
                    deaths.update(batch if len(batch) == 1 else ())
                    guilty = [name for name in batch if deaths[name] >= _TRIES_ALONE]
                    waiting.extendleft([name] for name in batch if name not in guilty)
                    results = dict.fromkeys(guilty, Failure(f"it kills the worker that decodes it ({cause})"))
                    if deaths_in_a_row >= _MOST_DEATHS_IN_A_ROW:
                        untried = Failure(f"{deaths_in_a_row} workers in a row died ({cause}), so it was not tried")
                        results |= {name: untried for rest in waiting for name in rest}
                        waiting.clear()
                else:
                    worker.batch, deaths_in_a_row = [], 0
                yield results
    finally:
        for worker in workers.values():
            worker.batch = []
            worker.end()
