"""A dry run of a script's sampler: what an epoch would hold, and which of its batches need the most memory."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from lhotse import CutSet
from lhotse.dataset.sampling.base import CutSampler
from lhotse.lazy import LazyRepeater

from recipe_guard.common.budget import Amount
from recipe_guard.plugin.script.loaders import holder_of
from recipe_guard.runtime.random_streams import same_random_streams

_LINKS = ("cuts", "data_source", "_orig_items", "iterator", "iterators")  # lhotse's names for what a thing reads from


@dataclass
class SamplerDryRun:
    # Of a loader made for the purpose, so that using them leaves the real one's random state alone.
    dataset: Any
    sampler: Any
    offered: Amount = field(default_factory=Amount)  # to the sampler
    batched: int = 0  # utterances, in this rank's batches
    batches: int = 0
    worst: list[Any] = field(default_factory=list)  # CutSets


def dry_run_sampler(build_loader: Callable[[], Any]) -> SamplerDryRun | None:
    """None if the loader has no lhotse sampler."""
    with same_random_streams(torch.device("cpu")), _quietly():
        loader = build_loader()
        holder = holder_of(loader)
        if not isinstance(sampler := holder.sampler, CutSampler):
            return None
        dry_run, last_id = SamplerDryRun(holder.dataset, sampler), None

        offered = Amount()

        def count(cut: Any) -> bool:
            nonlocal last_id
            if cut.id != last_id:  # a sampler may put back the cut that did not fit
                offered.add(cut.duration)
            last_id = cut.id
            return True

        worst: dict[int, tuple[tuple[float, ...], Any]] = {}
        with _once_through(sampler):
            for cuts in sampler.filter(count):
                dry_run.batches += 1
                dry_run.batched += len(cuts)
                for measure, size in enumerate(_sizes(cuts)):
                    if measure not in worst or size > worst[measure][0]:
                        worst[measure] = size, cuts
    dry_run.offered = replace(offered)  # a copy, which a further pass leaves alone
    dry_run.worst = list({id(cuts): cuts for _, cuts in worst.values()}.values())
    return dry_run


def _sizes(cuts: Any) -> list[tuple[float, ...]]:
    """As attention, the convolutions and the transducer's decoder each see a batch."""
    longest = max(cut.duration for cut in cuts)
    letters = max(sum(len(supervision.text or "") for supervision in cut.supervisions) for cut in cuts)
    return [(len(cuts) * longest**2,), (len(cuts) * longest,), (len(cuts) * letters, longest)]


@contextmanager
def _quietly() -> Iterator[None]:
    """The script would log everything twice."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def _once_through(sampler: Any) -> Iterator[None]:
    """Recipes that mix two corpora repeat the second without end."""
    endless = [part for part in _parts(sampler) if isinstance(part, LazyRepeater) and part.times is None]
    for repeater in endless:
        repeater.times = 1
    try:
        yield
    finally:
        for repeater in endless:
            repeater.times = None


def _parts(pipeline: Any) -> Iterator[Any]:
    """The lazy iterators that a sampler or a CutSet is made of."""
    yield pipeline
    if isinstance(pipeline, CutSet):
        parts = [pipeline.data] if pipeline.is_lazy else []
    elif isinstance(pipeline, list | tuple):
        parts = list(pipeline)
    else:
        parts = [part for name, part in getattr(pipeline, "__dict__", {}).items() if name in _LINKS]
    for part in parts:
        yield from _parts(part)
