"""Our account of a script's run on the console, in place of its own, which still goes to its log file."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from recipe_guard.common.console import progress
from recipe_guard.decode.dev_progress import DevProgress
from recipe_guard.decode.options import ModelOptions
from recipe_guard.experiment.checkpoints import Average
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.plugin.options import ExecOptions
from recipe_guard.plugin.script.patching import Arguments, Script
from recipe_guard.plugin.script.recipe_model import unwrapped
from recipe_guard.plugin.train.run_state import RunState
from recipe_guard.plugin.trained.icefall_model import IcefallModel


def hide_deprecations() -> None:
    """Before the script is imported. torch warns of each place where icefall uses its older names."""
    warnings.filterwarnings("ignore", r"`torch\.cuda\.amp\.", FutureWarning)


def ask_git_in_the_recipe(script: Script) -> None:
    """icefall asks git for its commit in the working directory, and git complains where that is no checkout."""

    def env_info(get_env_info: Callable[..., Any], arguments: Arguments) -> Any:
        with contextlib.chdir(script.path.parent):
            return get_env_info(**arguments)

    script.around("get_env_info", env_info)


def quieten_console() -> None:
    """After the script has set up its logging."""
    for handler in logging.getLogger().handlers:
        if not isinstance(handler, logging.FileHandler):
            handler.setLevel(logging.WARNING)
            handler.addFilter(lambda record: record.module != "optim")  # it reports routine clipping as warnings


def choose_epochs_of_an_earlier_start(state: RunState, options: ExecOptions) -> None:
    """For a run that was stopped after its last epoch, before dev had chosen."""

    def averaged(average: Average) -> IcefallModel:
        weights = ModelOptions(epoch=average.epoch, avg=average.count, icefall_recipe=state.script.parent)
        return IcefallModel.load(state.exp_dir, weights)

    DevProgress(state.exp_dir, options.dev_cuts, num_epochs=0, warm_step=0).choose_epochs(averaged)


class ScriptProgress:
    """Only rank 0 has one."""

    def __init__(self, state: RunState, options: ExecOptions, model: nn.Module) -> None:
        self._state, self._params, self._model = state, state.params, None
        if path := state.tokenizer_path:
            self._model = IcefallModel.in_training(unwrapped(model), Tokenizer.load(path), state.params, state.script)
        warm_step = options.warm_step or self._params.get("warm_step", 0)
        manifests = options.dev_cuts if self._model else ()
        is_mid_epoch = bool(state.position.to_pass_over)
        self._dev = DevProgress(state.exp_dir, manifests, self._params["num_epochs"], warm_step, is_mid_epoch)
        is_untouched_base = options.finetuning and not self._params.get("batch_idx_train")
        self.before_finetuning = self._dev.before_finetuning(self._model) if is_untouched_base else None

    def showing(self, batches: Iterator[Any], total: int) -> Iterator[Any]:
        title = f"Epoch {self._params['cur_epoch']} of {self._params['num_epochs']}"
        return progress(batches, title, total, self._state.position.batches_done or 0)

    def after_epoch(self) -> dict[str, float] | None:
        return self._dev.after_epoch(self._model, self._params["cur_epoch"], self._params["batch_idx_train"])

    def choose_epochs(self) -> None:
        """Training is over, so the script's model is free to take other weights."""
        if model := self._model:

            def averaged(average: Average) -> IcefallModel:
                model.module.load_state_dict(average.load()["model"])
                return model

            self._dev.choose_epochs(averaged)
