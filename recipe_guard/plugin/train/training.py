"""Attaching the guards to a training script."""

import importlib
import logging
import math
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from recipe_guard.guards.monitor import Monitor
from recipe_guard.guards.results import Result, add_up
from recipe_guard.plugin.options import ExecOptions
from recipe_guard.plugin.script import manifests
from recipe_guard.plugin.script.loaders import intercept_loaders
from recipe_guard.plugin.script.patching import Arguments, Checklist, Script
from recipe_guard.plugin.train.cuts import ScriptCuts, do_without_musan
from recipe_guard.plugin.train.loaders import TrainingLoaders
from recipe_guard.plugin.train.progress import ScriptProgress, choose_epochs_of_an_earlier_start
from recipe_guard.plugin.train.resuming import LoaderWith, resume_after_restart, save_in_mid_epoch
from recipe_guard.plugin.train.run_state import RunState
from recipe_guard.plugin.train.steps import Steps
from recipe_guard.plugin.train.warm_up import WarmUp, report_random_parts, set_initial_weights
from recipe_guard.runtime.activity import VALIDATING, WAITING_FOR_RANKS, doing
from recipe_guard.runtime.devices import device_of
from recipe_guard.runtime.ranks import join_torchruns_ranks
from recipe_guard.runtime.supervisor import StopRequest

log = logging.getLogger(__name__)

_BEST_VALIDATION = ("best_valid_loss", "best_valid_epoch")


class Training:
    _monitor: Monitor  # both once training has begun
    _stop: StopRequest

    def __init__(self, script: Script, options: ExecOptions, checklist: Checklist) -> None:
        self._run, self._state = script.get("run"), RunState(options, script.path)
        self._validated: list[Result] = []
        self._options, self._is_accelerated, self._warm_up = options, options.is_accelerated(), WarmUp(options)
        self._progress: ScriptProgress | None = None
        self._has_begun = False
        cuts = ScriptCuts(self._state, options)
        self._mixed = cuts.mixed
        # A few scripts validate on their test set.
        given = {"train": options.train_cuts, "dev": options.dev_cuts, "test": options.dev_cuts}
        own = {split: paths for split, paths in given.items() if paths}
        self._script, self._has_own_train = script, "train" in own
        loaders = self._loaders = TrainingLoaders(self._state, cuts, own, script, options)
        self._steps = Steps(script, self._state, loaders.dry_runs, options)
        self._steps.on_result = self._note

        has_cuts = manifests.intercept(script, own, cuts.read)
        manifests.intercept_filters(script, cuts.counted)
        manifests.allow_few_cuts()
        has_loaders = intercept_loaders(script, loaders.build)
        script.around("get_params", self._keep_params)
        script.around("compute_loss", self._steps.compute_loss)
        script.around("scan_pessimistic_batches_for_oom", self._own_scan)
        script.around("train_one_epoch", self._epoch)
        has_validation = script.around("compute_validation_loss", self._validation)
        script.around("display_and_save_batch", self._save_batch)
        script.around("load_model_params", report_random_parts)
        self._state.guard_checkpoints(script)
        script.around("setup_dist", _join_ranks)
        if not torch.cuda.is_available():
            script.replace(DistributedDataParallel, _DdpOnTheCpu)
        if options.modified_loss:
            _use_modified_loss()

        no_loaders = "the script has no class with `*dataloaders` methods"
        checklist.add("removal of bad cuts", has_cuts and has_loaders, "the script's data modules were not found")
        checklist.add("derived limits" if options.limits else "count of the recipe's filter", has_loaders, no_loaders)
        checklist.add("sampler dry run", has_loaders, no_loaders)
        checklist.add("OOM scan", has_loaders, no_loaders)
        checklist.add("batch checks, bisection, and split-and-retry on OOM")
        checklist.add(
            "token checks",
            bool(self._steps.source.tokenizing),
            "compute_loss tokenizes in a way of its own. Bisection still finds what makes the loss fail",
        )
        checklist.add("no step on a non-finite gradient, by agreement between ranks")
        checklist.add("honest validation loss", has_validation, "the script has no compute_validation_loss")
        checklist.add("atomic, finite checkpoints")

    def run(self, rank: int, world_size: int, args: Any) -> None:
        self._state.begin(args)
        resume_after_restart(args, rank)
        if self._has_own_train:
            do_without_musan(self._script, args)
        try:
            self._run(rank=rank, world_size=world_size, args=args)
            if self._has_begun:
                self._monitor.show_speed()
            self._state.finish()
            if self._progress:
                self._progress.choose_epochs()
            elif self._state.history and self._options.progress:
                choose_epochs_of_an_earlier_start(self._state, self._options)
        finally:
            if self._state.history:
                self._state.history.ended(sys.exception())
        if self._state.history:
            log.info(self._state.rules.totals.summary())

    def _begin_training(self, arguments: Arguments) -> None:
        """Before the first epoch of this start."""
        state, model = self._state, arguments["model"]
        self._monitor = Monitor(state.exp_dir, state.rules.ranks, device_of(model), arguments.get("tb_writer"))
        state.start_training()
        if not state.params.get("batch_idx_train"):
            set_initial_weights(self._options, arguments)
        if state.history:
            rate = next((state.params[name] for name in ("base_lr", "initial_lr", "lr") if name in state.params), None)
            state.history.settings(sum(each.numel() for each in model.parameters()), rate, state.params.get("seed"))
            self._progress = ScriptProgress(state, self._options, model) if self._options.progress else None
        self._after_dev(0, self._progress.before_finetuning if self._progress else None)
        if "train_dl" in arguments:  # or nothing shows where a step ends
            self._stop = StopRequest()
        self._has_begun = True

    def _keep_params(self, get_params: Callable[..., Any], arguments: Arguments) -> Any:
        self._state.params = get_params(**arguments)
        return self._state.params

    def _own_scan(self, scan: Callable[..., Any], arguments: Arguments) -> Any:
        """It draws from the random streams and may step the optimizer, so a stock run's weights need it.

        An accelerated run, which need not match bit for bit, runs it only at its first start.
        """
        passed = self._state.experiment.cache("recipe-scan", self._steps.memory_settings())
        if (
            self._is_accelerated
            and self._state.params.get("batch_idx_train")
            and all(self._state.rules.ranks.gather(passed.get()))
        ):
            return None
        self._steps.enter(arguments, is_epoch=False)
        returned = scan(**arguments)
        passed.put(True)
        return returned

    def _epoch(self, train_one_epoch: Callable[..., Any], arguments: Arguments) -> Any:
        position, params = self._state.position, self._state.params
        if not self._has_begun:
            self._begin_training(arguments)
        self._warm_up.before_epoch(self._state, arguments)
        self._monitor.begin_epoch()
        self._mixed.begin_epoch(params.get("cur_epoch", 1), params.get("seed", 0))
        if (loader := arguments.get("train_dl")) is not None:
            if (rest := position.rest_of_epoch(loader, params)) is None:  # the script would divide by its frames
                position.batches_done = None
                return None
            # A loader draws from torch's generator in `iter`, so that must happen when the script calls it.
            given = arguments
            arguments = given | {"train_dl": LoaderWith(loader, lambda: self._batches(iter(rest), given))}
        self._steps.enter(arguments, is_epoch=True)
        returned = train_one_epoch(**arguments)
        position.batches_done = None
        self._monitor.show_training(self._step)
        self._steps.check_model()
        if self._steps.guarded:
            self._compare_ranks(self._steps.guarded.passes.parameters)
        while self._after_dev(self._step, self._progress.after_epoch() if self._progress else None):
            pass  # it went back, and the history must describe the weights that are saved
        self._monitor.end_epoch(params.get("cur_epoch", 0), self._step)
        return returned

    def _batches(self, loader: Iterable[Any], arguments: Arguments) -> Iterator[Any]:
        """The script asks for the next batch when its step is over, which is the moment to stop at."""
        batches, ranks = self._monitor.timed(loader), self._state.rules.ranks
        if self._progress and (dry_runs := self._loaders.dry_runs["train"]):
            batches = self._progress.showing(batches, round(dry_runs[0].batches * self._mixed.mixture.stretch))

        def save() -> str | None:
            self._steps.check_model()
            flag = save_in_mid_epoch(self._script, arguments, ranks.rank)
            ranks.gather(None)  # the first rank to end would have the others ended
            return None if self._options.progress else f"Resume with {flag}."

        for batch in batches:
            yield batch
            self._stop.obey(ranks.gather, save)

    def _after_dev(self, step: int, percent: dict[str, float] | None) -> bool:
        self._monitor.show_dev_errors(step, percent)
        return self._steps.after_dev(percent)

    def _compare_ranks(self, parameters: Sequence[torch.Tensor]) -> None:
        """Only rank 0 saves its weights, so nothing else would show that they had parted."""
        ranks = self._state.rules.ranks
        if ranks.world_size > 1:
            own = [zlib.crc32(parameter.detach().float().cpu().numpy().tobytes()) for parameter in parameters]
            if any(other != own for other in ranks.gather(own)):
                log.warning("The weights differ between the ranks.")
            elif ranks.rank == 0:
                log.info(f"The weights of the {ranks.world_size} ranks are equal.")

    @doing(VALIDATING)
    def _validation(self, validate: Callable[..., Any], arguments: Arguments) -> Any:
        """The script drops a loss that is not finite, so a failing model would look like its best."""
        if any(arguments.get("valid_dl") is spare for spare in self._loaders.spare):
            return self._steps.nothing_measured()
        params = self._state.params
        best = {name: params[name] for name in _BEST_VALIDATION if name in params}
        returned = validate(**arguments)
        total = add_up(self._state.rules.ranks.gather(add_up(self._validated)))
        self._validated.clear()
        if self._steps.rollback:
            self._steps.rollback.note_dev_loss(total)
        if not self._has_begun or self._monitor.show_validation(self._step, total):
            return returned
        params.update(best)
        if isinstance(returned, dict):
            returned["loss"] = math.inf
        return returned

    def _save_batch(self, _: Callable[..., Any], arguments: Arguments) -> None:
        """In place of icefall's dumps, whose names collide and which plain `torch.load` refuses."""
        if self._steps.is_computing_loss:  # the script is about to hide a loss that is not finite
            self._steps.has_hidden_a_loss = True
        elif path := self._state.rules.events.save(arguments["batch"], [], "The script saved it."):
            log.info(f"The script's batch is in {path}.")

    def _note(self, is_training: bool, result: Result) -> None:
        if not is_training:
            self._validated.append(result)
            return
        if self._state.position.batches_done is not None:
            self._state.position.batches_done += 1
        if self._monitor.add(result) >= self._state.params.get("log_interval", 50):
            self._monitor.show_training(self._step)

    @property
    def _step(self) -> int:
        return self._state.rules.totals.counts.steps


def _use_modified_loss() -> None:
    """Have a token take a frame, as it does in the searches. A script that names an `rnnt_type` keeps it.

    In the regular form, the model stays on the frame that has just given a token, and must learn not to give it again.
    From a small corpus it learns never to repeat a token, and so drops the second of two equal words.
    """
    k2 = importlib.import_module("k2")  # the real one, or the stand-in
    for name in ("rnnt_loss_smoothed", "rnnt_loss_pruned"):
        setattr(k2, name, partial(getattr(k2, name), rnnt_type="modified"))


class _DdpOnTheCpu(DistributedDataParallel):
    def __init__(self, module: torch.nn.Module, device_ids: Any = None, **options: Any) -> None:
        super().__init__(module, **options)


@doing(WAITING_FOR_RANKS)
def _join_ranks(setup_dist: Callable[..., Any], arguments: Arguments) -> None:
    """icefall hard-codes NCCL, which needs a GPU."""
    if arguments.get("use_ddp_launch"):
        join_torchruns_ranks("nccl" if torch.cuda.is_available() else "gloo")
    elif torch.cuda.is_available():
        setup_dist(**arguments)
    else:
        os.environ.setdefault("MASTER_ADDR", arguments.get("master_addr") or "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", str(arguments.get("master_port") or 12354))
        dist.init_process_group("gloo", rank=arguments["rank"], world_size=arguments["world_size"])
