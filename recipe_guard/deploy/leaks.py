"""Whether a model, or one that it was fine-tuned from, has heard a test set."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from recipe_guard.common.files import digest, read_jsonl
from recipe_guard.data.layout import DataDir
from recipe_guard.decode.test_sets import leaks_of
from recipe_guard.deploy.export.record import ExportRecord
from recipe_guard.experiment.folder import Experiment
from recipe_guard.experiment.published import model_type, name_of

log = logging.getLogger(__name__)

INHERITED = "for its base, "


def find_leaks(
    exp_dir: Path, training_data: DataDir | None, test_sets: Sequence[tuple[DataDir, str]]
) -> tuple[dict[str, list[str]], bool]:
    """Those of each set, and whether all that the model has heard could be searched for them."""
    bases, leaks = dict(_bases(exp_dir)), {}
    for data, split in test_sets:
        inherited = (leak for own in bases.values() for leak in leaks_of(data, split, own))
        leaks[split] = leaks_of(data, split, training_data) + [INHERITED + leak for leak in inherited]
    lineage = {exp_dir: training_data} | bases
    if unknown := [folder for folder, data in lineage.items() if not is_as_trained_on(data, folder)]:
        fate = "is gone or has changed" if Experiment(unknown[0]).epochs() else "is not all known"
        log.warning(f"The data that trained {name_of(unknown[0])} {fate}, so a leak may go unseen.")
    return leaks, not unknown


def find_training_data(exp_dir: Path, tokenizer: bytes, *others: Path) -> DataDir | None:
    """The first that has the model's tokenizer: the one in its record, the `others`, or the `data` beside it."""
    if model_type(exp_dir):  # published. Data that was prepared to fine-tune it has its tokenizer too
        return None
    exp_dir = exp_dir.resolve()
    named = [(exp_dir / path).resolve()] if (path := Experiment(exp_dir).provenance().data_dir) else []
    places = map(DataDir, (*named, *others, exp_dir.with_name("data")))
    if Experiment(exp_dir).is_export():  # data that was prepared to fine-tune it has its tokenizer too
        own = ExportRecord.read(exp_dir).training_data
        return next((data for data in places if own and training_fingerprint(data) == own), None)
    with_tokenizer = (data for data in places if data.bpe_model.exists() and data.splits_file.exists())
    return next((data for data in with_tokenizer if data.bpe_model.read_bytes() == tokenizer), None)


def training_fingerprint(data: DataDir | None) -> str:
    """By which an export knows its training data, though it holds nothing of it. Empty if there is none."""
    if not data or not data.cuts("train").exists():
        return ""
    return digest(sorted((cut["id"], cut["duration"]) for cut in read_jsonl(data.cuts("train"))))


def _bases(exp_dir: Path) -> Iterator[tuple[Path, DataDir | None]]:
    """Each experiment that this one was fine-tuned from, with its training data."""
    seen = {exp_dir := exp_dir.resolve()}
    while base := Experiment(exp_dir).provenance().base:
        path = (exp_dir / base["from"]).resolve()
        if (exp_dir := path if path.is_dir() else path.parent) in seen:
            return
        seen.add(exp_dir)
        tokenizer = Experiment(exp_dir).bpe_model
        yield exp_dir, find_training_data(exp_dir, tokenizer.read_bytes()) if tokenizer.exists() else None


def is_as_trained_on(data: DataDir | None, exp_dir: Path) -> bool:
    """Data that was prepared again may no longer have audio that the model has heard."""
    saved = [path.stat().st_mtime for path in Experiment(exp_dir).epochs().values()]
    return bool(data and data.cuts("train").exists() and data.cuts("train").stat().st_mtime <= max(saved, default=0))
