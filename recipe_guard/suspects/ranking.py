"""Running a few of a run's checkpoints over its training set, and picking out the worst fits."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from recipe_guard.console import plural, progress, some
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import read_ledger
from recipe_guard.data.limits import Limits
from recipe_guard.data.loader import minding_workers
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
from recipe_guard.suspects.reading import read_batches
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
    if unranked := [table.ids[row] for row in rows if table.ids[row] not in misfits]:
        log.warning(
            f"Not ranked, as unreadable or without a finite loss: {plural(len(unranked), 'utterance')}: {some(unranked)}."
        )
    if not misfits:
        raise RecipeError(
            f"No utterance of {data.cuts('train')} could be ranked. `recipe-guard check --deep` says why."
        )

    values = np.array(list(misfits.values()))
    median = float(np.median(values))
    threshold = median + max(_DEVIATIONS * float(np.median(abs(values - median))), _LEAST_MARGIN)
    standing_out = int((values > threshold).sum())
    ranked = sorted((row for row in rows if table.ids[row] in misfits), key=lambda row: -misfits[table.ids[row]])
    worst = ranked[: top or _usual_count(len(ranked), standing_out)]
    heard = panel.hear(table, worst)
    suspects = [_suspect(table, row, misfits, heard) for row in worst]
    ranking = Ranking(suspects, len(misfits), unranked, median, threshold, standing_out, names, fingerprint)
    return write_ranking(exp_dir, ranking, Limits.load(data.limits).excluded)


def _usual_count(ranked: int, standing_out: int) -> int:
    usual = min(max(_FEWEST_LISTED, _SHARE_LISTED * ranked), _LARGEST_SHARE_LISTED * ranked)
    return max(math.ceil(usual), standing_out)


def _suspect(table: CutTable, row: int, misfits: dict[str, float], heard: dict[str, str]) -> Suspect:
    name, text = table.ids[row], table.texts[row] or ""
    return Suspect(name, misfits[name], table.seconds[row], table.source(row), text, heard.get(name, ""))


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

    def misfits(self, table: CutTable, rows: list[int]) -> dict[str, float]:
        """By id, the mean over the epochs, where that is finite."""
        workers = _WORKERS_BESIDE_A_GPU if self._device.type == "cuda" else 0
        with minding_workers():
            pairs = (pair for batch in self._sound_batches(table, rows, workers) for pair in self._of_batch(batch))
            return {name: value for name, value in progress(pairs, "Suspects", len(rows)) if math.isfinite(value)}

    def hear(self, table: CutTable, rows: list[int]) -> dict[str, str]:
        method, heard = "greedy_search" if self._backend else "ctc-greedy-search", {}
        for batch in self._sound_batches(table, rows, workers=0):
            features = [matrix[:end] for matrix, end in zip(batch["inputs"], batches.ends(batch), strict=True)]
            for name, hypothesis in zip(batch["cut_ids"], self._listener.recognize(features, method), strict=True):
                heard[name] = hypothesis.text
        return heard

    def _sound_batches(self, table: CutTable, rows: list[int], workers: int) -> Iterator[Batch]:
        for batch in read_batches(table, rows, self._options.batch_seconds, workers):
            if "inputs" in batch and (sound := self._screen(batch)[0]):
                yield sound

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
