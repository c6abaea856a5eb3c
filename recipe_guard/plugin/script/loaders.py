"""A script's data loaders, made proof against a cut that does not load."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from lhotse.dataset import IterableDatasetWrapper
from torch import Tensor

from recipe_guard.common.batch import Batch
from recipe_guard.common.errors import UsageError
from recipe_guard.guards.dataset import GuardedDataset
from recipe_guard.plugin.script.manifests import source_of
from recipe_guard.plugin.script.patching import Arguments, Script, hooked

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


def holder_of(loader: Any) -> Any:
    """The object that has the lhotse `dataset` and `sampler`."""
    return loader.dataset if isinstance(loader.dataset, IterableDatasetWrapper) else loader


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
