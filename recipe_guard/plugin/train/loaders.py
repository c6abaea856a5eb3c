"""A training script's data loaders: tried out before they are built."""

import itertools
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import lhotse
import torch
from lhotse import CutSet
from lhotse.dataset.sampling.base import CutSampler
from lhotse.lazy import LazyRepeater

from recipe_guard.common.budget import Amount
from recipe_guard.common.console import plural
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.faults import Fault
from recipe_guard.common.files import Json, digest, file_digest
from recipe_guard.common.options import flag_of
from recipe_guard.data.cut_table import AUDIO_HASH
from recipe_guard.experiment.provenance import Provenance
from recipe_guard.plugin.options import ExecOptions
from recipe_guard.plugin.script.loaders import guard_dataset, holder_of, refuse_concatenation
from recipe_guard.plugin.script.manifests import Manifest, allowed
from recipe_guard.plugin.script.patching import Arguments, Script
from recipe_guard.plugin.train.augmenting import augment_loader
from recipe_guard.plugin.train.cuts import ScriptCuts
from recipe_guard.plugin.train.run_state import RunState
from recipe_guard.runtime.loader_workers import workers_beside_a_gpu
from recipe_guard.runtime.random_streams import same_random_streams

log = logging.getLogger(__name__)

_ENOUGH_OF_AN_EPOCH = 0.8  # of the utterances; `drop_last` costs each bucket its last batch
_FEW_BATCHES = 10
_REMEDIED = ("num_buckets", "drop_last")
_LINKS = ("cuts", "data_source", "_orig_items", "iterator", "iterators")  # lhotse's names for what a thing reads from


@dataclass
class SamplerDryRun:
    """What an epoch would hold, and which of its batches need the most memory."""

    # Of a loader made for the purpose, so that using them leaves the real one's random state alone.
    dataset: Any
    sampler: Any
    offered: Provenance = field(default_factory=Provenance)  # the cuts that the sampler is given
    seconds: float = 0.0  # of those
    batched: int = 0  # utterances, in this rank's batches
    batches: int = 0
    worst: list[Any] = field(default_factory=list)  # CutSets

    def manifests(self) -> list[Path] | None:
        """The files that the sampler reads. None if some of its cuts come from elsewhere."""
        parts = list(_parts(self.sampler))
        if any(isinstance(part, CutSet) and not part.is_lazy for part in parts):
            return None
        paths = [getattr(part.iterator.data, "path", None) for part in parts if isinstance(part, Manifest)]
        files = [Path(path) for path in paths if path and Path(path).is_file()]
        return files if files and len(files) == len(paths) else None

    def run(self) -> None:
        last_id, is_counting = None, True

        def count(cut: Any) -> bool:
            nonlocal last_id
            if is_counting and cut.id != last_id:  # a sampler may put back the cut that did not fit
                audio_hash = "".join(str((each.custom or {}).get(AUDIO_HASH, "")) for each in cut.supervisions)
                text = " ".join(each.text or "" for each in cut.supervisions)
                self.offered.add(cut.id, cut.duration, text, audio_hash)
                self.seconds += cut.duration
            last_id = cut.id
            return True

        worst: dict[int, tuple[tuple[float, ...], Any]] = {}
        with _unnoticed(), _once_through(self.sampler):
            for cuts in self.sampler.filter(count):
                self.batches += 1
                self.batched += len(cuts)
                for measure, size in enumerate(_demands(cuts)):
                    if measure not in worst or size > worst[measure][0]:
                        worst[measure] = size, cuts
        is_counting = False
        self.worst = list({id(cuts): cuts for _, cuts in worst.values()}.values())

    def to_json(self) -> Json:
        counts = {"seconds": self.seconds, "batched": self.batched, "batches": self.batches}
        return {"offered": asdict(self.offered), "worst": [list(cuts.to_dicts()) for cuts in self.worst], **counts}

    def restore(self, stored: Json) -> None:
        self.seconds, self.batched, self.batches = stored["seconds"], stored["batched"], stored["batches"]
        self.offered, self.worst = Provenance(**stored["offered"]), list(map(CutSet.from_dicts, stored["worst"]))


class TrainingLoaders:
    def __init__(
        self, state: RunState, cuts: ScriptCuts, own_splits: Collection[str], script: Script, options: ExecOptions
    ) -> None:
        self._script, self._accelerated, self._augmenting = script, options.is_accelerated(), options.augmenting
        self._state, self._cuts, self._own_splits = state, cuts, own_splits
        self.spare: list[Any] = []  # dev loaders that own data leaves empty
        self.dry_runs: dict[str, list[SamplerDryRun]] = {"train": [], "dev": []}

    def build(self, method: str, build: Callable[..., Any], arguments: Arguments) -> Any:
        split, args = "train" if method.startswith("train") else "dev", getattr(arguments["self"], "args", None)
        refuse_concatenation(args)
        if split in self._own_splits and self.dry_runs[split]:
            return self._second_loader(split, build, arguments)
        if sampler_state := arguments.get("sampler_state_dict"):
            self._state.position.restore(sampler_state)
            arguments = arguments | {"sampler_state_dict": None}
        trial = partial(self._dry_run, split, partial(build, **arguments), args)
        if dry_run := trial():
            version = digest(dry_run.offered, [file_digest(path) for path in dry_run.manifests() or ()])
            self._cuts.account_for(split, Amount(dry_run.offered.utterances, dry_run.seconds), version)
            if split == "train":
                self._state.provenance.merge(dry_run.offered)
                dry_run = self._fill_the_epoch(dry_run, trial, args)
            else:
                self._state.dev_cuts.merge(dry_run.offered)
            self.dry_runs[split].append(dry_run)
        else:
            log.warning(f"{split}: the loader has no lhotse sampler, so it gets neither a dry run nor an OOM scan.")
            self._account_without_a_sampler(split, [each for each in arguments.values() if isinstance(each, CutSet)])
        loader = build(**arguments)
        if dry_run:
            guard_dataset(loader)
        if split == "train" and self._augmenting.augment is not False:
            augment_loader(loader, dry_run and dry_run.worst[0], self._augmenting, self._state.experiment)
        if self._accelerated and torch.cuda.is_available():
            _feed_a_gpu(loader, self._state.rules.ranks.world_size)
        self._cuts.left_out.clear()  # building it took the same ones again
        return loader

    def _dry_run(self, split: str, build: Callable[[], Any], args: Any) -> SamplerDryRun | None:
        with _unnoticed():
            holder = holder_of(build())
        if not isinstance(holder.sampler, CutSampler):
            return None
        dry_run, remembered = SamplerDryRun(holder.dataset, holder.sampler), None
        if split == "train" and (manifests := dry_run.manifests()):
            ranks, sources = self._state.rules.ranks, self._script.source_files()
            flags = self._state.provenance.options | {name: getattr(args, name, None) for name in _REMEDIED}
            files = [(str(path), file_digest(path)) for path in (*manifests, *sources)]
            inputs = files, flags, self._cuts.version, ranks.rank, ranks.world_size, len(self.dry_runs[split])
            remembered = self._state.experiment.cache("dry-run", *inputs, lhotse.__version__)
        if remembered and (stored := remembered.get()):
            log.info(f"{split}: the cuts and the flags are as at an earlier start, whose dry run still holds.")
            dry_run.restore(allowed(stored, self._state.exp_dir))
            self._cuts.left_out.update({fault["id"]: Fault(**fault) for fault in stored["left_out"]})
            return dry_run
        log.info(f"{split}: reading the cuts once, for a dry run of the sampler.")
        dry_run.run()
        if remembered:
            remembered.put(dry_run.to_json() | {"left_out": list(map(asdict, self._cuts.left_out.values()))})
        return dry_run

    def _account_without_a_sampler(self, split: str, cut_sets: list[CutSet]) -> None:
        used = Amount()
        with _unnoticed(), _once_through(cut_sets):
            for cut in itertools.chain(*cut_sets):
                used.add(cut.duration)
        if cut_sets:
            self._cuts.account_for(split, used, digest(used))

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
            rest = " --drop-last passes over the rest, and over others in the next." if batched < total else ""
            log.info(f"{batches}, with {batched:,} of {plural(total, 'utterance')}.{rest}")
        return dry_run


def _next_remedy(args: Any) -> dict[str, Any]:
    if getattr(args, "num_buckets", 0) > 2 and getattr(args, "bucketing_sampler", True):
        return {"num_buckets": max(args.num_buckets // 2, 2)}
    return {"drop_last": False} if getattr(args, "drop_last", False) else {}


def _feed_a_gpu(loader: Any, world_size: int) -> None:
    """A recipe's two workers and pageable memory would hold up the accelerated step."""
    loader.pin_memory = True
    is_chosen = any(argument.startswith("--num-workers") for argument in sys.argv)
    if loader.num_workers and not is_chosen and holder_of(loader) is loader:  # or each worker runs its own sampler
        loader.num_workers = max(loader.num_workers, workers_beside_a_gpu(world_size))


def _demands(cuts: Any) -> list[tuple[float, ...]]:
    """As attention, the convolutions and the transducer's decoder each see a batch."""
    longest = max(cut.duration for cut in cuts)
    letters = max(sum(len(supervision.text or "") for supervision in cut.supervisions) for cut in cuts)
    return [(len(cuts) * longest**2,), (len(cuts) * longest,), (len(cuts) * letters, longest)]


@contextmanager
def _unnoticed() -> Iterator[None]:
    """The script would log everything twice, and draw from the random streams."""
    logging.disable(logging.WARNING)
    try:
        with same_random_streams(torch.device("cpu")):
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
