"""A training script's data loaders: tried out before they are built."""

import logging
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from recipe_guard.common.console import plural
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.options import flag_of
from recipe_guard.plugin.script.loaders import guard_dataset, refuse_concatenation
from recipe_guard.plugin.script.patching import Arguments
from recipe_guard.plugin.train.cuts import ScriptCuts
from recipe_guard.plugin.train.run_state import RunState
from recipe_guard.plugin.train.sampler_dry_run import SamplerDryRun, dry_run_sampler

log = logging.getLogger(__name__)

_ENOUGH_OF_AN_EPOCH = 0.8  # of the utterances; `drop_last` costs each bucket its last batch
_FEW_BATCHES = 10


class TrainingLoaders:
    def __init__(self, state: RunState, cuts: ScriptCuts, own_splits: Collection[str]) -> None:
        self._state, self._cuts, self._own_splits = state, cuts, own_splits
        self.spare: list[Any] = []  # dev loaders that own data leaves empty
        self.dry_runs: dict[str, list[SamplerDryRun]] = {"train": [], "dev": []}

    def build(self, method: str, build: Callable[..., Any], arguments: Arguments) -> Any:
        split, args = "train" if method.startswith("train") else "dev", getattr(arguments["self"], "args", None)
        refuse_concatenation(args)
        if split in self._own_splits and self.dry_runs[split]:
            return self._second_loader(split, build, arguments)
        log.info(f"{split}: reading the cuts once, for a dry run of the sampler.")
        from_the_start = {name: None if name == "sampler_state_dict" else value for name, value in arguments.items()}
        trial = partial(dry_run_sampler, partial(build, **from_the_start))
        if dry_run := trial():
            self._cuts.account_for(split, dry_run.offered)
            if split == "train":
                self._state.train_cuts += dry_run.offered.utterances
                dry_run = self._fill_the_epoch(dry_run, trial, args)
            self.dry_runs[split].append(dry_run)
        else:
            log.warning(f"{split}: the loader has no lhotse sampler, so it gets neither a dry run nor an OOM scan.")
        loader = build(**arguments)
        if dry_run:
            guard_dataset(loader)
        self._cuts.drop_notes()  # building it took the same ones again
        return loader

    def _second_loader(self, split: str, build: Callable[..., Any], arguments: Arguments) -> Any:
        if split == "train":
            raise UsageError("This recipe trains on two corpora at once, so --train-cuts cannot stand in for its data.")
        self.spare.append(build(**arguments))
        return self.spare[-1]

    def _fill_the_epoch(
        self, dry_run: SamplerDryRun, trial: Callable[[], SamplerDryRun | None], args: Any
    ) -> SamplerDryRun:
        """With few cuts for each bucket, `drop_last` throws most of an epoch away, or all of it."""
        total, changes = dry_run.offered.utterances, dict[str, Any]()
        at_first = batched = sum(self._state.rules.ranks.gather(dry_run.batched))
        while batched < _ENOUGH_OF_AN_EPOCH * total and (change := _next_remedy(args)):
            changes |= change
            vars(args).update(change)
            dry_run = trial() or dry_run
            batched = sum(self._state.rules.ranks.gather(dry_run.batched))
        if changes:
            flags = " ".join(f"{flag_of(name)} {value}" for name, value in changes.items())
            log.warning(
                f"Sampler dry run: an epoch would have held {at_first:,} of {plural(total, 'utterance')}. "
                f"Using {flags}, with which it holds {batched:,}."
            )
        if not dry_run.batches:
            raise RecipeError("Sampler dry run: an epoch holds no batch. Lower --max-duration.")
        batches = f"Sampler dry run: an epoch has {plural(dry_run.batches, 'batch')}"
        if dry_run.batches < _FEW_BATCHES:
            log.warning(f"{batches}, too few to learn much from. Lower --max-duration.")
        else:
            log.info(f"{batches}, with {batched:,} of {plural(total, 'utterance')}.")
        return dry_run


def _next_remedy(args: Any) -> dict[str, Any]:
    if getattr(args, "num_buckets", 0) > 2 and getattr(args, "bucketing_sampler", True):
        return {"num_buckets": max(args.num_buckets // 2, 2)}
    return {"drop_last": False} if getattr(args, "drop_last", False) else {}
