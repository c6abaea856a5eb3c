"""Measuring a trained model on new data, and one result against another."""

import logging
import sys
from pathlib import Path

import click
import orjson

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.options import EXISTING_FOLDER

log = logging.getLogger(__name__)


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
    from recipe_guard.scoring.comparison_text import describe, to_json
    from recipe_guard.scoring.result_pairs import pair_results
    from recipe_guard.scoring.stored_result import StoredResult

    refusals = 0
    for number, folders in enumerate(pair_results(a, b)):
        try:
            found = comparison.compare(StoredResult.read(folders[0]), StoredResult.read(folders[1]))
        except RecipeError as error:
            log.error(error)
            refusals += 1
        else:
            click.echo(orjson.dumps(to_json(found)) if as_json else "\n" * (number > 0) + "\n".join(describe(found)))
    sys.exit(1 if refusals else 0)


COMMANDS = (compare,)
