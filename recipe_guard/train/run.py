"""Putting a training run together: from the options and the last checkpoint to a model, a guard and a plan."""

import logging
import math
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipe_guard.common.batch import Batch
from recipe_guard.common.budget import Amount
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.feasibility import SUBSAMPLING
from recipe_guard.common.features import FRAME_SECONDS, num_frames
from recipe_guard.common.files import digest, file_digest, write_json
from recipe_guard.common.history import History
from recipe_guard.common.limits import Limits
from recipe_guard.common.options import flag_of
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import lasting_rejections
from recipe_guard.data.text.alphabet import record_normalization
from recipe_guard.data.text.word_counts import warn_if_too_small
from recipe_guard.decode.trained_conformer import verify
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.experiment import checkpoints, older_folders
from recipe_guard.experiment.checkpoints import Checkpoint
from recipe_guard.experiment.folder import Experiment
from recipe_guard.experiment.plan import Schedule, TrainingPlan, masks_wait_for_dev
from recipe_guard.experiment.provenance import Provenance, counted_options
from recipe_guard.guards.cut_filter import CutFilter
from recipe_guard.guards.forward_backward import ForwardBackward
from recipe_guard.guards.guard import Guard
from recipe_guard.guards.oom_scan import WorstBatch
from recipe_guard.loading.augmentation.augmenter import Augmenter, fingerprints
from recipe_guard.loading.buckets import Buckets, worst_batches
from recipe_guard.loading.loader import Augmentation
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.runtime.devices import fastest_precision, limit_memory, make_scaler
from recipe_guard.runtime.loader_workers import workers_beside_a_gpu
from recipe_guard.runtime.ranks import Ranks, require_same
from recipe_guard.train.feeds import Feed, Loading, ManifestFeed, Position, SharFeed, UsedCuts
from recipe_guard.train.objective import Objective
from recipe_guard.train.options import TrainOptions
from recipe_guard.train.trainee import START_AFRESH, trainee_kind
from recipe_guard.train.unguarded import Unguarded

log = logging.getLogger(__name__)

_MAX_GRAD_NORM = 5.0
_SCHEDULE_OPTIONS = ("base_lr", "warm_step", "lr_epochs")
_OUTPUT_FRAMES_PER_SECOND = 1 / (SUBSAMPLING * FRAME_SECONDS)


class Run:
    """Every rank builds the same one."""

    def __init__(self, options: TrainOptions, device: torch.device, ranks: Ranks) -> None:
        self.options, self.device, self.ranks = options, device, ranks
        data, self.experiment = DataDir(options.data_dir), Experiment(options.exp_dir)
        self.tokenizer = Tokenizer.load(data.prepared(data.bpe_model))
        latest, resumed = self.experiment.latest(), None
        if latest:
            verify(latest, resumed := checkpoints.load(latest), self.tokenizer, data.bpe_model, START_AFRESH)
        self._is_new, kind = not resumed, trainee_kind(options, resumed)
        on_gpu = device.type == "cuda"
        usual_workers = workers_beside_a_gpu() if on_gpu else 0  # on a CPU they would take the model's cores
        workers = usual_workers if options.num_workers is None else options.num_workers
        self._has_loader_workers = workers > 0
        loading = Loading(ranks, workers, options.guards, options.seed, on_gpu, kind.trained.front_end)
        self.feed: Feed = (
            SharFeed(data, loading, options.buffer_size) if options.shar else ManifestFeed.of_train(data, loading)
        )
        inputs = (data.cuts("train"), data.cuts("dev"), data.limits)
        self._manifests = [file_digest(path) for path in inputs if path.exists()]
        plan = TrainingPlan(self.feed.seconds, device.type, ranks.world_size, bool(options.finetuning))
        counted = counted_options(options) | {"world_size": ranks.world_size}  # torchrun's, if it started the ranks
        self._provenance = Provenance(options=counted, base=options.finetuning.base(options.exp_dir))
        self._provenance.data_dir = self.experiment.path_to(data.root)
        self._dev_cuts = Provenance()  # they decide when masks start, and which epochs are averaged

        if resumed:
            self.experiment.require_base(self._provenance.base)
        require_same(ranks, "checkpoints in --exp-dir", resumed["batch_idx_train"] if resumed else 0)
        require_same(ranks, "data in --data-dir", (self._manifests, self.tokenizer.fingerprint))
        precision_before = self.experiment.read("run.json").get("precision") if resumed else None
        self.precision = options.precision or precision_before or fastest_precision(device)
        self._headroom_bytes = limit_memory(device, options.memory_limit)
        self.trainee = kind(options, self.tokenizer, plan)
        if resumed:
            self.trainee.resume(resumed)
        else:
            self.trainee.start()
        self._plan = self.trainee.plan
        self._build()
        self.position = Position()
        if latest and resumed:
            self._restore(latest, resumed)

        self.train = self._select("train", self.feed, data)
        self._plan = replace(self._plan, seconds=self._plan.seconds * self.feed.mixture.stretch)
        self._provenance.options |= self.feed.mixture.weighting
        if not resumed:
            self.trainee.meet_the_data(self.feed.sample_features)
        self.dev = ManifestFeed(CutTable.read(data.cuts("dev")), loading) if data.cuts("dev").exists() else None
        if self.dev:
            self._select("dev", self.dev, data)
        self._provenance.files["dev"] = self._dev_cuts.cuts_digest()
        self._plan_batches(resumed and resumed["plan"])
        self._plan_schedule(resumed and resumed["scheduler"])
        self._plan_augmentation(resumed and resumed["plan"])
        if self.position.epoch > self.num_epochs:
            self.experiment.require_made_from(self._provenance)
            self.experiment.require_no_more_epochs(options.num_epochs)

    def _select(self, split: str, feed: Feed, data: DataDir) -> UsedCuts:
        limits, rejections = Limits.load(data.prepared(data.limits)), lasting_rejections(data, split)
        cut_filter = CutFilter(limits, self.tokenizer, self.model.settings.heads, self.guard.output_frames, rejections)
        cut_filter.kept = self._provenance if split == "train" else self._dev_cuts
        used = feed.select(cut_filter)
        amount = Amount(len(used.rows), sum(used.seconds))
        cut_filter.account_for(split, amount, self.guard.rules, digest(self._manifests), feed.mixture)
        return used

    def _build(self) -> None:
        options, settings = self.options, self.trainee.module.settings
        self.model = self.trainee.module.to(self.device)
        wrapped: nn.Module = self.model
        if self.ranks.world_size > 1:
            # Without device_ids, which would move the lengths to the GPU too. The guard stops its buffer broadcasts.
            wrapped = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = self.trainee.make_optimizer()
        self.scaler = make_scaler(self.device, self.precision)
        self.objective = Objective(wrapped, settings.heads, self.tokenizer, options.backend, self.precision)
        self.guard = Guard(
            wrapped,
            self.optimizer,
            self.objective,
            options.exp_dir,
            heads=settings.heads,
            encoder=self.model.encoder,
            output_length=self.trainee.output_frames,
            tokenize=self.tokenizer.encode,
            vocab_size=len(self.tokenizer),
            scaler=self.scaler,
            max_grad_norm=_MAX_GRAD_NORM,
            policy=options.policy,
        )
        self.rollback = self.guard.rollback
        demands = settings, self.precision, options.backend, options.memory_limit, self.ranks.world_size
        self.guard.oom_scan.remember_in(options.exp_dir, demands)
        self.stepper: Guard | Unguarded = self.guard
        if not options.guards:
            log.warning("The guards are off.")
            passes = ForwardBackward(wrapped, self.objective)
            self.stepper = Unguarded(passes, self.optimizer, self.scaler, _MAX_GRAD_NORM, self.ranks)

    def _restore(self, path: Path, checkpoint: Checkpoint) -> None:
        checkpoints.load_weights(self.model, checkpoints.with_frozen_weights(checkpoint, path)["model"], path)
        # The groups' settings stay ours: another version of torch has other ones.
        groups = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict({"state": checkpoint["optimizer"]["state"], "param_groups": groups})
        if self.scaler and checkpoint["grad_scaler"]:
            self.scaler.load_state_dict(checkpoint["grad_scaler"])
        self.guard.load_state_dict(older_folders.guard_state(checkpoint, self._manifests))
        self.position = Position(**checkpoint["sampler"], step=checkpoint["batch_idx_train"])
        log.info(f"Resuming from {path}, at batch {self.position.batches_done} of epoch {self.position.epoch}.")

    def _plan_batches(self, stored: dict[str, Any] | None) -> None:
        """What `auto` chose once is kept, so that a resumed run carries on as it began."""
        options, seconds = self.options, self.train.seconds
        epoch_seconds = sum(seconds) * self.feed.mixture.stretch
        self._batching = digest(self.feed.fingerprint(), options.max_duration, options.num_buckets, options.seed)
        require_same(self.ranks, "cuts, batching or workers", (self._batching, self.feed.readers))
        if stored and stored["batching"] == self._batching:
            self.buckets = self._scanned(Buckets(tuple(stored["bounds"]), tuple(stored["sizes"])), shrink=False)
        else:
            most = options.max_duration or replace(self._plan, seconds=epoch_seconds).batch_seconds
            buckets = Buckets.with_long_cuts_apart(seconds, most, options.num_buckets, self.feed.readers)
            self.buckets = self._scanned(buckets, shrink=options.max_duration is None)
            if stored and self.position.batches_done:
                self.position.batches_done, self.position.bookmark = 0, None
                log.warning("The cuts or the batching differ from the checkpoint's, so its epoch starts again.")
        batches = self.feed.count_batches(self.buckets)
        self._steps_per_epoch = -(-batches // self.ranks.world_size)
        self.objective.usual_frames = (
            stored["usual_frames"] if stored else _OUTPUT_FRAMES_PER_SECOND * epoch_seconds / batches
        )

    def _scanned(self, buckets: Buckets, shrink: bool) -> Buckets:
        """With `shrink`, the largest sizes, up to those given, that leave the headroom free on every rank."""
        cuts, scan = self.train, self.guard.oom_scan
        longest_texts = worst_batches(buckets, cuts.seconds, cuts.token_counts)
        worst = [
            WorstBatch(max(count, 1), bound, partial(self._noise, bound, cuts.text_of(cuts.rows[position]) or ""))
            for bound, (count, position) in zip(buckets.bounds, longest_texts, strict=True)
        ]
        if shrink:
            own = [scan.largest(batch, self._headroom_bytes) for batch in worst]
            # An utterance that does not fit alone is rejected later.
            sizes = [
                min(each.fitting or 1 for each in by_rank) for by_rank in zip(*self.ranks.gather(own), strict=True)
            ]
            results = [replace(result, fitting=size) for result, size in zip(own, sizes, strict=True)]
            log.info(f"OOM scan: batch sizes {', '.join(f'{r.fitting} x {r.seconds:.1f} s' for r in results)}.")
            buckets = Buckets(buckets.bounds, tuple(sizes))
        else:
            results = scan.check(worst, self._headroom_bytes, self.options.max_duration or math.inf)
        if self.ranks.rank == 0:
            History(self.options.exp_dir).scanned(results, chosen=shrink)
        return buckets

    def _plan_schedule(self, stored: dict[str, Any] | None) -> None:
        options, automatic = self.options, self._plan.schedule(self._steps_per_epoch)
        given = {name: value for name in _SCHEDULE_OPTIONS if (value := getattr(options, name)) is not None}
        self.num_epochs = options.num_epochs or self._plan.epochs
        given["last_epoch"] = max(self.num_epochs, (stored or {}).get("last_epoch", automatic.last_epoch))
        self.schedule = Schedule(**(stored or asdict(automatic)) | given)
        self.rollback.peak_rate = self.schedule.base_lr
        self._provenance.chosen = {name: getattr(self.schedule, name) for name in _SCHEDULE_OPTIONS}
        self._provenance.chosen |= {f"use_{each}": self.precision == each for each in ("fp16", "bf16")}
        self._provenance.chosen |= self.trainee.chosen
        self.parameter_count = sum(parameter.numel() for parameter in self.model.parameters())
        name, value = next(iter(self.trainee.chosen.items()))
        log.info(
            f"For {self._plan} in {self.precision}: {flag_of(name)} {value} "
            f"({self.parameter_count / 1e6:.1f}M parameters), "
            f"--num-epochs {self.num_epochs} ({self._steps_per_epoch} steps each), "
            f"--warm-step {self.schedule.warm_step} (warm-up), --base-lr {self.schedule.base_lr:g}, "
            f"{self.schedule.decay}."
        )

    def _plan_augmentation(self, stored: dict[str, Any] | None) -> None:
        options, so_far = self.options.augmenting, stored.get("augment", False) if stored else None
        ends_unmasked = self.num_epochs * self._steps_per_epoch <= self.schedule.first_masked_step
        self._augment = options.decided(bool(self.options.finetuning) or ends_unmasked, so_far)
        self._augmenter = Augmenter.of(options, self.experiment)
        self._provenance.chosen["augment"] = self._augment
        self._provenance.files |= fingerprints(options)

    def begin(self) -> None:
        """Write what it takes to transcribe without the data, or to replay a batch before the first checkpoint."""
        options, experiment = self.options, self.experiment
        if self.ranks.rank == 0 and self.position.epoch <= self.num_epochs:
            self._provenance = experiment.start_training(self._provenance, self.position.step)
            experiment.keep_tokenizer(self.tokenizer.model)
            if self._is_new:
                self.trainee.begin(experiment)
            run = {"model_settings": asdict(self.model.settings), "seed": options.seed, "precision": self.precision}
            write_json(experiment.root / "run.json", run)
            record_normalization(DataDir(options.data_dir), experiment.root)
            if not self.position.step and not options.finetuning:
                warn_if_too_small(DataDir(options.data_dir))
            History(experiment.root).settings(self.parameter_count, self.schedule.base_lr, options.seed)

    def augmentation(self) -> Augmentation:
        """For the rest of the epoch. Every rank asks, when it starts or resumes one."""
        options, position = self.options, self.position
        with_masks = self._first_masked_step() - position.step
        first = {None: with_masks, True: 0, False: math.inf}[self._augment]
        if self._has_loader_workers and first < self._steps_per_epoch:
            self._augmenter.before_forking()
        seed = f"{options.seed}-{position.epoch}"
        return Augmentation(seed, self._augmenter, first, with_masks if options.enable_spec_aug else math.inf)

    def _first_masked_step(self) -> int:
        first, latest, position = self.schedule.first_masked_step, self.schedule.most_unmasked_steps, self.position
        could_wait = 0 < first < min(latest, position.step + self._steps_per_epoch) and position.step < latest
        return latest if could_wait and masks_wait_for_dev(self.experiment, position.epoch, self.ranks) else first

    def as_trained(self) -> TrainedModel:
        return self.trainee.as_trained(self.buckets.bounds[-1])

    def save(self, name: str, together: bool = True) -> Path:
        """Rank 0 writes and prunes. If that fails, every rank stops, unless they are no longer `together`."""
        options, failure = self.options, None
        if self.ranks.rank == 0:
            try:
                self.experiment.save(name, self._checkpoint(), torch.save)
                keep_epochs = options.keep_epochs or self.trainee.usual_keep_epochs
                self.experiment.prune(keep_epochs, options.keep_last_k, self.rollback.healthy_checkpoints)
                self.experiment.save_provenance(self._provenance)
            except (OSError, RecipeError) as error:
                failure = error
        if failure := (self.ranks.gather(failure)[0] if together else failure):
            raise failure
        return options.exp_dir / name

    def _checkpoint(self) -> Checkpoint:
        position = self.position
        plan = {"size": self.trainee.size, "batching": self._batching, "usual_frames": self.objective.usual_frames}
        bookmark = {"bookmark": position.bookmark} if position.bookmark else {}
        return self.trainee.checkpoint() | {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": asdict(self.schedule),
            "grad_scaler": self.scaler.state_dict() if self.scaler else None,
            "sampler": {"epoch": position.epoch, "batches_done": position.batches_done} | bookmark,
            "batch_idx_train": position.step,
            "cur_epoch": position.epoch - (position.batches_done == 0),
            "guard": self.guard.state_dict(),
            "plan": plan | {"manifests": self._manifests, "augment": self._augment} | asdict(self.buckets),
        }

    def _noise(self, seconds: float, text: str, count: int) -> Batch:
        frames, width = num_frames(seconds), self.model.settings.feature_dim
        features = torch.randn(1, frames, width, generator=torch.Generator().manual_seed(0))
        supervisions = {"text": [text] * count, "num_frames": torch.full((count,), frames, dtype=torch.int32)}
        return {"inputs": features.expand(count, -1, -1), "supervisions": supervisions}
