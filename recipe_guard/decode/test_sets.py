"""Decoding a prepared set, shared out among the ranks and their workers, so that a killed run carries on."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lhotse.cut.set import deserialize_cut
from torch import Tensor

from recipe_guard.common.console import plural, progress
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.faults import Unusable
from recipe_guard.common.files import Json, digest
from recipe_guard.common.journal import Journal
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.layout import DataDir
from recipe_guard.data.overlap import shared_audio
from recipe_guard.decode.decoder import Decoder
from recipe_guard.loading.buckets import longest_first
from recipe_guard.runtime import activity
from recipe_guard.runtime.failures import describe, in_halves
from recipe_guard.runtime.processes import Pool
from recipe_guard.runtime.ranks import Ranks, local_rank, require_same
from recipe_guard.runtime.watchdog import WatchOptions
from recipe_guard.scoring.coverage import Coverage

log = logging.getLogger(__name__)


def leave_threads_to_workers() -> int:
    """How many there were. Call this before loading a model: OpenMP's threads do not survive the fork of a worker."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    return threads


@dataclass(frozen=True)
class Failure:
    reason: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        return cls(f"it {error.detail}" if isinstance(error, Unusable) else describe(error))


@dataclass(frozen=True)
class Workers:
    decoder: Decoder
    ranks: Ranks
    count: int  # on this rank
    threads: int  # of each
    stall_timeout: float | None = None
    max_restarts: int = WatchOptions.max_restarts

    def own_batches(self, table: CutTable, rows: Sequence[int]) -> list[list[int]]:
        """This rank's. Longest first, so that the workers finish together."""
        share = sum(table.seconds[row] for row in rows) / (self.count * self.ranks.world_size)
        batches = longest_first(rows, table.seconds, min(self.decoder.options.batch_seconds, share))
        return list(batches)[self.ranks.rank :: self.ranks.world_size]

    def run(
        self,
        table: CutTable,
        batches: Sequence[list[int]],
        work: Callable[[dict[str, Tensor]], list[Any]],
        features_of: Callable[[Json], Tensor] | None = None,
    ) -> Iterator[tuple[str, Any]]:
        """Each id, with what `work` makes of its features or a `Failure`. A batch that fails is halved."""
        model, rows = self.decoder.model, {table.ids[row]: row for batch in batches for row in batch}
        load = features_of or (lambda cut: model.front_end.of_cut(deserialize_cut(cut)))

        def start(number: int) -> None:
            torch.set_num_threads(self.threads)
            model.move_to_device(local_rank() + number)

        def attempt(names: Sequence[str]) -> dict[str, Any]:
            features = {name: load(table.cut(rows[name])) for name in names}
            with activity.doing(activity.COMPUTING, names):
                return dict(zip(names, work(features), strict=True))

        def serve(names: list[str]) -> dict[str, Any]:
            results: dict[str, Any] = {}
            # Each halving of a batch that hangs would cost another timeout.
            has_lost_a_worker = any(list(each.stuck_ids) == names for each in activity.incidents)
            for part in ([name] for name in names) if has_lost_a_worker else [names]:
                for tried, found in in_halves(attempt, part):
                    results |= {tried[0]: Failure.of(found)} if isinstance(found, Exception) else found
            return results

        jobs, done = [[table.ids[row] for row in batch] for batch in batches], set[str]()
        pool = Pool(self.count, self.stall_timeout, start, self.max_restarts)
        try:
            for names, results in pool.run(serve, jobs, "Decoding"):
                done.update(names)
                yield from results.items()
        except RecipeError as error:  # the other ranks wait for this one's results
            yield from ((name, Failure(f"it was given up. {error}")) for name in rows if name not in done)

    def merged(self, own: dict[str, Any]) -> dict[str, Any]:
        """With those of the other ranks."""
        return {name: value for theirs in self.ranks.gather(own) for name, value in theirs.items()}


def leaks_of(data: DataDir, split: str, training_data: DataDir | None) -> list[str]:
    """The ways in which a set has shaped the model, as clauses for `Coverage.leaks`."""
    uses = {"train": "trained on", "dev": "in the dev set, which guided training and chose the epochs to average"}
    counts = {other: len(shared_audio(data, split, training_data, other)) for other in uses} if training_data else {}
    return [f"the audio of {plural(count, 'utterance')} was {uses[other]}" for other, count in counts.items() if count]


class SplitDecoder:
    """One split under one search. Under torchrun, each rank decodes a share and rank 0 scores them all."""

    def __init__(self, workers: Workers, method: str, data: DataDir, split: str, exp_dir: Path, name: str = "") -> None:
        """`name` is that of the results' folder, if not the search's."""
        self._workers, self._decoder, self._method, self._split = workers, workers.decoder, method, split
        self._data, self._guidance = data, self._decoder.guidance_of(method)
        self.name = name or method + self._guidance.suffix
        self._folder = exp_dir / "decode" / split / self.name
        self.coverage = coverage = Coverage.of_prepared(data, split)
        self._table = CutTable.read(data.prepared(data.cuts(split)))
        self._rows = {name: row for row, name in enumerate(self._table.ids) if name in coverage.texts}
        coverage.seconds = {name: self._table.seconds[row] for name, row in self._rows.items()}
        for name in sorted(coverage.texts.keys() - self._rows.keys()):
            coverage.lose(name, f"it is not in {data.cuts(split)}")

    def run(self, facts: Json) -> Json | None:
        """Only rank 0 gets the score, which gains the `facts`."""
        rank = self._workers.ranks.rank
        decoded, failures = self._decode(Journal(self._folder / f".progress{f'-rank{rank}' if rank else ''}"))
        return self._score(decoded, failures, facts) if rank == 0 else None

    def _score(self, decoded: dict[str, Json], failures: dict[str, str], facts: Json) -> Json:
        self.coverage.why_missing |= failures
        if retried := sorted(name for name, found in decoded.items() if found["retries"]):
            log.warning(f"{plural(len(retried), 'utterance')} had an empty lattice, and needed a wider beam.")
        how: Json = self._guidance.describe(self._method) | {
            "wider_beam": retried,
            "checkpoints": [path.name for path in self._decoder.model.checkpoints],
            "decode_seconds": round(sum(found["seconds"] for found in decoded.values()), 3),
        }
        if self._guidance.lm:
            found, leaks = self._guidance.examine(self._method, self._data, self._split, self.coverage.texts.values())
            how["lm"] |= found
            self.coverage.leaks += leaks
        hotwords = self._guidance.hotwords.phrases if self._guidance.hotwords else ()
        texts = {name: found["text"] for name, found in decoded.items()}
        result = self.coverage.score(texts, self._folder, how | facts, hotwords)
        if len(decoded) == len(self._rows):
            for journal in self._folder.glob(".progress*"):
                journal.unlink()
        return result

    def _decode(self, journal: Journal) -> tuple[dict[str, Json], dict[str, str]]:
        """The results and the failures of all ranks."""
        workers, setup = self._workers, digest(self._decoder.fingerprint, self._guidance.describe(self._method))
        keys = {name: digest(setup, self._table.lines[row]) for name, row in self._rows.items()}
        require_same(workers.ranks, "checkpoints, test sets or searches", digest(self._method, keys))
        decoded = workers.merged({name: journal.results[key] for name, key in keys.items() if key in journal.results})
        if decoded:
            log.info(f"Resuming: {len(decoded):,} of {plural(len(keys), 'utterance')} are decoded already.")

        batches = workers.own_batches(self._table, [row for name, row in self._rows.items() if name not in decoded])
        title, total = f"{self._split}, {self.name}", len(decoded) + sum(map(len, batches))
        new, failures = {}, {}
        for name, outcome in progress(workers.run(self._table, batches, self._recognize), title, total, len(decoded)):
            if isinstance(outcome, Failure):
                failures[name] = outcome.reason
            else:
                new[name] = outcome
                journal.add(keys[name], outcome)
        return decoded | workers.merged(new), workers.merged(failures)

    def _recognize(self, features: dict[str, Tensor]) -> list[Json]:
        began = time.perf_counter()
        found = self._decoder.recognize(list(features.values()), self._method)
        seconds = (time.perf_counter() - began) / len(found)
        return [{"text": each.text, "retries": each.retries, "seconds": seconds} for each in found]
