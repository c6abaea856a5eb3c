"""The stages of prepare.sh."""

from pathlib import Path

import click

from recipe_guard.cli import options
from recipe_guard.cli.options import COUNT, EXISTING, EXISTING_FILE, EXISTING_FOLDER, FOLDER, NOT_NEGATIVE, POSITIVE
from recipe_guard.common.files import locked
from recipe_guard.data.layout import DataDir
from recipe_guard.data.options import AudioOptions, ImportOptions
from recipe_guard.data.stages.stage import Tolerance
from recipe_guard.data.text.kaldi_table import read_ids
from recipe_guard.runtime.cluster import Cluster
from recipe_guard.runtime.processes import Workers, usable_cores

_nj = click.option("--nj", type=COUNT, default=lambda: min(usable_cores(), 16), show_default="cores", help="Processes.")
_executor = click.option(
    "--executor", metavar="ADDRESS", help="A Dask scheduler, such as tcp://HOST:8786, to use instead of --nj processes."
)
_exclude = click.option(
    "--exclude",
    type=EXISTING_FILE,
    multiple=True,
    callback=lambda ctx, param, paths: frozenset(name for path in paths for name in read_ids(path)),
    help="Ids, one at the start of each line, that stage 3 leaves out of train and dev. May be repeated.",
)
_CASES = {"false": None, "true": "upper", "upper": "upper", "lower": "lower"}


def _workers(nj: int, executor: str | None, data_dir: Path) -> Workers:
    return Cluster(executor, data_dir.resolve()) if executor else nj


@click.command()
@click.argument("name", type=click.Choice(["demo", "an4", "librispeech"]))
@click.argument("out", type=FOLDER)
@click.option("--corpus-dir", type=FOLDER, help="Where the corpus is, or is to be downloaded. [default: download/]")
@options.switch("--full-libri", True, "LibriSpeech: train on all 960 hours, not only the clean 100.")
def corpus(name: str, out: Path, corpus_dir: Path | None, full_libri: bool) -> None:
    """Stage -1: get a corpus, and write its splits under OUT."""
    from recipe_guard.corpora import an4, demo, librispeech

    if name == "demo":
        demo.prepare(out)
    elif name == "an4":
        an4.prepare(corpus_dir, out)
    else:
        librispeech.prepare(corpus_dir, out, full_libri)


@click.command("import", short_help="Stage 0: measure the audio, and write manifests.")
@click.option("--train", type=EXISTING, required=True, help="A Kaldi data directory, lhotse cuts or a Shar folder.")
@click.option("--dev", type=EXISTING, help="Likewise. [default: a small part of train]")
@click.option("--test", type=EXISTING, multiple=True, help="Likewise. May be repeated.")
@options.data_dir
@click.option("--audio-root", type=EXISTING_FOLDER, help="Where relative audio paths start.")
@click.option("--channel", type=click.IntRange(0), help="The channel to use, from 0. [default: mix them down]")
@options.max_overrun
@options.switch("--allow-pipes", AudioOptions.allow_pipes, "Run the commands in wav.scp.")
@click.option(
    "--pipe-timeout", type=POSITIVE, default=AudioOptions.pipe_timeout, help="Seconds that one command may take."
)
@click.option(
    "--max-recording-hours", type=POSITIVE, default=AudioOptions.max_recording_hours, help="Refuse a longer recording."
)
@options.allow_empty_text
@click.option(
    "--normalize-text", type=click.Choice(list(_CASES)), default="false", help="Fold case and drop punctuation."
)
@options.max_rejected
@_exclude
@_nj
@_executor
def import_(
    train: Path,
    dev: Path | None,
    test: tuple[Path, ...],
    data_dir: Path,
    audio_root: Path | None,
    channel: int | None,
    max_overrun: float,
    allow_pipes: bool,
    pipe_timeout: float,
    max_recording_hours: float,
    allow_empty_text: bool,
    normalize_text: str,
    max_rejected: float,
    exclude: frozenset[str],
    nj: int,
    executor: str | None,
) -> None:
    """Stage 0: measure the audio, and write lhotse manifests and the ledger."""
    from recipe_guard.data.stages.import_stage import name_splits, run_import

    audio = AudioOptions(allow_pipes, pipe_timeout, max_recording_hours)
    settings = ImportOptions(audio_root, channel, max_overrun, allow_empty_text, _CASES[normalize_text], audio)
    sources, workers = name_splits(train, dev, test), _workers(nj, executor, data_dir)
    with locked(data_dir):
        run_import(DataDir(data_dir), sources, settings, workers, Tolerance(max_rejected, exclude))


@click.command()
@options.data_dir
@options.switch("--perturb-speed", False, "Also train on copies at 0.9 and 1.1 times the speed.")
@options.switch("--shar", False, "If train came as Shar, leave its data in its shards.")
@options.max_rejected
@_exclude
@_nj
@_executor
def fbank(
    data_dir: Path,
    perturb_speed: bool,
    shar: bool,
    max_rejected: float,
    exclude: frozenset[str],
    nj: int,
    executor: str | None,
) -> None:
    """Stage 1: compute 80-bin fbank features."""
    from recipe_guard.data.stages.fbank_stage import run_fbank

    with locked(data_dir):
        run_fbank(
            DataDir(data_dir), perturb_speed, shar, _workers(nj, executor, data_dir), Tolerance(max_rejected, exclude)
        )


@click.command()
@options.data_dir
@click.option(
    "--vocab-size",
    type=options.Bounded(1, 2**31 - 1),
    metavar="N",
    default=500,
    help="Adjusted if the text cannot support it.",
)
@click.option("--bpe-model", type=EXISTING_FILE, help="Use this sentencepiece model instead of training one.")
@options.max_rejected
@_exclude
def bpe(data_dir: Path, vocab_size: int, bpe_model: Path | None, max_rejected: float, exclude: frozenset[str]) -> None:
    """Stage 2: train the tokenizer."""
    from recipe_guard.data.stages.bpe_stage import run_bpe

    with locked(data_dir):
        run_bpe(DataDir(data_dir), vocab_size, bpe_model, Tolerance(max_rejected, exclude))


@click.command()
@options.data_dir
@options.heads
@options.automatic("--min-duration", NOT_NEGATIVE, "SECONDS", "Leave out shorter utterances.")
@options.automatic("--max-cut-duration", POSITIVE, "SECONDS", "Leave out longer utterances.")
@options.automatic("--min-tokens-per-second", NOT_NEGATIVE, "RATE", "Leave out sparser transcripts.")
@options.automatic("--max-tokens-per-second", POSITIVE, "RATE", "Leave out denser transcripts.")
@options.max_rejected
@_exclude
def limits(
    data_dir: Path, heads: tuple[str, ...], max_rejected: float, exclude: frozenset[str], **requested: float | None
) -> None:
    """Stage 3: derive the limits for train and dev. Shows what they cost."""
    from recipe_guard.data.stages.limits_stage import run_limits

    with locked(data_dir):
        run_limits(DataDir(data_dir), heads, requested, Tolerance(max_rejected, exclude))


@click.command()
@options.data_dir
@options.automatic("--shard-size", COUNT, "N", "Cuts in a shard: 1,000, or fewer in a small corpus.")
@options.max_rejected
@_nj
@_executor
def shar(data_dir: Path, shard_size: int | None, max_rejected: float, nj: int, executor: str | None) -> None:
    """Stage 4: shuffle train into lhotse Shar shards."""
    from recipe_guard.data.stages.shar_stage import run_shar

    with locked(data_dir):
        run_shar(DataDir(data_dir), shard_size, _workers(nj, executor, data_dir), max_rejected)


COMMANDS = (corpus, import_, fbank, bpe, limits, shar)
