"""Decoding and scoring."""

import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import click

from recipe_guard.cli import options
from recipe_guard.cli.options import COUNT, EXISTING_FILE, FOLDER, POSITIVE
from recipe_guard.common.console import log_to_console, log_to_file, plural, some
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import locked
from recipe_guard.data.layout import DataDir
from recipe_guard.decode.options import METHODS, SearchOptions

log = logging.getLogger(__name__)

_LONGEST_WAIT_FOR_A_RANK = timedelta(days=1)  # ranks meet only when they have finished a split
_MISSING_REMEDY = "The rest count as deletions. Pass --allow-missing true to accept that."


def _model_and_search(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        options.automatic("--max-duration", POSITIVE, "SECONDS", "Padded seconds in a batch. It changes no result."),
        options.backend,
        click.option(
            "--ctc-topo",
            type=click.Choice(["auto", "standard", "modified"]),
            default=SearchOptions.ctc_topo,
            help="For ctc-decoding. auto is modified above 500 tokens.",
        ),
        click.option("--beam-size", type=COUNT, default=SearchOptions.beam_size, help="For modified_beam_search."),
        options.automatic("--avg", COUNT, "N", "Epochs to average: the last quarter, up to 10."),
        options.automatic("--epoch", COUNT, "N", "The last epoch to use."),
        options.exp_dir,
    ):
        command = option(command)
    return command


@click.command()
@options.data_dir
@_model_and_search
@click.option(
    "--decoding-method",
    type=click.Choice([*METHODS, "all"]),
    multiple=True,
    help="May be repeated. [default: the greedy search of each head]",
)
@click.option("--split", "splits", multiple=True, help="dev or a test set. May be repeated. [default: the test sets]")
@click.option("--bpe-model", type=EXISTING_FILE, help="Must be the model's. [default: DATA/lang_bpe/bpe.model]")
@click.option(
    "--world-size", type=COUNT, default=1, help="Worker processes, spread over the GPUs. torchrun sets its own."
)
@options.allow_missing
@options.check_options
def decode(
    data_dir: Path,
    exp_dir: Path,
    epoch: int | None,
    avg: int | None,
    decoding_method: tuple[str, ...],
    splits: tuple[str, ...],
    bpe_model: Path | None,
    world_size: int,
    allow_missing: bool,
    check_options: bool,
    **search: Any,
) -> None:
    """Decode and score the test sets. The same command resumes an interrupted run."""
    if check_options:
        return

    import torch

    from recipe_guard.decode.recognizer import Recognizer
    from recipe_guard.decode.test_sets import Decoding, choose_splits
    from recipe_guard.runtime.launch import is_a_rank, process_group
    from recipe_guard.runtime.ranks import Ranks
    from recipe_guard.scoring.error_rates import headline

    world_size = 1 if is_a_rank() else world_size
    threads = max(1, torch.get_num_threads() // world_size)
    torch.set_num_threads(1)  # OpenMP's threads do not survive the fork of a worker
    data = DataDir(data_dir)
    chosen = choose_splits(data, splits)
    recognizer = Recognizer(exp_dir, bpe_model or data.prepared(data.bpe_model), epoch, avg, SearchOptions(**search))
    incomplete = {}
    # Over gloo, since the GPUs belong to the workers.
    with process_group("gloo", _LONGEST_WAIT_FOR_A_RANK), ExitStack() as stack:
        if (ranks := Ranks()).rank == 0:
            stack.enter_context(locked(exp_dir / "decode"))
            log_to_file(exp_dir / "log", "decode")
        else:
            log_to_console(logging.WARNING)
        log.info(f"Averaging {', '.join(path.name for path in recognizer.checkpoints)}.")
        for method in recognizer.methods(decoding_method):
            for split in chosen:
                result = Decoding(recognizer, method, data, split, exp_dir).run(ranks, world_size, threads)
                if result is None:
                    continue
                click.echo(f"{split}, {method}: {headline(result)}")
                if result["missing"]:
                    incomplete[split] = f"{split}: only {result['decoded']} of {result['expected']} were decoded."
    if incomplete and not allow_missing:
        raise RecipeError(" ".join([*incomplete.values(), _MISSING_REMEDY]))


@click.command(short_help="The WER of two Kaldi text files.")
@click.argument("ref", type=EXISTING_FILE)
@click.argument("hyp", type=EXISTING_FILE)
@click.option("--utt2spk", type=EXISTING_FILE, help="Also give each speaker's WER.")
@click.option("--out-dir", type=FOLDER, help="Also write score.json, errs.txt and recogs.txt here.")
@options.allow_missing
def score(ref: Path, hyp: Path, utt2spk: Path | None, out_dir: Path | None, allow_missing: bool) -> None:
    """The WER of two Kaldi text files, over every utterance of REF."""
    from recipe_guard.scoring import error_rates
    from recipe_guard.scoring.result_files import write_results

    if out_dir and (out_dir / "hyp.txt").resolve() in (ref.resolve(), hyp.resolve()):
        raise click.UsageError(f"{out_dir}/hyp.txt is an input, and would be written over. Use another --out-dir.")
    references, hypotheses = error_rates.read_transcripts(ref), error_rates.read_transcripts(hyp)
    if not references:
        raise RecipeError(f"{ref} has no transcripts.")
    scored = error_rates.align(references, hypotheses, error_rates.read_transcripts(utt2spk) if utt2spk else {})
    result = error_rates.score(scored)
    if out_dir:
        write_results(out_dir, scored, result)
    for speaker, own in result["speakers"].items() if utt2spk else ():
        click.echo(f"{speaker}: %WER {own['wer']:.2f} [ {own['errors']} / {own['ref_words']} ]")
    click.echo(error_rates.headline(result))
    if strangers := [name for name in hypotheses if name not in references]:
        raise RecipeError(f"{hyp} has {plural(len(strangers), 'id')} that {ref} lacks: {some(strangers)}.")
    if result["missing"] and not allow_missing:
        raise RecipeError(f"There are {len(hypotheses)} hypotheses for {len(references)} references. {_MISSING_REMEDY}")


@click.command()
@click.argument("audio", type=EXISTING_FILE, nargs=-1, required=True)
@_model_and_search
@click.option("--decoding-method", type=click.Choice(list(METHODS)), help="[default: a greedy search]")
def transcribe(
    audio: tuple[Path, ...],
    exp_dir: Path,
    epoch: int | None,
    avg: int | None,
    decoding_method: str | None,
    **search: Any,
) -> None:
    """Print each audio file's name and, after a tab, its text."""
    from recipe_guard.decode.recognizer import Recognizer
    from recipe_guard.decode.transcribe import transcribe_file

    recognizer = Recognizer(exp_dir, exp_dir / "bpe.model", epoch, avg, SearchOptions(**search))
    method = recognizer.methods([decoding_method] if decoding_method else [])[0]
    recognizer.move_to_device()
    failures = 0
    for path in audio:
        try:
            click.echo(f"{path}\t{transcribe_file(recognizer, method, path)}")
        except RecipeError as error:
            log.error(error)
            failures += 1
    sys.exit(1 if failures else 0)


COMMANDS = (decode, score, transcribe)
