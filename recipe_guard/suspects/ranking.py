"""Running a few of a run's checkpoints over its training set, and picking out the worst fits."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from lhotse.cut.set import deserialize_cut

from recipe_guard.console import plural, progress, some
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import read_ledger
from recipe_guard.data.limits import Limits
from recipe_guard.data.loader import load_batches, load_features, minding_workers
from recipe_guard.decode.options import SearchOptions
from recipe_guard.decode.recognizer import Recognizer
from recipe_guard.errors import RecipeError
from recipe_guard.feasibility import BLANK_ID, usual_output_frames
from recipe_guard.files import digest, file_digest
from recipe_guard.guards import batch as batches
from recipe_guard.guards.batch import Batch
from recipe_guard.guards.failures import is_out_of_memory, release_memory
from recipe_guard.guards.model_state import device_of
from recipe_guard.guards.screen import Screen
from recipe_guard.losses.backend import transducer_loss_backend
from recipe_guard.suspects.listing import Ranking, Suspect, earlier_ranking, write_ranking
from recipe_guard.suspects.misfit import choose_epochs, misfit
from recipe_guard.train import checkpoints

log = logging.getLogger(__name__)

_FEWEST_LISTED, _SHARE_LISTED, _LARGEST_SHARE_LISTED = 30, 0.01, 0.1
_DEVIATIONS = 9  # median absolute ones: six of a normal distribution's
_LEAST_MARGIN = 1.0  # nats per token. Where a model fits nearly all well, the deviation is tiny
_WORKERS_BESIDE_A_GPU = 4


def rank_suspects(data: DataDir, exp_dir: Path, top: int | None, options: SearchOptions) -> Ranking:
    by_epoch = checkpoints.numbered(exp_dir, "epoch")
    if not by_epoch:
        raise RecipeError(f"{exp_dir} has no epoch-N.pt. Train first, or name another --exp-dir.")
    chosen = {epoch: by_epoch[epoch] for epoch in choose_epochs(list(by_epoch))}
    inputs = [data.prepared(path) for path in (data.cuts("train"), data.ledger("train"), data.limits, data.bpe_model)]
    fingerprint = digest(top, [file_digest(path) for path in (*inputs, *chosen.values())])
    earlier = earlier_ranking(exp_dir)
    if earlier and earlier.fingerprint == fingerprint and (exp_dir / earlier.list_name).exists():
        log.info("suspects: the data and the checkpoints are unchanged, so there is nothing to do.")
        return earlier

    names = [path.name for path in chosen.values()]
    log.info(f"Ranking the training transcripts under {', '.join(names)}.")
    panel, table = _Panel(data, exp_dir, list(chosen), options), CutTable.read(data.cuts("train"))
    rejected = {row.id for row in read_ledger(data.ledger("train")) if row.status == "rejected"}
    rows = [row for row, name in enumerate(table.ids) if name not in rejected]
    misfits = panel.misfits(table, rows)
    if unranked := [table.ids[row] for row in rows if row not in misfits]:
        log.warning(f"Not ranked, for want of a finite loss: {plural(len(unranked), 'utterance')}: {some(unranked)}.")
    if not misfits:
        raise RecipeError(
            f"No utterance of {data.cuts('train')} could be ranked. `recipe-guard check --deep` says why."
        )

    values = np.array(list(misfits.values()))
    median = float(np.median(values))
    threshold = median + max(_DEVIATIONS * float(np.median(abs(values - median))), _LEAST_MARGIN)
    standing_out = int((values > threshold).sum())
    worst = sorted(misfits, key=lambda row: (-misfits[row], row))[: top or _usual_count(len(misfits), standing_out)]
    suspects = [_suspect(table, row, misfits[row], panel.hear(table, row)) for row in worst]
    ranking = Ranking(suspects, len(misfits), unranked, median, threshold, standing_out, names, fingerprint)
    return write_ranking(exp_dir, ranking, Limits.load(data.limits).excluded)


def _usual_count(ranked: int, standing_out: int) -> int:
    usual = min(max(_FEWEST_LISTED, _SHARE_LISTED * ranked), _LARGEST_SHARE_LISTED * ranked)
    return max(math.ceil(usual), standing_out)


def _suspect(table: CutTable, row: int, value: float, heard: str) -> Suspect:
    return Suspect(table.ids[row], value, table.seconds[row], table.source(row), table.texts[row] or "", heard)


class _Panel:
    """The model as it was at several epochs."""

    def __init__(self, data: DataDir, exp_dir: Path, epochs: list[int], options: SearchOptions) -> None:
        self._options = options
        self._members = [Recognizer(exp_dir, data.bpe_model, epoch, 1, options) for epoch in epochs]
        for member in self._members:
            member.move_to_device()
        # After a long run, the last may have learnt to recite the wrong text.
        self._listener = self._members[-2 if len(epochs) > 3 else -1]
        self._tokenizer, heads = self._listener.tokenizer, self._listener.model.settings.heads
        self._device = device_of(self._listener.model)
        self._backend = None if "ctc" in heads else transducer_loss_backend(options.backend, self._device.type)
        self._screen = Screen(heads, self._tokenizer.encode, len(self._tokenizer), BLANK_ID, usual_output_frames)

    def misfits(self, table: CutTable, rows: list[int]) -> dict[int, float]:
        """The mean over the epochs, for each row that has a finite one."""
        plan, row_of = list(self._plan(table, rows)), {table.ids[row]: row for row in rows}
        found: dict[int, float] = {}
        workers = _WORKERS_BESIDE_A_GPU if self._device.type == "cuda" else 0
        with minding_workers():
            for batch in progress(load_batches(table, plan, None, workers, guarded=True), "Suspects", len(plan)):
                if batch and "inputs" in batch and (sound := self._screen(batch)[0]):
                    found |= {row_of[name]: value for name, value in self._of_batch(sound) if math.isfinite(value)}
        return found

    def hear(self, table: CutTable, row: int) -> str:
        method = "greedy_search" if self._backend else "ctc-greedy-search"
        return self._listener.recognize([load_features(deserialize_cut(table.cut(row)))], method)[0].text

    def _plan(self, table: CutTable, rows: list[int]) -> Iterator[list[int]]:
        ordered, start = sorted(rows, key=lambda row: -table.seconds[row]), 0
        while start < len(ordered):
            size = max(1, int(self._options.batch_seconds / max(table.seconds[ordered[start]], 0.1)))
            yield ordered[start : start + size]
            start += size

    def _of_batch(self, batch: Batch) -> list[tuple[str, float]]:
        supervisions = batch["supervisions"]
        inputs = (batch["inputs"], supervisions["num_frames"], self._tokenizer.encode(supervisions["text"]))
        try:
            by_epoch = torch.stack([misfit(member.model, *inputs, self._backend) for member in self._members])
            return list(zip(batch["cut_ids"], by_epoch.mean(0).tolist(), strict=True))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        release_memory()
        return [pair for half in batches.halves(batch) for pair in self._of_batch(half)] if len(inputs[2]) > 1 else []
