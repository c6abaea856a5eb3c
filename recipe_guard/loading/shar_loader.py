"""A DataLoader that gives each cut of a Shar corpus to one rank once an epoch, and a check for loops that index one."""

import itertools
import logging
import math
import numbers
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, partial, wraps
from typing import Any, NamedTuple

from lhotse import CutSet
from lhotse.dataset.dataloading import get_rank, get_world_size
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from recipe_guard.common.console import plural
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.faults import Fault
from recipe_guard.common.files import FORMAT_VERSION, Json, digest
from recipe_guard.data.commands import require_allowed
from recipe_guard.data.foreign_cuts import build_cut
from recipe_guard.data.layout import DEFAULT_BUFFER_SIZE
from recipe_guard.data.shar import PathLike, Survey, find_shards
from recipe_guard.guards.batch_checks import GuardedDataset
from recipe_guard.loading.buckets import Buckets
from recipe_guard.loading.shar_plan import Batching, Catalog, Plan, cost_of
from recipe_guard.runtime.loader_workers import unchanged

log = logging.getLogger(__name__)


Source = PathLike | Mapping[str, Iterable[PathLike]]
Collate = Callable[[list[Any], int], Any]  # the cuts, and the number of their batch in this pass

_SAFE_OPTIONS = ("pin_memory", "prefetch_factor", "timeout", "worker_init_fn", "multiprocessing_context", "generator")

_FREE_LOOKUPS = 2  # of each CutSet: a look at a cut or two is no loop
_COUNT = "_recipe_guard_lookups"

_EXPLANATION = """\
{place} indexes a lazy CutSet again and again, now with cuts[{index}]. A lazy CutSet has no index, so each lookup \
reads it from its start, and a pass over N cuts reads N * N / 2 of them: 500 times the work for 1,000 cuts. \
Iterate instead:

    for cut in cuts: ...

To train from Shar, let the dataset's __getitem__ take the CutSet of one batch, and write:

    for batch in recipe_guard.shar_loader(shar_dir, dataset, max_duration=200): ...

If the cuts fit in memory, `cuts = cuts.to_eager()` makes indexing fast."""


def shar_loader(
    shards: Source | Iterable[Source],
    dataset: Any,
    *,
    max_duration: float | None = None,
    batch_size: int | None = None,
    num_buckets: int = 30,
    num_workers: int = 0,
    shuffle: bool = True,
    buffer_size: int = DEFAULT_BUFFER_SIZE,
    seed: int = 0,
    fields: Collection[str] | None = None,
    keep: Callable[[Any], bool] | None = None,
    allow_pipes: bool | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    **loader_options: Any,
) -> "SharLoader":
    """A DataLoader of `dataset[cuts]`, where `cuts` is the CutSet of one batch. See docs/shar.md.

    `shards` is a Shar folder, lists of files by field, or several of either. A batch holds up to `max_duration`
    padded seconds and up to `batch_size` cuts. `keep(cut)` chooses cuts by their manifest, before any is loaded.
    `allow_pipes` is as the flag, with None for auto: a cut that carries another command than a decoder's raises.

    Every rank gets the same number of steps: one that has run out of cuts gets None.
    """
    if isinstance(dataset, type) or not hasattr(dataset, "__getitem__"):
        raise TypeError(f"dataset is {dataset!r}; it must be an object whose __getitem__ makes a batch of a CutSet.")
    if unknown := [name for name in loader_options if name not in _SAFE_OPTIONS]:
        raise TypeError(f"shar_loader does not take {unknown[0]}. To DataLoader it passes {', '.join(_SAFE_OPTIONS)}.")
    if max_duration is None and batch_size is None:
        raise ValueError("Give max_duration, batch_size or both.")
    if max_duration is not None and not 0 < max_duration < math.inf:
        raise ValueError(f"max_duration is {max_duration}; it must be above 0.")
    given = {name: n for name, n in {"batch_size": batch_size, "world_size": world_size}.items() if n is not None}
    for name, count in (given | {"num_buckets": num_buckets, "buffer_size": buffer_size}).items():
        if not isinstance(count, numbers.Integral) or count < 1:
            raise ValueError(f"{name} is {count}; it must be above 0, and a whole number.")

    sources: Iterable[Any] = [shards] if isinstance(shards, str | os.PathLike | Mapping) else shards
    fields = [fields] if isinstance(fields, str) else fields
    found = [shard for source in sources for shard in find_shards(source, fields)]
    catalog = Catalog(found, partial(_kept, keep))
    if not catalog.usable.any():
        raise RecipeError(f"No cut is left to use in {shards}, of {len(catalog.seconds):,} that it lists.")
    if catalog.repeated_ids:
        log.warning(f"{shards} repeats {plural(catalog.repeated_ids, 'cut id')}. Is a shard there twice?")
    buckets = _buckets(catalog.seconds[catalog.usable], max_duration, batch_size, num_buckets)
    return SharLoader(
        catalog,
        Batching(buckets, buffer_size, seed, shuffle),
        partial(_look_up, dataset, allow_pipes),
        guarded=isinstance(dataset, GuardedDataset),
        rank=rank,
        world_size=world_size,
        num_workers=num_workers,
        **loader_options,
    )


def _kept(keep: Callable[[Any], bool] | None, _: int, found: Survey) -> list[bool]:
    return [keep is None or bool(keep(build_cut(cut))) for cut in found.cuts]


def _look_up(dataset: Any, allow_pipes: bool | None, cuts: list[Any], _: int) -> Any:
    for cut in cuts:
        require_allowed(cut, allow_pipes, cut.shard_origin)
    return dataset[CutSet(cuts)]


def _buckets(seconds: Any, max_duration: float | None, batch_size: int | None, most: int) -> Buckets:
    buckets = Buckets.for_corpus(seconds, max_duration, most) if max_duration else Buckets((math.inf,), (len(seconds),))
    return Buckets(buckets.bounds, tuple(min(size, batch_size or size) for size in buckets.sizes))


class _Leg(NamedTuple):
    """A stretch of an epoch that was read with the same ranks and workers."""

    ranks: int
    workers: int
    steps: int


class SharLoader(DataLoader[Any]):
    """A pass runs to the end of the epoch, from its start or from a loaded state. The next pass is the next epoch."""

    def __init__(
        self,
        catalog: Catalog,
        batching: Batching,
        collate: Collate,
        guarded: bool,
        rank: int | None,
        world_size: int | None,
        **options: Any,
    ) -> None:
        """With `guarded`, a cut that a shard loses on the way is handed on among the batch's faults."""
        self._stream = _Stream(collate)
        super().__init__(self._stream, batch_size=None, collate_fn=unchanged, **options)
        self._catalog, self._batching, self._guarded = catalog, batching, guarded
        self._rank, self._world_size = rank, world_size
        self._fingerprint = digest(catalog.fingerprint, batching)
        self._lost = {fault.id: fault for fault in catalog.lost}
        self._start(0, [])
        if len(catalog.shards) < (readers := math.prod(self._readers())):
            log.warning(
                f"{plural(len(catalog.shards), 'shard')} for {readers} readers (ranks times workers). Each cut is "
                "still used once, but readers have to skip through a shard to their part. Smaller shards are faster."
            )

    @property
    def lost(self) -> list[Fault]:
        """What damaged shards have cost: all that the first check found, and what this rank has met since."""
        return list(self._lost.values())

    def set_epoch(self, epoch: int) -> None:
        """Naming the epoch of a loaded state keeps the place in it."""
        if epoch != self.epoch or self._is_finished:
            self._start(epoch, [])

    def state_dict(self) -> Json:
        """The place after the last batch that was handed out. It is the same on every rank."""
        place = {"epoch": self.epoch, "legs": [list(leg) for leg in self._reached]}
        return place | {"fingerprint": self._fingerprint, "format_version": FORMAT_VERSION}

    def load_state_dict(self, state: Json) -> None:
        """With other numbers of ranks or workers, what is left of the epoch is shared out anew."""
        if not {"epoch", "legs", "fingerprint"} <= state.keys():
            raise ValueError(f"This is not the state_dict of a shar_loader: it has the keys {list(state)}.")
        legs = [_Leg(*leg) for leg in state["legs"]]
        if legs and state["fingerprint"] != self._fingerprint:
            log.warning(f"The cuts or the batching differ from the saved ones, so epoch {state['epoch']} starts again.")
            legs = []
        self._start(state["epoch"], legs)

    def __len__(self) -> int:
        plan, _, leg = self._resume()
        return plan.steps - leg.steps

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        plan, earlier, leg = self._resume()
        next_epoch = self.epoch + 1
        if self._rank is None and leg.ranks not in (1, get_world_size()):
            raise ValueError(f"world_size is {leg.ranks}, which no process group here has, so give the rank too.")
        rank = get_rank() if self._rank is None else self._rank
        if not 0 <= rank < leg.ranks:
            raise ValueError(f"rank is {rank}; with a world_size of {leg.ranks} it must be from 0 to {leg.ranks - 1}.")
        self._stream.read = partial(plan.read, leg.steps, rank)
        loaded: Iterator[tuple[Any, list[Fault]]] = itertools.chain(super().__iter__(), itertools.repeat((None, [])))
        for step, (batch, faults) in zip(range(leg.steps, plan.steps), loaded, strict=False):
            self._reached = [*earlier, leg._replace(steps=step + 1)]
            self._is_finished = step + 1 == plan.steps  # a caller who counts its batches never asks for one more
            if faults:
                batch = self._report(faults, batch)
            if batch is not None or leg.ranks > 1:
                yield batch
        self._start(next_epoch, [])

    def _start(self, epoch: int, legs: list[_Leg]) -> None:
        self.epoch, self._legs, self._reached, self._is_finished = epoch, legs, legs, False
        self._planned: tuple[Plan, list[_Leg], _Leg] | None = None

    def _readers(self) -> tuple[int, int]:
        # Asked each time: had the loader been made before the process group, every rank would read everything.
        return self._world_size or get_world_size(), max(self.num_workers, 1)

    def _resume(self) -> tuple[Plan, list[_Leg], _Leg]:
        """The plan for the present readers, the legs before it, and how far along it they are."""
        if self._is_finished:
            self._start(self.epoch + 1, [])
        readers = self._readers()
        if not self._planned or self._planned[2][:2] != readers:
            earlier, streams = list(self._legs), self._catalog.streams(self._batching, self.epoch)
            current = earlier.pop() if earlier and earlier[-1][:2] == readers else _Leg(*readers, steps=0)
            for leg in earlier:
                plan = Plan(self._catalog, streams, self._batching, self.epoch, leg.ranks, leg.workers)
                streams = plan.streams_after(leg.steps)
            self._planned = Plan(self._catalog, streams, self._batching, self.epoch, *readers), earlier, current
        return self._planned

    def _report(self, faults: list[Fault], batch: Any) -> Any:
        self._lost |= {fault.id: fault for fault in faults}
        if self._guarded:
            return (batch or {}) | {"faults": [*(batch or {}).get("faults", ()), *faults]}
        for detail in dict.fromkeys(fault.detail for fault in faults):
            alike = [fault for fault in faults if fault.detail == detail]
            log.warning(f"{alike[0]} {cost_of(alike)}")
        return batch


class _Stream(IterableDataset[tuple[Any, list[Fault]]]):
    """Runs in each worker."""

    read: Callable[[int], Iterator[tuple[int, list[Any]]]]  # set before each pass

    def __init__(self, collate: Collate) -> None:
        self._collate = collate

    def __iter__(self) -> Iterator[tuple[Any, list[Fault]]]:
        for number, items in self.read(info.id if (info := get_worker_info()) else 0):
            cuts = [item for item in items if not isinstance(item, Fault)]
            yield self._collate(cuts, number) if cuts else None, [item for item in items if isinstance(item, Fault)]


@cache
def forbid_lazy_indexing() -> None:
    """From now on, in this process and those that it forks, repeated integer indexing of a lazy CutSet raises."""
    look_up = CutSet.__getitem__

    @wraps(look_up)
    def checked(cuts: Any, index: Any) -> Any:
        # cuts[0] reads one cut, and is the usual way to learn a sampling rate.
        if cuts.is_lazy and isinstance(index, numbers.Integral) and index != 0:
            caller = sys._getframe(1)
            if not caller.f_globals.get("__name__", "").startswith("lhotse."):  # as in CutSet.sample
                setattr(cuts, _COUNT, count := getattr(cuts, _COUNT, 0) + 1)
                if count > _FREE_LOOKUPS:
                    place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
                    raise RecipeError(_EXPLANATION.format(place=place, index=index))
        return look_up(cuts, index)

    CutSet.__getitem__ = checked
