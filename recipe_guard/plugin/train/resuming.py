"""Stopping a script in mid-epoch, and having it go on from where it last saved.

icefall restores the sampler, and then its OOM scan starts it afresh. The saved sampler is also ahead of the training,
by the batches that the loader's workers had in hand.
"""

import inspect
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from recipe_guard.experiment.folder import Experiment
from recipe_guard.plugin.script.loaders import holder_of
from recipe_guard.plugin.script.patching import Arguments, Script
from recipe_guard.runtime import activity
from recipe_guard.runtime.supervisor import as_at_first_start

log = logging.getLogger(__name__)


def resume_after_restart(args: Any, rank: int) -> None:
    """Point the script's flags at the last checkpoint that this job has saved. Older ones may be another run's."""
    if not hasattr(args, "exp_dir"):
        return
    experiment = Experiment(Path(args.exp_dir))
    flags = {path: {"start_epoch": epoch + 1, "start_batch": 0} for epoch, path in experiment.epochs().items()}
    if _resumes_in_mid_epoch(vars(args)):
        flags |= {path: {"start_batch": step} for step, path in experiment.steps().items()}
    saved_at = {path.name: path.stat().st_mtime_ns for path in flags}
    at_first = as_at_first_start(saved_at, rank)
    if own := [path for path in flags if at_first.get(path.name) != saved_at[path.name]]:
        last = max(own, key=lambda path: (saved_at[path.name], "start_epoch" in flags[path]))
        resuming = flags[last] | {"do_finetune": False}  # with it, finetune.py insists on starting anew
        vars(args).update({name: value for name, value in resuming.items() if hasattr(args, name)})


def save_in_mid_epoch(script: Script, epoch_arguments: Arguments, rank: int) -> str:
    """As the script does at --save-every-n. Returns the flag that resumes."""
    params, save = epoch_arguments["params"], script.get("save_checkpoint_with_global_batch_idx")
    if not save or not _resumes_in_mid_epoch(params):
        return f"--start-epoch {params['cur_epoch']}"
    step, sampler = params["batch_idx_train"], getattr(epoch_arguments["train_dl"], "sampler", None)
    known = epoch_arguments | {"out_dir": params["exp_dir"], "global_batch_idx": step, "sampler": sampler, "rank": rank}
    save(**{name: known[name] for name in inspect.signature(save).parameters if name in known})
    return f"--start-batch {step}"


def _resumes_in_mid_epoch(flags: Mapping[str, Any]) -> bool:
    return "start_batch" in flags and "do_finetune" not in flags


class EpochPosition:
    def __init__(self) -> None:
        self.batches_done: int | None = None  # None between epochs
        self.to_pass_over = 0  # in the next epoch, since an earlier start trained on them

    def restore(self, sampler_state: Mapping[str, Any]) -> None:
        self.to_pass_over = _epoch_statistics(sampler_state).get("kept_batches", 0)

    def correct(self, checkpoint: Mapping[str, Any]) -> None:
        if self.batches_done is not None and (statistics := _epoch_statistics(checkpoint.get("sampler") or {})):
            statistics["kept_batches"] = self.batches_done

    def rest_of_epoch(self, loader: Any, params: Mapping[str, Any]) -> Any:
        """The loader, less what an earlier start trained on. None if that was the whole epoch."""
        self.batches_done, self.to_pass_over = self.to_pass_over, 0
        if not self.batches_done or params.get("cur_batch_idx"):  # such a script passes over them itself
            return loader
        log.info(f"Resuming after batch {self.batches_done:,} of the epoch.")
        sampler = holder_of(loader).sampler
        for _ in itertools.islice(sampler, self.batches_done):
            activity.advanced()
        sampler._just_restored_state = True  # as lhotse marks one that must not start again
        with activity.doing(activity.WAITING_FOR_DATA):
            batches = iter(loader)
            first = next(batches, None)
        return None if first is None else itertools.chain([first], batches)


class LoaderWith:
    """The loader in all but its batches."""

    def __init__(self, loader: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._batches = loader, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _epoch_statistics(sampler_state: Mapping[str, Any]) -> dict[str, Any]:
    diagnostics = sampler_state.get("diagnostics", {})
    statistics: dict[str, Any] = diagnostics.get("stats_per_epoch", {}).get(diagnostics.get("current_epoch"), {})
    return statistics
