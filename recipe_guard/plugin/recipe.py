"""From prepared data to an icefall recipe's command lines, for `run.sh --icefall-recipe`."""

import difflib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.files import numbered, numbered_lines, write_bytes
from recipe_guard.common.options import Folders, as_flags, flag_of
from recipe_guard.data.foreign_cuts import is_in_a_shard
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import read_ledger
from recipe_guard.data.text.model_text import record_normalization
from recipe_guard.guards.options import RunOptions
from recipe_guard.guards.provenance import require_no_more_epochs
from recipe_guard.models.chosen_epochs import chosen_count
from recipe_guard.models.options import Finetuning
from recipe_guard.plugin.base_model import base_shape
from recipe_guard.plugin.batch_size import largest_useful_duration, measure_max_duration, usual_max_duration
from recipe_guard.plugin.plan import Plan
from recipe_guard.plugin.schedule import Workload, fit_schedule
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
from recipe_guard.plugin.trained.checkpoints import for_decoding, has_running_average, load_params
from recipe_guard.plugin.zipformer_shapes import SHAPING
from recipe_guard.scoring.coverage import choose_splits

_PLAIN_SEARCHES = (("greedy_search",), ("ctc-greedy-search", "ctc-decoding"))
# What the scripts have no flag for.
_FOR_EXEC = ("--warm-step", "--spec-aug-start-epoch", "--spec-aug-wait-epochs", "--expect-blank", "--modified-loss")


class Recipe:
    """A folder such as egs/librispeech/ASR/zipformer. Each command is the arguments of `recipe-guard exec`."""

    def __init__(self, folder: Path, folders: Folders) -> None:
        self._folder, self._data, self._exp_dir = folder, DataDir(folders.data_dir), folders.exp_dir
        self._train_script = folder / "train.py"
        if not self._train_script.is_file():
            raise UsageError(f"{folder} has no train.py. Name a folder such as egs/librispeech/ASR/zipformer.")

    def training(
        self,
        options: RunOptions,
        finetuning: Finetuning,
        flags: Sequence[str],
        command: Callable[[list[str]], list[str]],
    ) -> list[str]:
        """The user's `flags` come last, and so win. `command` makes a command line of the arguments of `exec`."""
        data, known = self._data, flags_of(self._train_script)
        settings = _by_flag(asdict(options) | {"size": None})
        self._require_trainable(known, settings)
        resumption, trained = self._resumption(known)
        asked = str(value_in(flags, "--num-epochs") or options.num_epochs)
        if asked.isdigit():
            require_no_more_epochs(self._exp_dir, max(numbered(self._exp_dir, "epoch"), default=0), int(asked))
        work = Workload(sum(self._seconds), "cuda" if _has_gpu() else "cpu", options.world_size)
        plan = self._plan(options.size, finetuning, work, flags, is_resumed=bool(resumption))
        given = [*spell(settings), *flags]
        ours: Flags = {"--train-cuts": data.train_manifests(), "--dev-cuts": data.cuts("dev")}
        ours["--limits"] = data.prepared(data.limits)
        for flag in (flag for flag in _FOR_EXEC if flag not in known):
            value, flags = take(flag, flags)
            ours |= {flag: value} if value else {}
        its = self._places() | resumption
        its["--max-duration"] = trained.get("max_duration") or usual_max_duration(self._seconds, work.device_type)

        def spelled(changes: Mapping[str, Any], *for_exec: str) -> list[str]:
            theirs = [*spell(plan.script_flags | its | settings, known), *flags, *spell(changes, known)]
            return command([*for_exec, *spell(plan.exec_flags | ours), str(self._train_script), *theirs])

        def scan_only(seconds: int, folder: Path) -> list[str]:
            return spelled({"--max-duration": seconds, "--exp-dir": folder, "--world-size": 1}, "--scan-only")

        if options.precision is None and not value_in(flags, "--use-fp16") and not value_in(flags, "--use-bf16"):
            chosen = (
                {name: trained.get(name) for name in ("use_fp16", "use_bf16")} if trained else {"use_fp16": _has_gpu()}
            )
            its |= _by_flag(chosen)
        if not resumption:
            if not value_in(given, "--max-duration") and _has_gpu():
                most = largest_useful_duration(self._seconds, options.num_epochs or work.epochs, options.world_size)
                its["--max-duration"] = measure_max_duration(most, self._exp_dir / ".scan", scan_only)
            max_duration = _seconds_in(value_in(given, "--max-duration") or its["--max-duration"])
            schedule, plan.exec_flags = fit_schedule(work, max_duration, known, bool(finetuning))
            plan.script_flags |= schedule
            plan.save(self._exp_dir)
        if "--spec-aug-start-epoch" in ours:
            plan.exec_flags.pop("--spec-aug-wait-epochs", None)
        plan.announce(work, [*given, *spell(ours)])
        return spelled({}, "--progress", *(as_flags(finetuning) if finetuning and not resumption else ()))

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

    def _plan(
        self, size: str | None, finetuning: Finetuning, work: Workload, flags: Sequence[str], is_resumed: bool
    ) -> Plan:
        """A new run's has the model's shape, but no schedule yet."""
        exp_dir, known, bpe_model = (
            self._exp_dir,
            flags_of(self._train_script),
            self._data.prepared(self._data.bpe_model),
        )
        if is_resumed:
            self._check_tokenizer()
            finetuning.require_recorded(exp_dir)
            return Plan.resumed(exp_dir, size)
        plan = Plan.of_size(size, work, known, flags)
        if finetuning:
            shape = base_shape(finetuning, self._train_script, known, bpe_model)
            if size and any(shape.get(flag) != (known | plan.script_flags)[flag] for flag in SHAPING):
                raise UsageError(f"{finetuning.checkpoint} is not of --size {size}. Leave that flag out.")
            plan = Plan(size, {flag: value for flag, value in shape.items() if value != known.get(flag)})
        write_bytes(exp_dir / "bpe.model", bpe_model.read_bytes())
        record_normalization(self._data, exp_dir)
        finetuning.record(exp_dir)
        return plan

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
        epoch = settings.get("--epoch", max(numbered(self._exp_dir, "epoch"), default=None))
        if epoch is None:
            raise RecipeError(f"{self._exp_dir} has no epoch-N.pt. Train first.")
        trained = load_params(self._exp_dir / f"epoch-{epoch}.pt")
        self._check_tokenizer()
        scripts = self.scripts_for(methods or self._default_methods(trained))
        of_the_model, max_duration = (
            self._places() | model_flags(self._train_script, for_decoding(trained)),
            usual_max_duration(self._seconds),
        )
        settings = ({"--avg": count} if (count := chosen_count(self._exp_dir, epoch)) else {}) | settings
        avg = value_in(flags, "--avg") or settings.get("--avg", 0)
        is_averaged = str(avg).isdigit() and has_running_average(self._exp_dir, epoch, int(avg), trained)
        for split, (method, script) in itertools.product(splits, scripts.items()):
            its = of_the_model | {"--avg": 1, "--use-averaged-model": is_averaged}
            its |= {"--decoding-method": method, "--method": method, "--max-duration": max_duration}
            its |= settings | {"--epoch": epoch}
            known = flags_of(script)
            if mentions(script, "add_model_arguments"):
                known |= declared_flags(self._train_script, "add_model_arguments")
            ours = {"--test-cuts": self._data.prepared(self._data.cuts(split))}
            yield [*spell(ours), str(script), *spell(its, known), *flags]

    def scripts_for(self, methods: Sequence[str]) -> dict[str, Path]:
        scripts = {method: script for method in methods if (script := self._script_for(method))}
        if unknown := [method for method in methods if method not in scripts]:
            raise UsageError(f"Neither decode.py nor ctc_decode.py of {self._folder} has the method {unknown[0]}.")
        return scripts

    def _places(self) -> dict[str, Any]:
        data = self._data
        places = {"--bpe-model": data.prepared(data.bpe_model), "--lang-dir": data.lang}
        return {"--exp-dir": self._exp_dir, "--manifest-dir": data.cuts("train").parent} | places

    @cached_property
    def _seconds(self) -> list[float]:
        return [row.seconds for row in read_ledger(self._data.ledger("train")) if row.status != "rejected"]

    def _resumption(self, known: Flags) -> tuple[dict[str, Any], dict[str, Any]]:
        """The flags that resume, and what the checkpoint says of its run."""
        epochs, steps = numbered(self._exp_dir, "epoch"), numbered(self._exp_dir, "checkpoint")
        last_epoch = load_params(epochs[max(epochs)]) if epochs else {}
        if steps and "--start-batch" in known and max(steps) > last_epoch.get("batch_idx_train", 0):
            return {"--start-batch": max(steps)}, load_params(steps[max(steps)])
        return {"--start-epoch": max(epochs) + 1} if epochs else {}, last_epoch

    def _check_tokenizer(self) -> None:
        trained_with, prepared = self._exp_dir / "bpe.model", self._data.prepared(self._data.bpe_model)
        if trained_with.exists() and trained_with.read_bytes() != prepared.read_bytes():
            raise UsageError(
                f"{self._exp_dir} was trained with another tokenizer than {prepared}. Use a new --exp-dir."
            )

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


def _seconds_in(value: str | float) -> float:
    try:
        if 0 < (seconds := float(value)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise UsageError(f"--max-duration must be a positive number of seconds, not {value}.")


def _has_gpu() -> bool:
    import torch

    return torch.cuda.device_count() > 0  # unlike `is_available`, it starts no CUDA in this process
