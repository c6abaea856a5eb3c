"""Decoding the prepared test sets, in workers and on ranks, so that a killed run carries on."""

import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import click
import torch
from lhotse.cut.set import deserialize_cut

from recipe_guard.common.console import plural, progress
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import Json, digest
from recipe_guard.common.journal import Journal
from recipe_guard.common.options import Folders
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.layout import DataDir
from recipe_guard.decode.decoder import Decoder
from recipe_guard.decode.options import Averaging, SearchOptions
from recipe_guard.decode.trained_conformer import TrainedConformer
from recipe_guard.loading.buckets import longest_first
from recipe_guard.loading.loader import load_features
from recipe_guard.runtime.failures import describe
from recipe_guard.runtime.halving import in_halves
from recipe_guard.runtime.launch import is_a_rank, local_rank, process_group, require_same
from recipe_guard.runtime.ranks import Ranks, writing_to
from recipe_guard.runtime.worker_pool import Failure, share_out
from recipe_guard.scoring.coverage import Coverage, choose_splits
from recipe_guard.scoring.error_rates import headline

log = logging.getLogger(__name__)

_LONGEST_WAIT_FOR_A_RANK = timedelta(days=1)  # ranks meet only when they have finished a split


def decode_test_sets(
    folders: Folders,
    averaging: Averaging,
    search: SearchOptions,
    decoding_method: Sequence[str],
    splits: Sequence[str],
    bpe_model: Path | None,
    world_size: int,
    allow_missing: bool,
) -> None:
    data, exp_dir, threads = DataDir(folders.data_dir), folders.exp_dir, leave_threads_to_workers()
    test_sets = [(data, split) for split in choose_splits(data, splits)]
    decoder = Decoder(TrainedConformer.load(exp_dir, averaging, bpe_model or data.prepared(data.bpe_model)), search)
    decode_and_score(decoder, decoder.methods(decoding_method), test_sets, exp_dir, world_size, threads, allow_missing)


def leave_threads_to_workers() -> int:
    """How many there were. Call this before loading a model: OpenMP's threads do not survive the fork of a worker."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    return threads


def decode_and_score(
    decoder: Decoder,
    methods: Sequence[str],
    test_sets: Sequence[tuple[DataDir, str]],
    exp_dir: Path,
    world_size: int,
    threads: int,
    allow_missing: bool,
) -> None:
    """Each of the `test_sets` is a split of a data directory. The workers share the `threads`."""
    world_size = 1 if is_a_rank() else world_size
    threads, complaints = max(1, threads // world_size), []
    # Over gloo, since the GPUs belong to the workers.
    with process_group("gloo", _LONGEST_WAIT_FOR_A_RANK), writing_to(exp_dir / "decode", exp_dir, "decode") as ranks:
        log.info(f"Averaging {', '.join(path.name for path in decoder.model.checkpoints)}.")
        for method, (data, split) in itertools.product(methods, test_sets):
            of_split = SplitDecoder(decoder, method, data, split, exp_dir)
            if result := of_split.run(ranks, world_size, threads):
                click.echo(f"{split}, {method}: {headline(result)}")
                complaints += of_split.coverage.complaints((), result, allow_missing)
    if complaints:
        raise RecipeError(" ".join(dict.fromkeys(complaints)))


def _merged(ranks: Ranks, own: dict[str, Any]) -> dict[str, Any]:
    return {name: value for theirs in ranks.gather(own) for name, value in theirs.items()}


class SplitDecoder:
    """One split under one search. Under torchrun, each rank decodes a share and rank 0 scores them all."""

    def __init__(self, decoder: Decoder, method: str, data: DataDir, split: str, exp_dir: Path) -> None:
        self._decoder, self._method, self._split = decoder, method, split
        self._folder = exp_dir / "decode" / split / method
        self.coverage = coverage = Coverage.of_prepared(data, split)
        self._table = CutTable.read(data.prepared(data.cuts(split)))
        self._rows = {name: row for row, name in enumerate(self._table.ids) if name in coverage.texts}
        coverage.seconds = {name: self._table.seconds[row] for name, row in self._rows.items()}
        for name in sorted(coverage.texts.keys() - self._rows.keys()):
            coverage.lose(name, f"it is not in {data.cuts(split)}")

    def run(self, ranks: Ranks, world_size: int, threads: int) -> Json | None:
        """`world_size` is the number of this rank's workers. Only rank 0 gets the score."""
        journal = Journal(self._folder / f".progress{f'-rank{ranks.rank}' if ranks.rank else ''}")
        decoded, failures = self._decode(journal, ranks, world_size, threads)
        return self._score(decoded, failures) if ranks.rank == 0 else None

    def _score(self, decoded: dict[str, Json], failures: dict[str, str]) -> Json:
        self.coverage.why_missing |= failures
        if retried := sorted(name for name, found in decoded.items() if found["retries"]):
            log.warning(f"{plural(len(retried), 'utterance')} had an empty lattice, and needed a wider beam.")
        how = {
            "wider_beam": retried,
            "checkpoints": [path.name for path in self._decoder.model.checkpoints],
            "decode_seconds": round(sum(found["seconds"] for found in decoded.values()), 3),
        }
        result = self.coverage.score({name: found["text"] for name, found in decoded.items()}, self._folder, how)
        if len(decoded) == len(self._rows):
            for journal in self._folder.glob(".progress*"):
                journal.unlink()
        return result

    def _decode(
        self, journal: Journal, ranks: Ranks, world_size: int, threads: int
    ) -> tuple[dict[str, Json], dict[str, str]]:
        """The results and the failures of all ranks."""
        decoder = self._decoder
        versions = [(path.name, path.stat().st_mtime_ns) for path in decoder.model.checkpoints]
        setup = digest(versions, replace(decoder.options, max_duration=None))
        keys = {name: digest(setup, self._table.lines[row]) for name, row in self._rows.items()}
        require_same(ranks, "checkpoints, test sets or searches", digest(self._method, keys))
        decoded = _merged(ranks, {name: journal.results[key] for name, key in keys.items() if key in journal.results})
        if decoded:
            log.info(f"Resuming: {len(decoded):,} of {plural(len(keys), 'utterance')} are decoded already.")

        def start(rank: int) -> None:
            torch.set_num_threads(threads)
            decoder.model.move_to_device(local_rank() + rank)

        to_do = [name for name in keys if name not in decoded]
        batches = list(self._batches(to_do, world_size * ranks.world_size))[ranks.rank :: ranks.world_size]
        outcomes = (pair for results in share_out(batches, world_size, start, self._work) for pair in results.items())
        title, total = f"{self._split}, {self._method}", len(decoded) + sum(map(len, batches))
        new, failures = {}, {}
        for name, outcome in progress(outcomes, title, total, len(decoded)):
            if isinstance(outcome, Failure):
                failures[name] = outcome.reason
            else:
                new[name] = outcome
                journal.add(keys[name], outcome)
        return decoded | _merged(ranks, new), _merged(ranks, failures)

    def _batches(self, names: list[str], world_size: int) -> Iterator[list[str]]:
        """Longest first, so that the workers finish together."""
        table, rows = self._table, [self._rows[name] for name in names]
        limit = min(self._decoder.options.batch_seconds, sum(table.seconds[row] for row in rows) / world_size)
        return ([table.ids[row] for row in batch] for batch in longest_first(rows, table.seconds, limit))

    def _work(self, names: list[str]) -> dict[str, Any]:
        """In a worker. A batch that fails, for want of memory or otherwise, is halved."""
        results: dict[str, Any] = {}
        for part, found in in_halves(self._recognize, names):
            results |= {part[0]: Failure(describe(found))} if isinstance(found, Exception) else found
        return results

    def _recognize(self, names: Sequence[str]) -> dict[str, Json]:
        began = time.perf_counter()
        features = [load_features(deserialize_cut(self._table.cut(self._rows[name]))) for name in names]
        found = self._decoder.recognize(features, self._method)
        seconds = (time.perf_counter() - began) / len(names)
        return {
            name: {"text": each.text, "retries": each.retries, "seconds": seconds}
            for name, each in zip(names, found, strict=True)
        }
