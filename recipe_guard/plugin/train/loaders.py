"""A training script's data loaders: tried out before they are built, and proof against a cut that does not load."""

import logging
import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch import Tensor

from recipe_guard.common.batch import Batch
from recipe_guard.common.budget import Amount
from recipe_guard.common.console import plural
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.guards.dataset import GuardedDataset
from recipe_guard.plugin.script.manifests import source_of
from recipe_guard.plugin.script.patching import Arguments, Script, hooked
from recipe_guard.plugin.train.admission import Admission
from recipe_guard.plugin.train.books import Books
from recipe_guard.plugin.train.sampler_dry_run import Rehearsal, holder_of, rehearse

log = logging.getLogger(__name__)

_ENOUGH_OF_AN_EPOCH = 0.8  # of the utterances; `drop_last` costs each bucket its last batch
_FEW_BATCHES = 10
_PADDING_COPY = re.compile(r"_dup\d+$")  # lhotse fills the ranks' last batches with these


class ScriptDataset(GuardedDataset):
    def __getitem__(self, cuts: Any) -> Batch:
        batch = super().__getitem__(cuts)
        if "inputs" not in batch:  # the script looks at these before any guard sees the batch
            return batch | {"supervisions": {"text": [], "cut": list(cuts)}}
        if "cut_ids" in batch:
            sources = {cut.id: source_of(cut) for cut in cuts}
            batch["sources"] = [sources.get(name, "") for name in batch["cut_ids"]]
            batch["cut_ids"] = [_PADDING_COPY.sub("", name) for name in batch["cut_ids"]]
        return batch


def for_a_script(batch: Batch) -> Batch:
    """Scripts change lengths in place, and a batch may have to be run again."""
    columns = batch["supervisions"].items()
    return batch | {
        "supervisions": {name: each.clone() if isinstance(each, Tensor) else each for name, each in columns}
    }


def guard_dataset(loader: Any) -> None:
    holder = holder_of(loader)
    vars(holder)["dataset"] = ScriptDataset(holder.dataset)  # a DataLoader refuses the assignment


def intercept_loaders(script: Script, hook: Callable[[str, Callable[..., Any], Arguments], Any]) -> bool:
    """Have each `*dataloaders` method go through `hook(its name, ...)`. Returns whether there are any."""
    methods = script.methods("dataloaders")
    for owner, name in methods:
        setattr(owner, name, hooked(vars(owner)[name], partial(hook, name)))
    return bool(methods)


def refuse_concatenation(args: Any) -> None:
    if getattr(args, "concatenate_cuts", False):
        raise UsageError(
            "--concatenate-cuts joins utterances into one row of a batch, where none can be told from another. "
            "Pass --concatenate-cuts false."
        )


class TrainingLoaders:
    def __init__(self, books: Books, admission: Admission, own_splits: Collection[str]) -> None:
        self._books, self._admission, self._own_splits = books, admission, own_splits
        self.spare: list[Any] = []  # dev loaders that own data leaves empty
        self.rehearsals: dict[str, list[Rehearsal]] = {"train": [], "dev": []}

    def build(self, method: str, build: Callable[..., Any], arguments: Arguments) -> Any:
        split, args = "train" if method.startswith("train") else "dev", getattr(arguments["self"], "args", None)
        refuse_concatenation(args)
        if split in self._own_splits and self.rehearsals[split]:
            return self._second_loader(split, build, arguments)
        log.info(f"{split}: reading the cuts once, for a dry run of the sampler.")
        from_the_start = {name: None if name == "sampler_state_dict" else value for name, value in arguments.items()}
        trial = partial(rehearse, partial(build, **from_the_start))
        if rehearsal := trial():
            self._account_for(split, rehearsal.offered)
            rehearsal = self._fill_the_epoch(rehearsal, trial, args) if split == "train" else rehearsal
            self.rehearsals[split].append(rehearsal)
        else:
            log.warning(f"{split}: the loader has no lhotse sampler, so it gets neither a dry run nor an OOM scan.")
        loader = build(**arguments)
        if rehearsal:
            guard_dataset(loader)
        self._admission.take_faults()  # the same ones again
        return loader

    def _second_loader(self, split: str, build: Callable[..., Any], arguments: Arguments) -> Any:
        if split == "train":
            raise UsageError("This recipe trains on two corpora at once, so --train-cuts cannot stand in for its data.")
        self.spare.append(build(**arguments))
        return self.spare[-1]

    def _account_for(self, split: str, offered: Amount) -> None:
        record, faults = self._books.record, self._admission.take_faults()
        total = record.expected.get(split, Amount())  # a script may have several loaders for a split
        total.add(offered.seconds + sum(fault.seconds for fault in faults), offered.utterances + len(faults))
        self._books.leave_out(split, total, faults)
        if not offered.utterances:
            raise RecipeError(f"{split}: no cut is left to use, of {len(faults):,}. {record.folder} says why.")
        self._books.train_cuts += offered.utterances * (split == "train")
        log.info(f"{split}: using {offered} of {offered.utterances + len(faults):,}.")

    def _fill_the_epoch(self, rehearsal: Rehearsal, trial: Callable[[], Rehearsal | None], args: Any) -> Rehearsal:
        """With few cuts for each bucket, `drop_last` throws most of an epoch away, or all of it."""
        total, changes = rehearsal.offered.utterances, dict[str, Any]()
        at_first = batched = sum(self._books.ranks.gather(rehearsal.batched))
        while batched < _ENOUGH_OF_AN_EPOCH * total and (change := _next_remedy(args)):
            changes |= change
            vars(args).update(change)
            rehearsal = trial() or rehearsal
            batched = sum(self._books.ranks.gather(rehearsal.batched))
        if changes:
            flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changes.items())
            log.warning(
                f"Sampler dry run: an epoch would have held {at_first:,} of {plural(total, 'utterance')}. "
                f"Using {flags}, with which it holds {batched:,}."
            )
        if not rehearsal.batches:
            raise RecipeError("Sampler dry run: an epoch holds no batch. Lower --max-duration.")
        batches = f"Sampler dry run: an epoch has {plural(rehearsal.batches, 'batch')}"
        if rehearsal.batches < _FEW_BATCHES:
            log.warning(f"{batches}, too few to learn much from. Lower --max-duration.")
        else:
            log.info(f"{batches}, with {batched:,} of {plural(total, 'utterance')}.")
        return rehearsal


def _next_remedy(args: Any) -> dict[str, Any]:
    if getattr(args, "num_buckets", 0) > 2 and getattr(args, "bucketing_sampler", True):
        return {"num_buckets": max(args.num_buckets // 2, 2)}
    return {"drop_last": False} if getattr(args, "drop_last", False) else {}
