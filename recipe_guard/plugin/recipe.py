"""From prepared data to an icefall recipe's command lines, for `run.sh --icefall-recipe`."""

import difflib
import itertools
import logging
import math
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import click

from recipe_guard.common.errors import UsageError
from recipe_guard.common.files import numbered_lines
from recipe_guard.common.history import read_history
from recipe_guard.common.mixture import Mixture
from recipe_guard.common.options import POSITIVE, Folders, as_flags, flag_of
from recipe_guard.data.foreign_cuts import is_in_a_shard
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import read_ledger
from recipe_guard.data.text.alphabet import record_normalization
from recipe_guard.data.text.word_counts import warn_if_too_small
from recipe_guard.experiment import checkpoints
from recipe_guard.experiment.checkpoints import Checkpoint
from recipe_guard.experiment.finetuning import Finetuning
from recipe_guard.experiment.folder import Experiment
from recipe_guard.experiment.plan import TrainingPlan
from recipe_guard.guards.options import RunOptions
from recipe_guard.loading.augmentation.options import AugmentOptions
from recipe_guard.plugin.plan import PlannedFlags, max_duration
from recipe_guard.plugin.script.flags import (
    Flags,
    declared_flags,
    flags_of,
    mentions,
    model_flags,
    spell,
    take,
    value_in,
)
from recipe_guard.plugin.trained.origin import for_decoding
from recipe_guard.scoring.coverage import choose_splits

log = logging.getLogger(__name__)

_PLAIN_SEARCHES = (("greedy_search",), ("ctc-greedy-search", "ctc-decoding"))
# What the scripts have no flag for.
_FOR_EXEC = ("--warm-step", "--spec-aug-start-epoch", "--spec-aug-wait-epochs", "--expect-blank", "--modified-loss")


class Recipe:
    """A folder such as egs/librispeech/ASR/zipformer. Each command is the arguments of `recipe-guard exec`."""

    def __init__(self, folder: Path, folders: Folders) -> None:
        self._folder, self._data, self._experiment = folder, DataDir(folders.data_dir), Experiment(folders.exp_dir)
        self._train_script = folder / "train.py"
        if not self._train_script.is_file():
            raise UsageError(f"{folder} has no train.py. Name a folder such as egs/librispeech/ASR/zipformer.")

    def training(
        self,
        options: RunOptions,
        finetuning: Finetuning,
        augmenting: AugmentOptions,
        flags: Sequence[str],
        command: Callable[[list[str]], list[str]],
    ) -> list[str]:
        """The user's `flags` come last, and so win. `command` makes a command line of the arguments of `exec`."""
        data, experiment, known = self._data, self._experiment, flags_of(self._train_script)
        settings = _by_flag(asdict(options) | {"size": None})
        given = [*spell(settings), *flags]
        self._require_trainable(known, settings)
        resumption, trained = self._resumption(known)
        if (epochs := str(value_in(given, "--num-epochs"))).isdigit():
            experiment.require_no_more_epochs(int(epochs))
        device_type = "cuda" if _has_gpu() else "cpu"
        plan = TrainingPlan(sum(self._seconds), device_type, options.world_size, bool(finetuning), is_icefalls=True)
        if resumption:
            experiment.require_tokenizer(data.prepared(data.bpe_model))
            planned = PlannedFlags.resumed(experiment, options.size)
        elif finetuning:
            planned = PlannedFlags.of_base(finetuning, options.size, self._train_script, data.prepared(data.bpe_model))
        else:
            planned = PlannedFlags.of_size(options.size, plan, known, flags)
        plan = replace(plan, seconds=plan.seconds * self._stretch())

        for_exec: Flags = {"--train-cuts": data.train_manifests(), "--dev-cuts": data.cuts("dev")}
        for_exec["--limits"] = data.prepared(data.limits)
        for_exec |= {"--noise": list(augmenting.noise), "--rir": list(augmenting.rir)}
        began = planned.augment if resumption else None
        planned.augment = augmenting.decided(bool(finetuning), began)
        for_exec["--augment"] = "auto" if planned.augment is None else planned.augment
        for flag in (flag for flag in _FOR_EXEC if flag not in known):
            value, flags = take(flag, flags)
            for_exec |= {flag: value} if value else {}
        for_script = self._places() | resumption
        for_script["--max-duration"] = trained.get("max_duration") or max_duration(plan, self._seconds)
        if options.precision is None and not value_in(flags, "--use-fp16") and not value_in(flags, "--use-bf16"):
            precision = trained or {"use_fp16": device_type == "cuda"}
            for_script |= _by_flag({name: precision.get(name) for name in ("use_fp16", "use_bf16")})

        def command_with(changes: Flags, *switches: str) -> list[str]:
            arguments = [*spell(planned.script_flags | for_script | settings, known), *flags, *spell(changes, known)]
            return command([*switches, *spell(planned.exec_flags | for_exec), str(self._train_script), *arguments])

        if not resumption:
            if not value_in(given, "--max-duration") and device_type == "cuda":
                for_script["--max-duration"] = self._measured(for_script["--max-duration"], command_with)
            seconds = value_in(given, "--max-duration") or for_script["--max-duration"]
            planned.add_schedule(plan, POSITIVE(seconds, click.Option(["--max-duration"])), known)
            planned.save(experiment)
            record_normalization(data, experiment.root)
            if not finetuning:
                warn_if_too_small(data)
        elif planned.augment != began:
            last_epoch = epochs if epochs.isdigit() else (known | planned.script_flags).get("--num-epochs") or 0
            if resumption.get("--start-epoch", 0) <= int(last_epoch):  # a finished run refuses the change
                planned.save(experiment)
        if "--spec-aug-start-epoch" in for_exec:
            planned.exec_flags.pop("--spec-aug-wait-epochs", None)
        planned.announce(plan, [*given, *spell(for_exec)])
        return command_with({}, "--progress", *(as_flags(finetuning) if finetuning else ()))

    def _measured(self, most: int, command_with: Callable[[Flags, str], list[str]]) -> int:
        """A script fixes its sampler before its model is in reach, so a run of its own does the OOM scan."""
        from recipe_guard.guards.oom_scan import fitting_duration

        log.info(f"Measuring how much of --max-duration {most} fits in memory.")
        folder = self._experiment.root / ".scan"
        try:
            command = command_with({"--max-duration": most, "--exp-dir": folder, "--world-size": 1}, "--scan-only")
            if code := subprocess.run(command).returncode:
                raise SystemExit(max(code, 1))  # the script has said why
            seconds = fitting_duration(read_history(folder).scan, most)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        log.info(f"Using --max-duration {seconds}.")
        return seconds

    def _require_trainable(self, known: Flags, settings: Flags) -> None:
        data = self._data
        if "dev" not in data.splits():
            raise UsageError(f"icefall's recipes need a dev set, and {data.root} has none. Name one with --dev.")
        if "--exp-dir" not in known or known.keys().isdisjoint(("--bpe-model", "--lang-dir")):
            raise UsageError(f"{self._train_script} takes no --exp-dir or no BPE model, so only `exec` can run it.")
        if unknown := [flag for flag, value in settings.items() if value is True and flag not in known]:
            raise UsageError(f"{self._train_script} has no {unknown[0]}.")
        if any(is_in_a_shard(line) for _, line in numbered_lines(data.prepared(data.cuts("train")))):
            raise UsageError(f"The features of {data.root} lie in your shards. Prepare it again with --shar false.")

    def check_training_flags(self, flags: Sequence[str]) -> None:
        """A mistyped flag would otherwise show only after preparation. argparse takes any unambiguous beginning."""
        near = [
            *self._train_script.resolve().parent.glob("*.py"),
            *self._train_script.resolve().parents[1].glob("local/*.py"),
        ]
        names = [each.partition("=")[0] for each in flags if each.startswith("--")]
        for name in (name for name in names if name not in ("--help", *_FOR_EXEC)):
            if not any(mentions(file, f'"{name}') or mentions(file, f"'{name}") for file in near if file.exists()):
                close = difflib.get_close_matches(name, flags_of(self._train_script), n=1)
                raise UsageError(f"{self._train_script} has no {name}." + (f" Is it {close[0]}?" if close else ""))

    def decodings(
        self, splits: Sequence[str], methods: Sequence[str], settings: Mapping[str, Any], flags: Sequence[str]
    ) -> Iterator[list[str]]:
        splits, settings = choose_splits(self._data, splits), _by_flag(settings)
        asked = (str(value_in([*spell(settings), *flags], flag)) for flag in ("--epoch", "--avg"))
        epoch, count = (int(value) if value.isdigit() else None for value in asked)
        average = self._experiment.average(epoch, 1 if value_in(flags, "--iter") else count)
        checkpoints.require_kind(trained := checkpoints.peek(average.paths[-1]), average.paths[-1], ours=False)
        self._experiment.require_tokenizer(self._data.prepared(self._data.bpe_model))
        scripts = self.scripts_for(methods or self._default_methods(trained))
        usual = self._places() | model_flags(self._train_script, for_decoding(trained))
        usual |= {"--epoch": average.epoch, "--avg": average.count, "--use-averaged-model": average.is_running}
        usual["--max-duration"] = max_duration(TrainingPlan(sum(self._seconds), "cpu"), self._seconds)
        for split, (method, script) in itertools.product(splits, scripts.items()):
            for_script = usual | {"--decoding-method": method, "--method": method} | settings
            known = flags_of(script)
            if mentions(script, "add_model_arguments"):
                known |= declared_flags(self._train_script, "add_model_arguments")
            for_exec = {"--test-cuts": self._data.prepared(self._data.cuts(split))}
            yield [*spell(for_exec), str(script), *spell(for_script, known), *flags]

    def scripts_for(self, methods: Sequence[str]) -> dict[str, Path]:
        scripts = {method: script for method in methods if (script := self._script_for(method))}
        if unknown := [method for method in methods if method not in scripts]:
            raise UsageError(f"Neither decode.py nor ctc_decode.py of {self._folder} has the method {unknown[0]}.")
        return scripts

    def _places(self) -> dict[str, Any]:
        data = self._data
        places = {"--bpe-model": data.prepared(data.bpe_model), "--lang-dir": data.lang}
        return {"--exp-dir": self._experiment.root, "--manifest-dir": data.cuts("train").parent} | places

    @cached_property
    def _seconds(self) -> list[float]:
        return [row.seconds for row in read_ledger(self._data.ledger("train")) if row.status != "rejected"]

    def _stretch(self) -> float:
        """How the weights of several corpora change the hours of an epoch."""
        mixture = Mixture(self._data.corpora())
        for number, row in enumerate(read_ledger(self._data.ledger("train")) if mixture.shares else ()):
            if row.status != "rejected":
                mixture.add(number, row.id, row.seconds)
        return mixture.stretch

    def _resumption(self, known: Flags) -> tuple[Flags, Checkpoint]:
        """The flags that resume, and what the checkpoint says of its run."""
        epochs, steps = self._experiment.epochs(), self._experiment.steps()
        latest = self._experiment.latest() if "--start-batch" in known else epochs.get(max(epochs, default=0))
        if not latest:
            return {}, {}
        checkpoints.require_kind(trained := checkpoints.peek(latest), latest, ours=False)
        flags = {"--start-batch": max(steps)} if latest in steps.values() else {"--start-epoch": max(epochs) + 1}
        return flags, trained

    def _script_for(self, method: str) -> Path | None:
        scripts = [self._folder / name for name in ("decode.py", "ctc_decode.py")]
        scripts = scripts[::-1] if method.startswith("ctc") else scripts
        return next((script for script in scripts if script.is_file() and mentions(script, f'"{method}"')), None)

    def _default_methods(self, trained: Mapping[str, Any]) -> list[str]:
        """For each head, the plainest search that the recipe has. None needs a lexicon or a language model."""
        transducer, ctc = (next(filter(self._script_for, searches), None) for searches in _PLAIN_SEARCHES)
        has_head = {transducer: trained.get("use_transducer", True), ctc: trained.get("use_ctc", not transducer)}
        if not (methods := [method for method, is_there in has_head.items() if method and is_there]):
            raise UsageError(f"{self._folder} has no plain search for this model. Name one with --decoding-method.")
        return methods


def _by_flag(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What is `auto` or off is left to the recipe. Its --max-duration is a whole number."""
    given = {flag_of(name): value for name, value in settings.items() if value is not None and value is not False}
    return {flag: math.ceil(value) if isinstance(value, float) else value for flag, value in given.items()}


def _has_gpu() -> bool:
    from recipe_guard.runtime.devices import usable_gpus

    return usable_gpus() > 0
