"""The stages of prepare.sh."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from recipe_guard.cli.skipped import record_options
from recipe_guard.common.files import locked
from recipe_guard.common.options import (
    COUNT,
    EXISTING,
    EXISTING_FILE,
    FOLDER,
    NOT_NEGATIVE,
    POSITIVE,
    Bounded,
    Folders,
    Number,
    automatic,
    flag,
    heads_option,
    option,
    switch,
    takes,
)
from recipe_guard.data.layout import DataDir
from recipe_guard.data.options import FbankOptions, ImportOptions
from recipe_guard.data.stages.stage import Tolerance
from recipe_guard.data.text.lines import read_ids
from recipe_guard.experiment.finetuning import Finetuning
from recipe_guard.guards.policy import Policy
from recipe_guard.runtime.cluster import Cluster
from recipe_guard.runtime.processes import Pool, Workers, usable_cores


@dataclass(frozen=True)
class Jobs:
    nj: int = option(1, COUNT, "Processes.", default=lambda: min(usable_cores(), 16), show_default="cores")
    executor: str | None = option(
        None, str, "A Dask scheduler, such as tcp://HOST:8786, to use instead of --nj processes.", metavar="ADDRESS"
    )
    stall_timeout: float | None = automatic(
        POSITIVE, "SECONDS", "End a process that is stuck for so long. auto follows the run's pace.", harmless=True
    )

    def workers(self, data_dir: Path) -> Workers:
        return Cluster(self.executor, data_dir.resolve()) if self.executor else Pool(self.nj, self.stall_timeout)


@click.command()
@click.argument("name", type=click.Choice(["demo", "an4", "librispeech", "mini_librispeech"]))
@click.argument("out", type=FOLDER)
@click.option("--corpus-dir", type=FOLDER, help="Where the corpus is, or is to be downloaded. [default: download/]")
@flag("full_libri", switch(True, "LibriSpeech: train on all 960 hours, not only the clean 100."))
def corpus(name: str, out: Path, corpus_dir: Path | None, full_libri: bool) -> None:
    """Stage -1: get a corpus, and write its splits under OUT."""
    from recipe_guard.corpora import an4, demo, librispeech

    if name == "demo":
        demo.prepare(out)
    elif name == "an4":
        an4.prepare(corpus_dir, out)
    elif name == "librispeech":
        librispeech.prepare(corpus_dir, out, full_libri)
    else:
        librispeech.prepare_mini(corpus_dir, out)


_data_dir, _max_rejected = takes(Folders, "data_dir"), takes(Policy, "max_rejected")
_WEIGHT = Number(1e-9, 1e12)  # wide enough for shares and for counts of utterances
_exclude = click.option(
    "--exclude",
    type=EXISTING_FILE,
    multiple=True,
    callback=lambda ctx, param, paths: frozenset(name for path in paths for name in read_ids(path)),
    help="Ids, one at the start of each line, that stage 3 leaves out of train and dev. May be repeated.",
)


def _stage(command: Callable[..., None]) -> Callable[..., Any]:
    """Pass a stage its folder, locked, as `data`, and what it may lose as `tolerance`."""

    @functools.wraps(command)
    def run(*options: Any, data_dir: Path, max_rejected: float, exclude: frozenset[str], **values: Any) -> None:
        with locked(data_dir):
            command(*options, data=DataDir(data_dir), tolerance=Tolerance(max_rejected, exclude), **values)
            record_options(DataDir(data_dir))

    return _data_dir(_max_rejected(_exclude(run)))


@click.command("import", short_help="Stage 0: measure the audio, and write manifests.")
@click.option("--train", type=EXISTING, required=True, multiple=True, help="A corpus in any form. May be repeated.")
@flag("train_weight", option((), _WEIGHT, "For each --train, its share of the utterances that training draws."))
@click.option("--dev", type=EXISTING, help="Your validation data. [default: a small part of train]")
@click.option("--test", type=EXISTING, multiple=True, help="Your test data. May be repeated.")
@takes(ImportOptions)
@takes(Jobs)
@takes(Finetuning)
@_stage
def import_(
    options: ImportOptions, jobs: Jobs, finetuning: Finetuning, data: DataDir, tolerance: Tolerance, **sources: Any
) -> None:
    """Stage 0: measure the audio, and write lhotse manifests and the ledger."""
    from recipe_guard.data.stages.import_stage import name_splits, run_import
    from recipe_guard.data.text.alphabet import normalization_for

    if options.normalize_case == "auto":
        options = replace(options, normalize_case=normalization_for(finetuning))
        click.get_current_context().params["normalize_case"] = options.normalize_case  # for the stage's record
    splits = name_splits(sources["train"], sources["dev"], sources["test"])
    run_import(data, splits, options, jobs.workers(data.root), tolerance, weights=sources["train_weight"])


@click.command()
@takes(FbankOptions)
@takes(Jobs)
@_stage
def fbank(options: FbankOptions, jobs: Jobs, data: DataDir, tolerance: Tolerance) -> None:
    """Stage 1: compute 80-bin fbank features."""
    from recipe_guard.data.stages.fbank_stage import run_fbank

    run_fbank(data, options, jobs.workers(data.root), tolerance)


@click.command()
@flag("tokens", option("auto", click.Choice(["auto", "bpe", "char"]), "auto is char for text without spaces."))
@flag("vocab_size", automatic(Bounded(1, 2**31 - 1), "N", "BPE pieces. auto goes by the amount of text."))
@click.option("--bpe-model", type=EXISTING_FILE, help="Use this sentencepiece model instead of training one.")
@takes(Finetuning, "finetune_from", "new_tokenizer")
@_stage
def bpe(
    data: DataDir, tolerance: Tolerance, tokens: str, vocab_size: int | None, bpe_model: Path | None, **base: Any
) -> None:
    """Stage 2: train the tokenizer."""
    from recipe_guard.data.stages.bpe_stage import run_bpe

    run_bpe(data, tokens, vocab_size, bpe_model, Finetuning(**base), tolerance)


@click.command()
@flag("heads", heads_option())
@flag("min_duration", automatic(NOT_NEGATIVE, "SECONDS", "Leave out shorter utterances."))
@flag("max_cut_duration", automatic(POSITIVE, "SECONDS", "Leave out longer utterances."))
@flag("min_tokens_per_second", automatic(NOT_NEGATIVE, "RATE", "Leave out sparser transcripts."))
@flag("max_tokens_per_second", automatic(POSITIVE, "RATE", "Leave out denser transcripts."))
@takes(Finetuning)
@_stage
def limits(
    finetuning: Finetuning, data: DataDir, tolerance: Tolerance, heads: tuple[str, ...], **requested: float | None
) -> None:
    """Stage 3: derive the limits for train and dev. Shows what they cost."""
    from recipe_guard.data.stages.limits_stage import run_limits

    run_limits(data, heads, finetuning.is_wav2vec2, requested, tolerance)


@click.command()
@flag("shard_size", automatic(COUNT, "N", "Cuts in a shard: 1,000, or fewer in a small corpus."))
@takes(Jobs)
@takes(Finetuning)
@_data_dir
@_max_rejected
def shar(jobs: Jobs, finetuning: Finetuning, data_dir: Path, shard_size: int | None, max_rejected: float) -> None:
    """Stage 4: shuffle train into lhotse Shar shards."""
    from recipe_guard.data.stages.shar_stage import run_shar

    with locked(data_dir):
        run_shar(DataDir(data_dir), shard_size, jobs.workers(data_dir), max_rejected, finetuning.is_wav2vec2)
        record_options(DataDir(data_dir))


COMMANDS = (corpus, import_, fbank, bpe, limits, shar)
