"""Resuming an epoch where its checkpoint was saved.

icefall restores the sampler, and then its OOM scan starts it afresh. The saved sampler is also ahead of the training,
by the batches that the loader's workers had in hand.
"""

import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from recipe_guard.plugin.script.loaders import holder_of

log = logging.getLogger(__name__)


class EpochPosition:
    def __init__(self) -> None:
        self.batches_done: int | None = None  # None between epochs
        self._to_pass_over = 0

    def restore(self, sampler_state: Mapping[str, Any]) -> None:
        self._to_pass_over = _epoch_statistics(sampler_state).get("kept_batches", 0)

    def correct(self, checkpoint: Mapping[str, Any]) -> None:
        if self.batches_done is not None and (statistics := _epoch_statistics(checkpoint.get("sampler") or {})):
            statistics["kept_batches"] = self.batches_done

    def rest_of_epoch(self, loader: Any, params: Mapping[str, Any]) -> Any:
        """The loader, less what an earlier start trained on. None if that was the whole epoch."""
        self.batches_done, self._to_pass_over = self._to_pass_over, 0
        if not self.batches_done or params.get("cur_batch_idx"):  # such a script passes over them itself
            return loader
        log.info(f"Resuming after batch {self.batches_done:,} of the epoch.")
        sampler = holder_of(loader).sampler
        for _ in itertools.islice(sampler, self.batches_done):
            pass
        sampler._just_restored_state = True  # as lhotse marks one that must not start again
        batches = iter(loader)
        first = next(batches, None)
        return None if first is None else StartedLoader(loader, itertools.chain([first], batches))


class StartedLoader:
    def __init__(self, loader: Any, batches: Iterator[Any]) -> None:
        self._loader, self._batches = loader, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _epoch_statistics(sampler_state: Mapping[str, Any]) -> dict[str, Any]:
    diagnostics = sampler_state.get("diagnostics", {})
    statistics: dict[str, Any] = diagnostics.get("stats_per_epoch", {}).get(diagnostics.get("current_epoch"), {})
    return statistics
