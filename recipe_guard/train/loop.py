"""The training loop."""

import logging
from contextlib import ExitStack, suppress

import torch

from recipe_guard.common.batch import Batch
from recipe_guard.common.console import progress
from recipe_guard.common.errors import ModelFailed, TrainingStopped
from recipe_guard.common.history import History
from recipe_guard.data.layout import DataDir
from recipe_guard.decode.dev_progress import DevProgress
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.experiment.checkpoints import Average
from recipe_guard.guards.monitor import Monitor
from recipe_guard.loading.buckets import Buckets
from recipe_guard.runtime.activity import SAVING, VALIDATING, doing, waiting_for
from recipe_guard.runtime.devices import own_device
from recipe_guard.runtime.failures import is_fatal
from recipe_guard.runtime.loader_workers import explain_worker_deaths
from recipe_guard.runtime.random_streams import seed_everything
from recipe_guard.runtime.ranks import writing_to
from recipe_guard.runtime.supervisor import StopRequest
from recipe_guard.train.feeds import Position
from recipe_guard.train.options import TrainOptions
from recipe_guard.train.run import Run

log = logging.getLogger(__name__)


def train(options: TrainOptions) -> None:
    with (
        own_device() as device,
        explain_worker_deaths(),
        writing_to(options.exp_dir, options.exp_dir, "train") as ranks,
        ExitStack() as stack,
    ):
        # Tiny gradients and Adam's squares of them would otherwise slow a CPU to a crawl.
        torch.set_flush_denormal(True)
        run = Run(options, device, ranks)
        first_step, tensorboard = run.position.step + 1, None
        if ranks.rank == 0:
            (history := History(options.exp_dir)).started(first_step)
            stack.push(lambda _, error, __: history.ended(error))
        if ranks.rank == 0 and options.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            tensorboard = stack.enter_context(SummaryWriter(options.exp_dir / "tensorboard", purge_step=first_step))
        run.begin()
        Loop(run, Monitor(options.exp_dir, ranks, device, tensorboard)).train()


class Loop:
    def __init__(self, run: Run, monitor: Monitor) -> None:
        self._run, self._monitor, self._options = run, monitor, run.options
        self._saved_step = run.position.step
        self._progress: DevProgress | None = None
        if run.ranks.rank == 0:
            dev = [DataDir(run.options.data_dir).cuts("dev")] if run.dev else []
            warm_step, is_mid_epoch = run.schedule.warm_step, bool(run.position.batches_done)
            front_end = run.trainee.trained.front_end
            self._progress = DevProgress(run.options.exp_dir, dev, run.num_epochs, warm_step, is_mid_epoch, front_end)

    def train(self) -> None:
        run = self._run
        if run.position.epoch > run.num_epochs:
            log.info(f"All {run.num_epochs} epochs are trained. Raise --num-epochs for more.")
        before = None
        if self._progress and self._options.finetuning and not run.position.step:
            before = self._progress.before_finetuning(run.as_trained())
        self._monitor.show_dev_errors(0, before)
        run.rollback.after_dev(before)
        stop = StopRequest()
        try:
            while run.position.epoch <= run.num_epochs:
                self._train_epoch(stop)
            run.guard.finish()
            if self._progress:
                self._progress.choose_epochs(self._averaged)
        except TrainingStopped as error:
            # The failed step changed nothing. After a CUDA error, though, the weights are out of reach.
            with suppress(TrainingStopped):
                if isinstance(error, ModelFailed):
                    log.info(f"Saved {run.save('bad-model.pt', together=False)} to look into. Resuming ignores it.")
                elif not is_fatal(error):
                    self._save_step(together=False)
            raise
        finally:
            if self._options.guards:
                log.info(run.guard.summary())

    def _averaged(self, average: Average) -> TrainedModel:
        model = self._run.trainee.trained.averaged(average)
        model.module.to(self._run.device)
        return model

    def _train_epoch(self, stop: StopRequest) -> None:
        run, options, position = self._run, self._options, self._run.position
        world_size, augmentation = run.ranks.world_size, run.augmentation()
        self._monitor.begin_epoch()
        batches, total = run.feed.rest_of_epoch(run.buckets, position, augmentation)
        steps, done = -(-total // world_size), position.batches_done // world_size

        for batch in progress(self._monitor.timed(batches), f"Epoch {position.epoch} of {run.num_epochs}", steps, done):
            learning_rate = self._step(batch, position.epoch - 1 + position.batches_done / total)
            position.step += 1
            position.batches_done = min(position.batches_done + world_size, total)
            position.bookmark = run.feed.bookmark()
            place = f"Epoch {position.epoch}, batch {-(-position.batches_done // world_size)} of {steps}"
            is_last = position.batches_done == total
            is_shown = position.step % options.log_interval == 0 or is_last
            if is_shown and (losses := self._monitor.show_training(position.step, learning_rate)):
                log.info(f"{place}, {losses}, lr: {learning_rate:.2e}")
            if position.step % options.valid_interval == 0 and not is_last:
                self._validate(place)
            if position.step % options.save_every_n == 0:
                self._save_if_healthy()
            stop.obey(run.ranks.gather, self._save_if_healthy)

        run.rollback.before_saving()
        while run.rollback.after_dev(self._measure_dev()):
            pass  # it went back, and the history must describe the weights that are saved
        run.position = Position(position.epoch + 1, 0, position.step)
        self._monitor.end_epoch(position.epoch, position.step)
        with doing(SAVING):
            run.save(f"epoch-{position.epoch}.pt")
        self._saved_step = position.step
        self._monitor.show_speed()

    def _measure_dev(self) -> dict[str, float] | None:
        position = self._run.position
        self._validate(f"Epoch {position.epoch}")
        dev = self._progress
        percent = dev.after_epoch(self._run.as_trained(), position.epoch, position.step) if dev else None
        self._monitor.show_dev_errors(position.step, percent)
        return percent

    def _step(self, batch: Batch | None, epochs_done: float) -> float:
        run, step = self._run, self._run.position.step + 1
        learning_rate = run.schedule.learning_rate(step, epochs_done)
        for group in run.optimizer.param_groups:
            group["lr"] = learning_rate
        run.objective.warmth = run.schedule.warmth(step)
        run.trainee.set_masking(self._options.enable_spec_aug and step > run.schedule.first_masked_step)
        seed_everything(self._options.seed, step, run.ranks.rank)  # so a resumed run drops out alike
        self._monitor.add(run.stepper.step(batch))
        return learning_rate * run.rollback.rate_share

    @doing(VALIDATING)
    def _validate(self, place: str) -> None:
        run, dev = self._run, self._run.dev
        if dev:
            seconds = min(bound * size for bound, size in zip(run.buckets.bounds, run.buckets.sizes, strict=True))
            buckets = Buckets.with_long_cuts_apart(dev.used.seconds, seconds, self._options.num_buckets)
            run.objective.warmth = 1.0
            total = run.stepper.validate(waiting_for(dev.unaugmented(buckets)))
            if losses := self._monitor.show_validation(run.position.step, total):
                log.info(f"{place}, validation: {losses}")

    def _save_if_healthy(self) -> None:
        """A resumed run takes its checkpoint for healthy."""
        self._run.rollback.before_saving()
        self._save_step()

    @doing(SAVING)
    def _save_step(self, together: bool = True) -> None:
        run = self._run
        if run.position.step > self._saved_step:
            log.info(f"Saved {run.save(f'checkpoint-{run.position.step}.pt', together)}.")
            self._saved_step = run.position.step
