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

from recipe_guard.runtime.processes import exit_with_parent

log = logging.getLogger(__name__)

_TRIES_ALONE = 2  # the first death may have been the operating system's doing
_MOST_DEATHS_IN_A_ROW = 20


@dataclass(frozen=True)
class Failure:
    reason: str


class _Worker:
    def __init__(self, rank: int, start: Callable[[int], None], work: Callable[[list[str]], dict[str, Any]]) -> None:
        # Forked, so that it has the averaged model. The parent has started no CUDA, and no threads but gloo's.
        context = multiprocessing.get_context("fork")
        self.rank = rank
        self.batch: list[str] = []
        self.has_started = False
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
        connection.send(None)  # it has started
        while True:
            connection.send(work(connection.recv()))


def share_out(
    batches: Sequence[list[str]],
    world_size: int,
    start: Callable[[int], None],
    work: Callable[[list[str]], dict[str, Any]],
) -> Iterator[dict[str, Any]]:
    """Yield `work(batch)`, a result by id, until each id has had one result or one `Failure`."""
    queue = _Queue(batches, world_size)
    workers: dict[int, _Worker] = {}
    try:
        while queue.waiting or any(worker.batch for worker in workers.values()):
            for rank in queue.ranks:
                if queue.waiting and not (rank in workers and workers[rank].batch):
                    workers[rank] = workers.get(rank) or _Worker(rank, start, work)
                    workers[rank].give(queue.waiting.popleft())
            busy = [worker for worker in workers.values() if worker.batch]
            ready = wait([worker.connection for worker in busy])
            for worker in (worker for worker in busy if worker.connection in ready):
                try:
                    results = worker.connection.recv()
                except (EOFError, OSError):
                    yield queue.after_death(workers.pop(worker.rank))
                    continue
                worker.has_started = True
                if results is not None:
                    worker.batch, queue.deaths_in_a_row = [], 0
                    yield results
    finally:
        for worker in workers.values():
            worker.batch = []
            worker.end()


class _Queue:
    def __init__(self, batches: Sequence[list[str]], world_size: int) -> None:
        self.waiting, self.ranks = deque(batches), list(range(world_size))
        self.deaths_in_a_row = 0
        self._deaths_alone = Counter[str]()

    def after_death(self, worker: _Worker) -> dict[str, Failure]:
        """Put the worker's utterances back, and return those that are given up."""
        cause, batch, failures = worker.end(), worker.batch, {}
        if worker.has_started:
            log.warning(f"Worker {worker.rank} died ({cause}) with {len(batch)} utterances in hand.")
            self.deaths_in_a_row += 1
            self._deaths_alone.update(batch if len(batch) == 1 else ())
            guilty = [name for name in batch if self._deaths_alone[name] >= _TRIES_ALONE]
            failures = dict.fromkeys(guilty, Failure(f"it kills the worker that decodes it ({cause})"))
            self.waiting.extendleft([name] for name in batch if name not in guilty)
        else:  # its GPU may be full, which is no utterance's doing
            log.warning(f"Worker {worker.rank} could not start ({cause}), and is left out.")
            self.ranks.remove(worker.rank)
            self.waiting.appendleft(batch)
        if not self.ranks or self.deaths_in_a_row >= _MOST_DEATHS_IN_A_ROW:
            untried = Failure(f"workers kept dying ({cause}), so it was given up")
            failures |= {name: untried for rest in self.waiting for name in rest}
            self.waiting.clear()
        return failures
