"""A script's run as an `Experiment`. The guards' state lies beside the checkpoints, which stay icefall's own."""

import functools
import logging
import os
import shutil
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from recipe_guard.common.errors import UsageError
from recipe_guard.common.files import read_json, write_json
from recipe_guard.common.history import History
from recipe_guard.experiment import checkpoints
from recipe_guard.experiment.folder import Experiment
from recipe_guard.experiment.provenance import Provenance, counted_options, recorded
from recipe_guard.guards.stop_rules import StopRules
from recipe_guard.loading.augmentation.augmenter import fingerprints
from recipe_guard.plugin.options import ExecOptions
from recipe_guard.plugin.script.patching import Arguments, Script
from recipe_guard.plugin.train.resuming import EpochPosition
from recipe_guard.plugin.trained.origin import describe_script, named_tokenizer
from recipe_guard.runtime.activity import SAVING, doing
from recipe_guard.runtime.supervisor import restarts

log = logging.getLogger(__name__)

# icefall's flags that say where and how long to run, but not what is trained. Every other flag counts.
HARMLESS_FLAGS = {
    *("start_epoch", "start_batch", "num_epochs", "master_port", "num_workers", "save_every_n", "keep_last_k"),
    *("exp_dir", "manifest_dir", "bpe_model", "lang_dir", "tensorboard", "inf_check", "print_diagnostics"),
}


class RunState:
    def __init__(self, options: ExecOptions, script: Path) -> None:
        self._options, self.script = options, script
        self.params: dict[str, Any] = {}  # the script's own, which it keeps changing
        self.history: History | None = None  # on rank 0, once the rules exist
        self.provenance, self.dev_cuts = Provenance(), Provenance()
        self.position = EpochPosition()
        self.healthy_checkpoints: Callable[[], Collection[Path]] = tuple
        self._named_files: dict[str, Path] = {}  # by the script's flags
        self._start: tuple[int, int] | None = None  # the first epoch that it trains, and the steps before that
        self._has_saved = False

    def begin(self, args: Any) -> None:
        """Refuses what it can now, since a script dies on loading a checkpoint of another shape."""
        flags = {name: value for name, value in vars(args).items() if name not in HARMLESS_FLAGS}
        files: dict[str, Any] = flags | {"bpe_model": named_tokenizer(vars(args))}
        self._named_files = {name: Path(value) for name, value in files.items() if _names_a_file(value)}
        counted = counted_options(self._options) | {"icefall_recipe": "/".join(self.script.resolve().parts[-2:])}
        for name in flags.keys() - self._named_files.keys():
            counted[name] = counted.get(name) or recorded(flags[name])  # our --warm-step wins over a script's
        now, experiment = self.provenance, Experiment(Path(getattr(args, "exp_dir", "exp")))
        now.options, now.base = dict(sorted(counted.items())), self._options.finetuning.base(experiment.root)
        now.files = {name: checkpoints.fingerprint(path) for name, path in self._named_files.items()}
        now.files |= fingerprints(self._options.augmenting)
        if cuts := self._options.train_cuts:
            now.data_dir = experiment.path_to(cuts[0].parent.parent)  # if preparation wrote them
        if vars(args).keys() >= {"exp_dir", "start_epoch", "num_epochs"}:  # a few old scripts lack them
            if args.start_epoch > 1 or getattr(args, "start_batch", 0):
                experiment.require_base(now.base)
            if args.start_epoch > args.num_epochs:
                experiment.require_none(experiment.provenance().other_options(now.options))

    @functools.cached_property
    def rules(self) -> StopRules:
        """Made on first use: only then has the script joined its process group and loaded its checkpoint."""
        exp_dir, steps_done = self.exp_dir, self.params.get("batch_idx_train", 0)
        rules = StopRules(exp_dir, self._options.policy)
        if rules.ranks.rank == 0:
            self.history = History(exp_dir)
            self.history.started(steps_done + 1)
            is_this_jobs = restarts() and not (rules.events.folder / "state.json").exists()
            if not steps_done and rules.events.folder.exists() and not is_this_jobs:
                earlier = rules.events.folder.rename(exp_dir / f"guard-{time.strftime('%Y-%m-%d-%H-%M-%S')}")
                log.info(f"Training starts anew, so the earlier run's {rules.events.folder} is now {earlier}.")
        rules.ranks.gather(None)  # no rank writes before that
        if (state := rules.events.folder / "state.json").exists():
            rules.totals.load_state_dict(read_json(state))
            if rules.totals.counts.steps > steps_done:  # beside a later checkpoint, an early one would seem collapsed
                rules.totals.best_on_dev.clear()
        return rules

    @property
    def exp_dir(self) -> Path:
        return Path(self.params["exp_dir"])

    @property
    def experiment(self) -> Experiment:
        return Experiment(self.exp_dir)

    @property
    def tokenizer_path(self) -> Path | None:
        return path if (path := named_tokenizer(self.params)) and path.is_file() else None

    def start_training(self) -> None:
        """Before the first epoch. The folder changes only with the first checkpoint, which diagnostics never save."""
        self._start = self.params.get("cur_epoch", 1), self.params.get("batch_idx_train", 0)
        self.provenance.files["dev"] = self.dev_cuts.cuts_digest()
        finetuning = self._options.finetuning
        for path in (*self._named_files.values(), *([finetuning.checkpoint] if finetuning else ())):
            if not self._start[1] and any(map(path.samefile, self.experiment.epochs().values())):
                raise UsageError(f"This run would take the place of {path}, which it starts from. Use a new --exp-dir.")

    def finish(self) -> None:
        """A finished run trains nothing more, and must not pass for one on other data."""
        if self.history and not self._start:
            self.provenance.files["dev"] = self.dev_cuts.cuts_digest()
            self.experiment.require_made_from(self.provenance)

    def guard_checkpoints(self, script: Script) -> None:
        """They appear whole, finite, and never over a file of the user's. Every route ends in `torch.save`."""
        torch_save = torch.save

        @functools.wraps(torch_save)
        def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(f, str | os.PathLike) and isinstance(obj, dict) and "model" in obj:
                self._save(obj, Path(f), lambda checkpoint, file: torch_save(checkpoint, file, *args, **kwargs))
            else:
                torch_save(obj, f, *args, **kwargs)

        @doing(SAVING)
        def copy(src: str | Path, dst: str | Path) -> None:
            with Experiment(Path(dst).parent).writing(Path(dst).name) as scratch:
                shutil.copyfile(src, scratch)

        torch.save = save
        script.replace(shutil.copyfile, copy)
        script.around("remove_checkpoints", self._remove_checkpoints)

    @doing(SAVING)
    def _save(self, checkpoint: dict[str, Any], path: Path, torch_save: Callable[[Any, Any], None]) -> None:
        is_bad_model = path.name.startswith("bad-model")  # icefall saves those to be examined
        if is_recorded := self.history is not None and not is_bad_model:
            self._begin_record()
        self.position.correct(checkpoint)
        Experiment(path.parent).save(path.name, checkpoint, torch_save, check=not is_bad_model)
        if is_recorded:
            write_json(self.rules.events.folder / "state.json", self.rules.totals.state_dict())
            self.experiment.prune(self._options.keep_epochs, None, self.healthy_checkpoints())
            self.experiment.save_provenance(self.provenance)

    def _begin_record(self) -> None:
        if self._start and not self._has_saved:
            self._has_saved, experiment = True, self.experiment
            experiment.set_aside_from(*self._start)
            self.provenance = experiment.start_training(self.provenance, self._start[1])
            write_json(self.exp_dir / "recipe.json", describe_script(self.script))
            if self.tokenizer_path:
                experiment.keep_tokenizer(self.tokenizer_path.read_bytes())

    def _remove_checkpoints(self, _: Callable[..., Any], arguments: Arguments) -> None:
        if self.history:
            Experiment(Path(arguments["out_dir"])).prune(None, arguments["topk"], self.healthy_checkpoints())


def _names_a_file(value: Any) -> bool:
    """A plain word, such as an optimizer's name, may by chance be a file's too."""
    is_path = isinstance(value, Path) or (isinstance(value, str) and bool(Path(value).suffix))
    return is_path and os.path.isfile(value)
