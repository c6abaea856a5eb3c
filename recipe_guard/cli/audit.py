"""Auditing cuts, and summing up a run."""

import sys
from pathlib import Path

import click
import orjson

from recipe_guard.cli import options
from recipe_guard.cli.options import EXISTING_FILE
from recipe_guard.data.layout import DataDir
from recipe_guard.errors import RecipeError
from recipe_guard.files import FORMAT_VERSION


@click.command()
@click.argument("cuts", type=EXISTING_FILE, nargs=-1, required=True)
@click.option("--bpe-model", type=EXISTING_FILE, help="Count tokens with this. [default: count words]")
@click.option("--limits", type=EXISTING_FILE, help="Also apply this limits.json.")
@options.heads
@options.max_overrun
@options.allow_empty_text
@click.option("--deep", is_flag=True, help="Also load the features, or without them the audio.")
@click.option("--fix", type=click.Path(dir_okay=False, path_type=Path), help="Write the sound and repaired cuts here.")
@click.option("--json", "as_json", is_flag=True, help="Print the totals and every fault as JSON.")
def check(
    cuts: tuple[Path, ...],
    bpe_model: Path | None,
    limits: Path | None,
    heads: tuple[str, ...],
    max_overrun: float,
    allow_empty_text: bool,
    deep: bool,
    fix: Path | None,
    as_json: bool,
) -> None:
    """Audit lhotse cuts for what would break training. Exits 1 on any fault, fixed or not."""
    from recipe_guard.data.check import CheckOptions, check_cuts
    from recipe_guard.data.limits import Limits
    from recipe_guard.data.tokenizer import Tokenizer

    if fix and fix.resolve() in [path.resolve() for path in cuts]:
        raise click.UsageError(f"--fix {fix} is an input. Name a new file.")
    if fix and not fix.name.endswith((".jsonl", ".jsonl.gz")):
        raise click.UsageError("--fix must end in .jsonl or .jsonl.gz, or lhotse will not read it.")
    if limits and not bpe_model:
        raise click.UsageError("--limits counts tokens, so it needs --bpe-model.")
    tokenizer, thresholds = Tokenizer.load(bpe_model) if bpe_model else None, Limits.load(limits) if limits else None
    findings = check_cuts(cuts, CheckOptions(heads, max_overrun, allow_empty_text, deep, tokenizer, thresholds), fix)
    if as_json:
        totals = {tally.split: tally.by_status for tally in findings.tallies}
        faults = [row.to_json() for row in findings.faults]
        click.echo(orjson.dumps({"format_version": FORMAT_VERSION, "files": totals, "faults": faults}))
    else:
        click.echo("\n".join(line for tally in findings.tallies for line in (*tally.causes(), tally.totals())))
    if empty := [tally.split for tally in findings.tallies if not tally.total.utterances]:
        raise RecipeError(f"{empty[0]} holds no cuts.")
    sys.exit(1 if findings.faults else 0)


@click.command()
@options.data_dir
@options.exp_dir
def report(data_dir: Path, exp_dir: Path) -> None:
    """Sum up a run: what was rejected, what the guards did, and each WER."""
    from recipe_guard.report.summary import summarize

    click.echo("\n".join(summarize(DataDir(data_dir), exp_dir)))


COMMANDS = (check, report)
