"""Running a few of a run's checkpoints over its training set, and picking out the worst fits."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from recipe_guard.common import batch as batches
from recipe_guard.common.batch import Batch
from recipe_guard.common.console import plural, progress, some
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.feasibility import BLANK_ID, usual_output_frames
from recipe_guard.common.files import digest, file_digest, numbered
from recipe_guard.common.limits import Limits
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import read_ledger
from recipe_guard.decode.decoder import Decoder
from recipe_guard.decode.options import Averaging, SearchOptions
from recipe_guard.decode.trained_conformer import TrainedConformer
from recipe_guard.guards.batch_checks import BatchChecks
from recipe_guard.losses.backend import transducer_loss_backend
from recipe_guard.runtime.failures import is_out_of_memory
from recipe_guard.runtime.halving import in_halves
from recipe_guard.runtime.loader_workers import explain_worker_deaths, workers_beside_a_gpu
from recipe_guard.suspects.listing import RANKING_FILE, Ranking, Suspect, earlier_ranking, write_ranking
from recipe_guard.suspects.misfit import choose_epochs, misfit
from recipe_guard.suspects.reading import read_batches

log = logging.getLogger(__name__)

_FEWEST_LISTED, _SHARE_LISTED, _LARGEST_SHARE_LISTED = 30, 0.01, 0.1
_DEVIATIONS = 9  # median absolute ones: six of a normal distribution's
_LEAST_MARGIN = 1.0  # nats per token. Where a model fits nearly all well, the deviation is tiny
# The limits keep the grossest wrong transcripts out of training. They are ranked all the same, to be put right.
_REJECTED_FOR_TEXT = ("infeasible", "too_many_tokens", "too_few_tokens")


def rank_suspects(data: DataDir, exp_dir: Path, top: int | None, options: SearchOptions) -> Ranking:
    by_epoch = numbered(exp_dir, "epoch")
    if not by_epoch:
        raise RecipeError(f"{exp_dir} has no epoch-N.pt. Train first, or name another --exp-dir.")
    chosen = {epoch: by_epoch[epoch] for epoch in choose_epochs(list(by_epoch))}
    inputs = [data.prepared(path) for path in (data.cuts("train"), data.ledger("train"), data.limits, data.bpe_model)]
    fingerprint = digest(top, [file_digest(path) for path in (*inputs, *chosen.values())])
    earlier = earlier_ranking(exp_dir)
    if earlier and earlier.fingerprint == fingerprint and (exp_dir / earlier.list_name).exists():
        log.info("suspects: the data and the checkpoints are unchanged, so there is nothing to do.")
        (exp_dir / RANKING_FILE).touch()  # the report goes by its time
        return earlier

    names = [path.name for path in chosen.values()]
    log.info(f"Ranking the training transcripts under {', '.join(names)}.")
    models, table = _EpochModels(data, exp_dir, list(chosen), options), CutTable.read(data.cuts("train"))
    ranking = _rank(models, table, _rejections(data), top)
    ranking = replace(ranking, checkpoints=names, fingerprint=fingerprint)
    return write_ranking(exp_dir, ranking, Limits.load(data.limits).excluded)


def _rejections(data: DataDir) -> dict[str, str]:
    """The code of each rejected id, with "excluded" for any that the user asked to drop."""
    rows = (row for row in read_ledger(data.ledger("train")) if row.status == "rejected")
    return {row.id: "excluded" if row.requested else row.code for row in rows}


def _rank(models: "_EpochModels", table: CutTable, rejections: dict[str, str], top: int | None) -> Ranking:
    rows = {name: row for row, name in enumerate(table.ids) if rejections.get(name, "") in ("", *_REJECTED_FOR_TEXT)}
    misfits = models.misfits(table, list(rows.values()))
    if unranked := [name for name in rows if name not in misfits]:
        log.warning(f"Not ranked, as unreadable or malformed: {plural(len(unranked), 'utterance')}: {some(unranked)}.")
    values = np.array(list(misfits.values()))
    if not (finite := values[np.isfinite(values)]).size:
        raise RecipeError("No training utterance has a finite loss. `recipe-guard check --deep` on its cuts says why.")
    median = float(np.median(finite))
    threshold = median + max(_DEVIATIONS * float(np.median(abs(finite - median))), _LEAST_MARGIN)
    standing_out = int((values > threshold).sum())

    worst = sorted(misfits, key=lambda name: (-misfits[name], name))[: top or _usual_count(len(misfits), standing_out)]
    heard = models.hear(table, [rows[name] for name in worst])

    def suspect(name: str) -> Suspect:
        source, text = table.source(rows[name]), table.texts[rows[name]] or ""
        return Suspect(name, misfits[name], source, text, heard.get(name, ""), rejections.get(name, ""))

    return Ranking(list(map(suspect, worst)), len(misfits), unranked, median, threshold, standing_out)


def _usual_count(ranked: int, standing_out: int) -> int:
    usual = min(max(_FEWEST_LISTED, _SHARE_LISTED * ranked), _LARGEST_SHARE_LISTED * ranked)
    return max(math.ceil(usual), standing_out)


class _EpochModels:
    """The model as it was at several epochs."""

    def __init__(self, data: DataDir, exp_dir: Path, epochs: list[int], options: SearchOptions) -> None:
        self._options = options
        self._models = [TrainedConformer.load(exp_dir, Averaging(epoch, 1), data.bpe_model) for epoch in epochs]
        for model in self._models:
            model.move_to_device()
        # After a long run, the last may have learnt to recite the wrong text.
        model = self._models[-2 if len(epochs) > 3 else -1]
        self._decoder, self._tokenizer, self._device, heads = (
            Decoder(model, options),
            model.tokenizer,
            model.device,
            model.heads,
        )
        self._backend = None if "ctc" in heads else transducer_loss_backend(options.backend, self._device.type)
        self._checks = BatchChecks(heads, self._tokenizer.encode, len(self._tokenizer), BLANK_ID, usual_output_frames)

    def misfits(self, table: CutTable, rows: list[int]) -> dict[str, float]:
        """By id, the mean over the epochs. It is infinite where the text has no alignment to the audio."""
        workers = workers_beside_a_gpu() if self._device.type == "cuda" else 0
        with explain_worker_deaths():
            return dict(progress(self._each_misfit(self._read(table, rows, workers)), "Suspects", len(rows)))

    def hear(self, table: CutTable, rows: list[int]) -> dict[str, str]:
        method, heard = "greedy_search" if self._backend else "ctc-greedy-search", dict[str, str]()
        for batch in self._read(table, rows, workers=0):
            features = [matrix[:end] for matrix, end in zip(batch["inputs"], batches.ends(batch), strict=True)]
            with suppress(RecipeError):  # features that are not finite, behind a text that has no alignment
                found = self._decoder.recognize(features, method)
                heard |= {name: hypothesis.text for name, hypothesis in zip(batch["cut_ids"], found, strict=True)}
        return heard

    def _read(self, table: CutTable, rows: list[int], workers: int) -> Iterator[Batch]:
        return (batch for batch in read_batches(table, rows, self._options.batch_seconds, workers) if "inputs" in batch)

    def _each_misfit(self, loaded: Iterator[Batch]) -> Iterator[tuple[str, float]]:
        for valid, faults in map(self._checks, loaded):
            yield from ((fault.id, math.inf) for fault in faults if fault.code == "infeasible")
            if valid:
                for _, found in in_halves(partial(self._of_rows, valid), range(batches.size(valid)), is_out_of_memory):
                    if not isinstance(found, Exception):
                        yield from (pair for pair in found if math.isfinite(pair[1]))

    def _of_rows(self, batch: Batch, rows: Sequence[int]) -> list[tuple[str, float]]:
        batch = batches.select(batch, rows)
        supervisions = batch["supervisions"]
        inputs = (batch["inputs"], supervisions["num_frames"], self._tokenizer.encode(supervisions["text"]))
        by_epoch = torch.stack([misfit(model.module, *inputs, self._backend) for model in self._models])
        return list(zip(batch["cut_ids"], by_epoch.mean(0).tolist(), strict=True))
