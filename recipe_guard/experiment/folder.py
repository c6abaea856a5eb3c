"""The folder `--exp-dir`: its checkpoints, the weights that it decodes with, and what they were made from."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from recipe_guard.common.console import some
from recipe_guard.common.errors import ModelFailed, RecipeError, UsageError
from recipe_guard.common.files import Json, digest, numbered, read_json, write_json
from recipe_guard.common.history import read_history
from recipe_guard.common.outputs import OutputFolder
from recipe_guard.common.version import __version__
from recipe_guard.experiment import checkpoints, older_folders
from recipe_guard.experiment.checkpoints import Average, Checkpoint, running_updates
from recipe_guard.experiment.provenance import Provenance, recorded

log = logging.getLogger(__name__)

EXPORT_RECORD = "export.json"

_PROVENANCE, _AVERAGING = "made_from.json", "averaging.json"
_AVERAGED_SHARES = (1 / 4, 1 / 3, 1 / 6, 1 / 2, 1 / 10, 0)  # of the epochs, for dev to try. A tie goes to the earlier
_TIE = 0.015  # in points: what rounding each head's percentage can make of as many errors
_MOST_AVERAGED_WITHOUT_DEV = 10


@dataclass(frozen=True)
class Experiment:
    """All ranks may read it, and only rank 0 changes it. torch is imported only when a checkpoint is opened."""

    root: Path

    @property
    def bpe_model(self) -> Path:
        return self.root / "bpe.model"

    def read(self, name: str) -> Json:
        """One of its JSON files. Empty if there is none."""
        return read_json(self.root / name) if (self.root / name).exists() else {}

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a scratch path, which takes the name if the block succeeds. A file of the user's there is renamed."""
        try:
            with OutputFolder(self.root, set_aside=True, fingerprint=checkpoints.fingerprint).writing(name) as staging:
                yield staging / name
        except OSError as error:
            error.filename = error.filename or str(self.root / name)
            raise

    def path_to(self, other: Path) -> str:
        """For the record. It is relative, so that a project may be moved."""
        return str(recorded(os.path.relpath(other.resolve(), self.root.resolve())))

    def keep_tokenizer(self, model: bytes) -> None:
        with self.writing(self.bpe_model.name) as scratch:
            scratch.write_bytes(model)

    def cache(self, name: str, *inputs: Any) -> "CachedResult":
        """`inputs` is all that the result depends on."""
        return CachedResult(self.root / ".remembered" / f"{name}-{digest(__version__, *inputs)}.json")

    # Checkpoints

    def epochs(self) -> dict[int, Path]:
        return numbered(self.root, "epoch")

    def steps(self) -> dict[int, Path]:
        """The files checkpoint-N.pt, which are saved within an epoch."""
        return numbered(self.root, "checkpoint")

    def last_epoch(self) -> int:
        if not (epochs := self.epochs()):
            raise RecipeError(f"{self.root} has no epoch-N.pt. Train first, or name another folder.")
        return max(epochs)

    def latest(self) -> Path | None:
        """The checkpoint to resume from."""
        epochs, steps = self.epochs(), self.steps()
        last = epochs[max(epochs)] if epochs else None
        if steps and (not last or max(steps) > checkpoints.peek(last).get("batch_idx_train", 0)):
            return steps[max(steps)]
        return last

    def is_export(self) -> bool:
        """An export stands in for its experiment. It has the same bpe.model and text.json, but no epochs."""
        return (self.root / EXPORT_RECORD).exists() and not self.epochs()

    def is_icefalls(self) -> bool:
        return not checkpoints.is_ours(checkpoints.peek(self._epoch(self.last_epoch())))

    def save(
        self, name: str, checkpoint: Checkpoint, torch_save: Callable[[Any, Any], None], check: bool = True
    ) -> None:
        """With `check`, only if the weights and the optimizer's state are finite."""
        if check and (part := checkpoints.first_non_finite(checkpoint)):
            raise ModelFailed(
                f"{self.root / name} was not written: the model diverged, and {part} is not finite. Lower the "
                "learning rate, and resume from the checkpoint before."
            )
        with self.writing(name) as scratch, scratch.open("wb") as file:  # by name, a full disk would be no OSError
            try:
                torch_save(checkpoint, file)
            except RuntimeError as error:  # closing the archive fails too, and hides the cause
                raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None

    def prune(self, keep_epochs: int | None, keep_last_k: int | None, healthy: Collection[Path] = ()) -> None:
        """Keeps so many of the newest, dev's best epoch, the newest `healthy` of each kind, and the user's files."""
        epochs, ours = self.epochs(), OutputFolder(self.root, fingerprint=checkpoints.fingerprint)
        for files, keep in ((epochs, keep_epochs), (self.steps(), keep_last_k)):
            if keep and (old := list(files.values())[:-keep]):
                spared = [path for path in files.values() if path in healthy][-1:]
                spared += [epochs[epoch] for epoch in self._by_dev_errors() if epoch in epochs][:1]
                for path in set(old).difference(spared):
                    with suppress(UsageError):  # it was replaced by hand
                        ours.remove(path.name)

    def set_aside_from(self, epoch: int, step: int) -> None:
        """For a script told to train these again, which would write over some and leave the rest to pass for new."""
        later = [path for number, path in self.epochs().items() if number >= epoch]
        if later or not step:
            later += [path for number, path in self.steps().items() if number > step]
        if later:
            (earlier := self.root / f"earlier-{time.strftime('%Y-%m-%d-%H-%M-%S')}").mkdir()
            for path in (*self.root.glob("*.json"), *self.root.glob(self.bpe_model.name)):
                shutil.copy(path, earlier)
            for path in later:
                path.rename(earlier / path.name)
            log.warning(f"Training starts at epoch {epoch}, so {some([p.name for p in later])} moved to {earlier}.")

    def _by_dev_errors(self) -> list[int]:
        """The epochs, from the best. A tie goes to the later."""
        errors = {point.epoch: sum(point.percent.values()) for point in read_history(self.root).dev if point.step}
        return sorted(errors, key=lambda epoch: (errors[epoch], -epoch))

    def _epoch(self, number: int) -> Path:
        return self.root / f"epoch-{number}.pt"

    # The weights that it decodes with

    def average(self, epoch: int | None = None, count: int | None = None) -> Average:
        """For `--epoch` and `--avg`. Without them, what was chosen when training ended."""
        last, choice = self.last_epoch() if epoch is None else epoch, self.read(_AVERAGING)
        if not count and choice and (choice["epoch"] == last or (epoch is None and choice["epoch"] > last)):
            return self._complete(self._chosen(choice))
        if self._in_a_row(last) < (count or 1):
            epochs = self.epochs() or [self.last_epoch()]
            raise UsageError(
                f"--epoch {last} --avg {count or 1} needs the epochs from {last - (count or 1) + 1} to {last}, but "
                f"{self.root} has {len(epochs)}, from {min(epochs)} to {max(epochs)}."
            )
        if count:
            return self._as_there(last, count)
        usual = self._without_dev(last)
        if self._has_own_record or older_folders.has_decoded_with(self.root, usual):
            return self._complete(usual)
        return self._as_there(last, min(usual.count, self._in_a_row(last)))  # as downloaded, with one epoch

    def choose_average(self, dev_errors: Callable[[Average], Mapping[str, float]]) -> Average | None:
        """When training has ended. `dev_errors` gives each head's percentage. None if the choice stands already."""
        if not self.epochs() or self.read(_AVERAGING).get("epoch", -1) >= (last := self.last_epoch()):
            return None
        if not read_history(self.root).dev:  # it was trained without dev, and its scores must not change
            return None
        counts = dict.fromkeys(min(max(int(share * last), 1), self._in_a_row(last)) for share in _AVERAGED_SHARES)
        tried = {count: dev_errors(self._as_there(last, count)) for count in counts}
        totals = {count: sum(percent.values()) for count, percent in tried.items()}
        best = self._as_there(last, next(count for count in counts if totals[count] < min(totals.values()) + _TIE))
        choice = {"epoch": last, "avg": best.count, "use_averaged_model": best.is_running}
        write_json(self.root / _AVERAGING, choice | {"dev": [{"avg": avg, **each} for avg, each in tried.items()]})
        return best

    def _chosen(self, choice: Json) -> Average:
        epoch, count, is_running = choice["epoch"], choice["avg"], choice.get("use_averaged_model")
        if is_running is None and self._epoch(epoch).exists():
            if self._epoch(epoch - count).exists():
                return self._as_there(epoch, count)
            is_running = older_folders.chose_running_average(choice, checkpoints.peek(self._epoch(epoch)))
        return self._files(epoch, count, bool(is_running))

    def _without_dev(self, last: int) -> Average:
        """The last quarter of the epochs. An icefall recipe's one epoch is already an average over its steps."""
        checkpoint = checkpoints.peek(self._epoch(last))
        kept = last + 1 - self.read(_PROVENANCE).get("epochs_from", 1)
        if checkpoints.is_ours(checkpoint):
            return self._files(last, max(min(last // 4, _MOST_AVERAGED_WITHOUT_DEV, kept), 1), is_running=False)
        if self._epoch(last - 1).exists():
            return self._as_there(last, 1)
        return self._files(last, 1, is_running=kept > 1 and running_updates(checkpoint) > 0)

    def _as_there(self, epoch: int, count: int) -> Average:
        """icefall's running average needs the epoch before those averaged, and an update since."""
        before, updates = self._epoch(epoch - count), running_updates(checkpoints.peek(self._epoch(epoch)))
        is_running = bool(updates) and before.exists() and running_updates(checkpoints.peek(before)) < updates
        return self._files(epoch, count, is_running)

    def _files(self, epoch: int, count: int, is_running: bool) -> Average:
        numbers = (epoch - count, epoch) if is_running else range(epoch - count + 1, epoch + 1)
        return Average(epoch, count, list(map(self._epoch, numbers)), is_running)

    def _complete(self, average: Average) -> Average:
        if missing := [path.name for path in average.paths if not path.exists()]:
            raise RecipeError(
                f"{self.root} decodes with --epoch {average.epoch} --avg {average.count}, but lacks {some(missing)}. "
                "Put back what is missing, or name other weights: with --epoch and --avg, or for --finetune-from by "
                "their file."
            )
        return average

    def _in_a_row(self, last: int) -> int:
        epochs = self.epochs()
        return next(count for count in range(last + 2) if last - count not in epochs)

    # What it was made from

    @property
    def _has_own_record(self) -> bool:
        return "base" in self.read(_PROVENANCE)

    def provenance(self) -> Provenance:
        stored = self.read(_PROVENANCE)
        if not self._has_own_record:
            stored = older_folders.provenance(self.root, stored, None if stored else self.latest())
        stored = older_folders.before_augmentation(stored)
        return Provenance(**{each.name: stored[each.name] for each in fields(Provenance) if each.name in stored})

    def start_training(self, now: Provenance, step: int) -> Provenance:
        """The record to save with each checkpoint of a run that trains on from `step`. Its base may not change."""
        if step:
            self.require_base(now.base)
            before = self.provenance()
            now = replace(now, base=before.base and before.base | {"is_named": bool(now.base)}, changes=before.changes)
            if differences := before.differences(now):
                log.info(f"Until step {step:,}, {self.root} was trained {'; '.join(differences)}.")
                now.changes = [*before.changes, {"step": step, "before": differences}]
        else:
            self.save_provenance(now)
        if self.read(_AVERAGING).get("epoch", 0) > max(self.epochs(), default=0):  # it will be trained again
            (self.root / _AVERAGING).unlink()
        OutputFolder(self.root).remove_abandoned()
        return now

    def save_provenance(self, provenance: Provenance) -> None:
        """After saving a checkpoint, and pruning. `epochs_from` tells an epoch that was pruned from one lost since."""
        last = max(self.epochs(), default=0)
        write_json(self.root / _PROVENANCE, asdict(provenance) | {"epochs_from": last + 1 - self._in_a_row(last)})

    def require_made_from(self, now: Provenance) -> None:
        """For a run with nothing left to train, whose model will be taken for the result of this command."""
        self.require_base(now.base)
        record = self.provenance()
        differences = record.differences(now)
        for change in record.changes if self.epochs() else ():
            if change["step"] >= checkpoints.peek(self._epoch(self.last_epoch())).get("batch_idx_train", 0):
                differences += change["before"]  # a longer run was begun, and has not finished an epoch
        self.require_none(differences)

    def require_none(self, differences: list[str]) -> None:
        if differences:
            raise RecipeError(
                f"{self.root} has finished training {'; '.join(differences)}. To train as now asked, use a new "
                "--exp-dir or raise --num-epochs. To decode the model as it is, pass --stage 2."
            )

    def require_base(self, base: Json | None) -> None:
        if base and not self.provenance().started_from(base):
            raise UsageError(
                f"{self.root} already holds a run, which did not start from the weights that --finetune-from names "
                "now. Use a new --exp-dir, or leave that flag out to train on."
            )

    def require_tokenizer(self, bpe_model: Path, remedy: str = "Use a new --exp-dir.") -> None:
        if self.bpe_model.exists() and self.bpe_model.read_bytes() != bpe_model.read_bytes():
            raise UsageError(f"{self.root} was trained with another tokenizer than {bpe_model}. {remedy}")

    def require_no_more_epochs(self, asked: int | None) -> None:
        """Decoding would take the last epoch for the result of a shorter run."""
        if asked and (trained := max(self.epochs(), default=0)) > asked:
            raise RecipeError(
                f"{self.root} has trained {trained} epochs, which is more than --num-epochs {asked}. Leave that flag "
                f"out, or to decode the earlier model pass --stage 2 --epoch {asked}."
            )


@dataclass(frozen=True)
class CachedResult:
    """Kept between the starts of a run. Losing it costs only the time to find it again."""

    path: Path

    def get(self) -> Any:
        with suppress(OSError, RecipeError):
            return read_json(self.path).get("result")

    def put(self, result: Any) -> None:
        with suppress(OSError, TypeError):  # or it holds what JSON cannot
            write_json(self.path, {"result": result})
