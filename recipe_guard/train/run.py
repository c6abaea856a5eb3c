"""Putting a training run together: from the options and the last checkpoint to a model, a guard and a plan."""

import logging
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipe_guard.common import sizing
from recipe_guard.common.budget import Amount
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.feasibility import SUBSAMPLING
from recipe_guard.common.features import FRAME_SECONDS
from recipe_guard.common.files import digest, file_digest, read_json
from recipe_guard.common.history import History
from recipe_guard.common.limits import Limits
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.layout import DataDir
from recipe_guard.data.rejections import lasting_rejections
from recipe_guard.decode.trained_conformer import TrainedConformer
from recipe_guard.guards.cut_filter import CutFilter
from recipe_guard.guards.guard import Guard, parts_of
from recipe_guard.guards.provenance import Provenance, require_no_more_epochs
from recipe_guard.loading.buckets import Buckets
from recipe_guard.models import checkpoints
from recipe_guard.models.asr_model import AsrModel
from recipe_guard.models.checkpoints import Checkpoint
from recipe_guard.models.initial_weights import load_initial_weights
from recipe_guard.models.settings import PRESETS, ModelSettings
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.runtime.devices import fastest_precision, limit_memory, make_scaler
from recipe_guard.runtime.launch import require_same
from recipe_guard.runtime.loader_workers import workers_beside_a_gpu
from recipe_guard.runtime.random_streams import seed_everything
from recipe_guard.runtime.ranks import Ranks
from recipe_guard.train import saving
from recipe_guard.train.base_model import load_base
from recipe_guard.train.batch_sizes import largest_on_every_rank, worst_of_each_bucket
from recipe_guard.train.feeds import Feed, Loading, ManifestFeed, Position, UsedCuts
from recipe_guard.train.objective import Objective
from recipe_guard.train.options import TrainOptions
from recipe_guard.train.schedule import Schedule
from recipe_guard.train.shar_feed import SharFeed
from recipe_guard.train.unguarded import Unguarded

log = logging.getLogger(__name__)

_MAX_GRAD_NORM = 5.0
_CUTS_TO_CENTER_ON = 200
_SHAPING = ("seed", "max_duration", "num_buckets", "shar", "dropout", "enable_spec_aug")  # options, for the weights
_WEIGHT_DECAY = 0.05
_SCHEDULE_OPTIONS = ("base_lr", "warm_step", "lr_epochs")
_OUTPUT_FRAMES_PER_SECOND = 1 / (SUBSAMPLING * FRAME_SECONDS)
_START_AFRESH = "Use another --exp-dir, or remove this one to start afresh."


class Run:
    """Every rank builds the same one."""

    def __init__(self, options: TrainOptions, device: torch.device, ranks: Ranks) -> None:
        self.options, self.device, self.ranks = options, device, ranks
        data = DataDir(options.data_dir)
        self.tokenizer = Tokenizer.load(data.prepared(data.bpe_model))
        on_gpu = device.type == "cuda"
        usual_workers = workers_beside_a_gpu() if on_gpu else 0  # on a CPU they would take the model's cores
        workers = usual_workers if options.num_workers is None else options.num_workers
        loading = Loading(ranks, workers, options.guards, options.seed, pin_memory=on_gpu)
        self.feed: Feed = (
            SharFeed(data, loading, options.buffer_size) if options.shar else ManifestFeed.of_train(data, loading)
        )
        inputs = (data.cuts("train"), data.cuts("dev"), data.limits)
        self._manifests = [file_digest(path) for path in inputs if path.exists()]
        hours = max(self.feed.seconds, 1.0) / 3600
        resumed = checkpoints.latest(options.exp_dir)
        if resumed:
            options.finetuning.require_recorded(options.exp_dir)
            checkpoints.verify(*resumed, self.tokenizer, data.bpe_model, _START_AFRESH)
        require_same(ranks, "checkpoints in --exp-dir", resumed[1]["batch_idx_train"] if resumed else 0)
        require_same(ranks, "data in --data-dir", (self._manifests, self.tokenizer.fingerprint))
        run_file = options.exp_dir / checkpoints.RUN_FILE
        self._run_before = read_json(run_file) if resumed and run_file.exists() else {}
        self.precision = options.precision or self._run_before.get("precision") or fastest_precision(device)
        self._provenance = Provenance(options={name: getattr(options, name) for name in _SHAPING})
        self._headroom_bytes = limit_memory(device, options.memory_limit)
        self._epochs_by_default = sizing.pick_epochs(hours, device.type)
        base = load_base(options, self.tokenizer, data.bpe_model) if options.finetuning and not resumed else None
        self.size, settings = self._choose_model(hours, resumed, base)
        self._build(settings)
        if base:
            load_initial_weights(
                self.model, base["model"], options.finetuning.checkpoint, options.finetuning.new_tokenizer
            )
        self.position = Position()
        stored = self._restore(*resumed) if resumed else None

        self.train = self._select("train", self.feed, data)
        if not resumed and not base and (samples := self.feed.sample_features(_CUTS_TO_CENTER_ON)):
            self.model.encoder.center_on(samples)
        self.dev = ManifestFeed(CutTable.read(data.cuts("dev")), loading) if data.cuts("dev").exists() else None
        if self.dev:
            self._select("dev", self.dev, data)
        self._plan(hours, stored)

    def _select(self, split: str, feed: Feed, data: DataDir) -> UsedCuts:
        limits, rejections = Limits.load(data.prepared(data.limits)), lasting_rejections(data, split)
        cut_filter = CutFilter(limits, self.tokenizer, self.options.heads, self.guard.output_frames, rejections)
        cut_filter.kept = self._provenance if split == "train" else None
        used = feed.select(cut_filter)
        cut_filter.account_for(split, Amount(len(used.rows), sum(used.seconds)), self._rules, digest(self._manifests))
        return used

    def _choose_model(
        self, hours: float, resumed: tuple[Path, Checkpoint] | None, base: Checkpoint | None
    ) -> tuple[str, ModelSettings]:
        options = self.options
        if base:
            changes: dict[str, Any] = {
                "heads": options.heads,
                "vocab_size": len(self.tokenizer),
                "dropout": options.dropout,
            }
            return str(base["plan"]["size"]), replace(checkpoints.settings_of(base), **changes)
        if not resumed:
            size = options.size or sizing.pick_size(hours, self.device.type)
            return size, ModelSettings(PRESETS[size], options.heads, len(self.tokenizer), dropout=options.dropout)
        path, checkpoint = resumed
        size, heads = str(checkpoint["plan"]["size"]), checkpoints.settings_of(checkpoint).heads
        if (options.size or size, options.heads) != (size, heads):
            raise RecipeError(
                f"{path} holds a {size} model with {' and '.join(heads)}, but --size and --model ask for a "
                f"{options.size or size} one with {' and '.join(options.heads)}. {_START_AFRESH}"
            )
        return size, replace(checkpoints.settings_of(checkpoint), dropout=options.dropout)

    def _build(self, settings: ModelSettings) -> None:
        options = self.options
        seed_everything(options.seed)
        self.model = AsrModel(settings).to(self.device)
        wrapped: nn.Module = self.model
        if self.ranks.world_size > 1:
            # Without device_ids, which would move the lengths to the GPU too. The guard stops its buffer broadcasts.
            wrapped = nn.parallel.DistributedDataParallel(self.model)
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.model.parameters() if p.dim() > 1], "weight_decay": _WEIGHT_DECAY},
            {"params": [p for p in self.model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
        ]
        is_fast = {"foreach": True} if torch.__version__ < "2.4" else {"fused": True}
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), **is_fast)
        self.scaler = make_scaler(self.device, self.precision)
        self.objective = Objective(wrapped, options.heads, self.tokenizer, options.backend, self.precision)
        self.guard = Guard(
            wrapped,
            self.optimizer,
            self.objective,
            options.exp_dir,
            heads=options.heads,
            encoder=self.model.encoder,
            tokenize=self.tokenizer.encode,
            vocab_size=len(self.tokenizer),
            scaler=self.scaler,
            max_grad_norm=_MAX_GRAD_NORM,
            policy=options.policy,
        )
        self._rules, self._oom_scan, self.rollback = parts_of(self.guard)
        demands = settings, self.precision, options.backend, options.memory_limit, self.ranks.world_size
        self._oom_scan.remember_in(options.exp_dir, demands)
        self.stepper: Guard | Unguarded = self.guard
        if not options.guards:
            log.warning("The guards are off.")
            self.stepper = Unguarded(wrapped, self.optimizer, self.objective, self.scaler, _MAX_GRAD_NORM, self.ranks)

    def _restore(self, path: Path, checkpoint: Checkpoint) -> dict[str, Any]:
        checkpoints.load_weights(self.model, checkpoint["model"], path)
        # The groups' settings stay ours: another version of torch has other ones.
        groups = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict({"state": checkpoint["optimizer"]["state"], "param_groups": groups})
        if self.scaler and checkpoint["grad_scaler"]:
            self.scaler.load_state_dict(checkpoint["grad_scaler"])
        state = checkpoint["guard"]
        if "versions" not in state and checkpoint["plan"]["manifests"] != self._manifests:
            state = state | {"rejected": {}}  # the guard cannot tell by itself that they are out of date
        self.guard.load_state_dict(state)
        self.position = Position(**checkpoint["sampler"], step=checkpoint["batch_idx_train"])
        log.info(f"Resuming from {path}, at batch {self.position.batches_done} of epoch {self.position.epoch}.")
        return dict(checkpoint["plan"]) | {"schedule": checkpoint["scheduler"]}

    def _plan(self, hours: float, stored: dict[str, Any] | None) -> None:
        """What `auto` chose once is kept, so that a resumed run carries on as it began."""
        options, train = self.options, self.train
        self._cuts = len(train.seconds), round(math.fsum(train.seconds), 1)
        self._batching = digest(self.feed.fingerprint(), options.max_duration, options.num_buckets, options.seed)
        require_same(self.ranks, "cuts, batching or workers", (self._batching, self.feed.readers))
        if stored and stored["batching"] == self._batching:
            self.buckets = self._scanned(Buckets(tuple(stored["bounds"]), tuple(stored["sizes"])), shrink=False)
        else:
            self.buckets = self._choose_buckets()
            if stored and self.position.batches_done:
                self.position.batches_done, self.position.bookmark = 0, None
                log.warning("The cuts or the batching differ from the checkpoint's, so its epoch starts again.")
        batches = self.feed.count_batches(self.buckets)
        steps = -(-batches // self.ranks.world_size)

        automatic = Schedule.automatic(self.size, steps, self._epochs_by_default, bool(options.finetuning))
        given = {name: value for name in _SCHEDULE_OPTIONS if (value := getattr(options, name)) is not None}
        self.schedule = Schedule(**(stored["schedule"] if stored else asdict(automatic)) | given)
        self.num_epochs = options.num_epochs or self._epochs_by_default
        self._provenance.options |= {name: getattr(self.schedule, name) for name in _SCHEDULE_OPTIONS}
        self._provenance.options["precision"] = self.precision
        if stored and self.position.epoch > self.num_epochs:
            self._require_as_asked(stored)
        self.objective.usual_frames = (
            stored["usual_frames"] if stored else _OUTPUT_FRAMES_PER_SECOND * sum(train.seconds) / batches
        )

        self.parameter_count = sum(parameter.numel() for parameter in self.model.parameters())
        log.info(
            f"For {hours:.2f} h on {self.ranks.world_size} x {self.device.type} in {self.precision}: "
            f"--size {self.size} ({self.parameter_count / 1e6:.1f}M parameters), --num-epochs {self.num_epochs} "
            f"({steps} steps each), --warm-step {self.schedule.warm_step} (warm-up), "
            f"--base-lr {self.schedule.base_lr:g}, --lr-epochs {self.schedule.lr_epochs:.3g}."
        )

    def _require_as_asked(self, stored: dict[str, Any]) -> None:
        """Nothing is left to train, so the model that is there will be taken for the result of this command."""
        exp_dir, epochs = self.options.exp_dir, self.position.epoch - 1
        known_before = {name: self._run_before[name] for name in ("seed", "precision") if name in self._run_before}
        without_record = Provenance(stored.get("cuts", [0])[0], None, known_before | stored["schedule"])
        (Provenance.load(exp_dir) or without_record).require_same(self._provenance, exp_dir)
        require_no_more_epochs(exp_dir, epochs, self.options.num_epochs)

    def _choose_buckets(self) -> Buckets:
        options, seconds = self.options, self.train.seconds
        most = sizing.largest_batch_seconds(
            sum(seconds), self._epochs_by_default, self.ranks.world_size, self.device.type
        )
        buckets = Buckets.with_long_cuts_apart(
            seconds, options.max_duration or most, options.num_buckets, self.feed.readers
        )
        return self._scanned(buckets, shrink=options.max_duration is None)

    def _scanned(self, buckets: Buckets, shrink: bool) -> Buckets:
        """With `shrink`, the largest sizes, up to those given, that leave the headroom free on every rank."""
        worst = worst_of_each_bucket(buckets, self.train)
        if shrink:
            results = largest_on_every_rank(self._oom_scan, worst, self._headroom_bytes, self.ranks)
            buckets = Buckets(buckets.bounds, tuple(result.fitting or 1 for result in results))
        else:
            results = self._oom_scan.check(worst, self._headroom_bytes, self.options.max_duration or math.inf)
        if self.ranks.rank == 0:
            History(self.options.exp_dir).scanned(results, chosen=shrink)
        return buckets

    def as_trained(self) -> TrainedConformer:
        return TrainedConformer(self.model, self.tokenizer, self.options.heads, [], self.buckets.bounds[-1])

    def save(self, name: str, together: bool = True) -> Path:
        """Rank 0 writes. If that fails, every rank stops, unless they are no longer `together`."""
        path, position, failure = self.options.exp_dir / name, self.position, None
        plan = {"size": self.size, "batching": self._batching, "usual_frames": self.objective.usual_frames}
        plan["cuts"] = self._cuts
        bookmark = {"bookmark": position.bookmark} if position.bookmark else {}
        state = {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": asdict(self.schedule),
            "grad_scaler": self.scaler.state_dict() if self.scaler else None,
            "sampler": {"epoch": position.epoch, "batches_done": position.batches_done} | bookmark,
            "batch_idx_train": position.step,
            "cur_epoch": position.epoch - (position.batches_done == 0),
            "guard": self.guard.state_dict(),
            "plan": plan | {"manifests": self._manifests} | asdict(self.buckets),
        }
        if self.ranks.rank == 0:
            try:
                saving.save(path, self.model, self.tokenizer, state)
                self._provenance.save(self.options.exp_dir)
            except (OSError, RecipeError) as error:
                failure = error
        if failure := (self.ranks.gather(failure)[0] if together else failure):
            raise failure
        return path
