"""Scoring transcripts, comparing two results, and summing up a run."""

import logging
import sys
from pathlib import Path

import click
import orjson

from recipe_guard.common.console import plural
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import is_locked
from recipe_guard.common.options import EXISTING_FILE, EXISTING_FOLDER, FOLDER, Folders, takes
from recipe_guard.common.outputs import OutputFolder
from recipe_guard.data.options import CASES
from recipe_guard.guards.policy import Policy
from recipe_guard.scoring.options import CoverageOptions

log = logging.getLogger(__name__)


@click.command(short_help="The WER or CER of two files of transcripts.")
@click.argument("ref", type=EXISTING_FILE)
@click.argument("hyp", type=EXISTING_FILE)
@click.option("--utt2spk", type=EXISTING_FILE, help="Also give each speaker's error rate.")
@click.option("--out-dir", type=FOLDER, help="Also write score.json, errs.txt and recogs.txt here.")
@click.option("--normalize-text", type=click.Choice(list(CASES)), default="false", help="Fold case, drop punctuation.")
@takes(CoverageOptions, "allow_missing")
def score(
    ref: Path, hyp: Path, utt2spk: Path | None, out_dir: Path | None, normalize_text: str, allow_missing: bool
) -> None:
    """The WER of HYP over every utterance of REF, or the CER for a script without spaces.

    Each is a Kaldi text file, or sclite's trn.
    """
    from recipe_guard.data.sources.utterance import refuse_models_label
    from recipe_guard.scoring.coverage import read_reference_file, read_transcripts
    from recipe_guard.scoring.error_rates import ErrorRate, headline

    if out_dir and (out_dir / "hyp.txt").resolve() in (ref.resolve(), hyp.resolve()):
        raise click.UsageError(f"{out_dir}/hyp.txt is an input, and would be written over. Use another --out-dir.")
    coverage, hypotheses = read_reference_file(ref), read_transcripts(hyp)
    for name in coverage.texts:
        refuse_models_label(name, str(ref))
    if case := CASES[normalize_text]:
        hypotheses = coverage.normalize(hypotheses, case)
    coverage.speakers = read_transcripts(utt2spk) if utt2spk else {}
    result = coverage.score(hypotheses, out_dir and OutputFolder(out_dir), how={})
    for speaker, rate in ErrorRate.by_speaker(result).items() if utt2spk else ():
        click.echo(f"{speaker}: %{rate.name} {rate.percent:.2f} [ {rate.counts.errors} / {rate.counts.ref_units} ]")
    click.echo(headline(result))
    if complaints := coverage.complaints(hypotheses, result, allow_missing):
        raise RecipeError(" ".join(complaints))


@click.command(short_help="Whether one result is better than another.")
@click.argument("a", type=EXISTING_FOLDER)
@click.argument("b", type=EXISTING_FOLDER)
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each pair of results.")
def compare(a: Path, b: Path, as_json: bool) -> None:
    """Whether B is better than A, by a paired bootstrap, and which speakers and utterances moved most.

    Each is a result folder, as EXP/decode/test/greedy_search is, or an experiment, whose results are paired by set and
    method.
    """
    from recipe_guard.scoring import comparison
    from recipe_guard.scoring.comparison import describe, to_json
    from recipe_guard.scoring.result_files import StoredResult

    refusals = 0
    for number, folders in enumerate(comparison.pair_results(a, b)):
        try:
            found = comparison.compare(StoredResult.read(folders[0]), StoredResult.read(folders[1]))
        except RecipeError as error:
            log.error(error)
            refusals += 1
        else:
            click.echo(orjson.dumps(to_json(found)) if as_json else "\n" * (number > 0) + "\n".join(describe(found)))
    sys.exit(1 if refusals else 0)


@click.command()
@takes(Folders, "data_dir", "exp_dir")
@click.option(
    "--failed-stage",
    type=click.Choice(["prepare", "train", "decode", "export"]),
    help="The stage that has just failed, if any.",
)
@takes(Policy, "max_rejected")
@takes(CoverageOptions, "allow_missing")
def report(data_dir: Path, exp_dir: Path, failed_stage: str | None, max_rejected: float, allow_missing: bool) -> None:
    """Sum up a run, here and in EXP/report.html. It need not have finished."""
    from recipe_guard.data.layout import DataDir
    from recipe_guard.experiment.folder import Experiment
    from recipe_guard.experiment.published import results_folder
    from recipe_guard.report.facts import gather
    from recipe_guard.report.page import write_page
    from recipe_guard.report.verdict import judge, summarize

    if Experiment(exp_dir).is_export():
        exp_dir = results_folder(exp_dir)
    if failed_stage and any(map(is_locked, (data_dir, exp_dir, exp_dir / "decode", exp_dir / "export"))):
        raise RecipeError("Another run is under way in these folders, so its report is left as it is.")
    facts = gather(DataDir(data_dir), exp_dir, failed_stage)
    if facts.is_empty and not failed_stage:
        raise RecipeError(f"{data_dir} holds no prepared data and {exp_dir} no run. Set --data-dir and --exp-dir.")
    verdict = judge(facts, max_rejected, allow_missing)
    click.echo("\n".join(summarize(facts, verdict)))
    click.echo(f"\nThe full report is {write_page(facts, verdict)}")
    if facts.damage:
        raise RecipeError(f"The report lacks what {plural(len(facts.damage), 'damaged file')} held.")


COMMANDS = (score, compare, report)
