"""Choosing a language model's weights on the dev set."""

import itertools
import logging
import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor

from recipe_guard.common.console import plural, progress
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import digest, write_json
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import printable
from recipe_guard.data.references import read_references
from recipe_guard.decode.automaton import Automaton, Fusion
from recipe_guard.decode.options import GUIDED_METHODS, METHODS, USUAL_WEIGHTS, Weights
from recipe_guard.decode.test_sets import Failure, Workers
from recipe_guard.scoring.alignment import align

log = logging.getLogger(__name__)

_MOST_SECONDS = 1800  # of a larger set, a sample is enough for three numbers
_WIDEST_BEAM = {"ctc": 64, "transducer": 16}  # some 25 settings are tried
_SCALES = (0.0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0, 1.3, 1.6)
_BONUSES = (-3.0, -2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0)
# The third weight offsets the language model's cost. So it is a share of a multiple of the scale, and moves with it.
_THIRD_WEIGHT = {"ctc": ("blank_penalty", 5.0), "transducer": ("ilme_scale", 1.0)}
_SHARES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0, 1.2)
_FIRST_POINTS = ((0.0, 0.0, 0.0), (0.3, 0.5, 0.0), (0.6, 1.0, 0.0), (1.0, 2.0, 0.0), (0.3, 0.0, 0.6), (0.6, 0.0, 0.8))


def tune_weights(workers: Workers, methods: Sequence[str], data: DataDir, split: str) -> None:
    """For each search that has a language model, unless the user gave its weights.

    They are recorded, and found again while nothing has changed.
    """
    guidance = workers.decoder.guidance
    given = guidance.options.given_weights
    if not guidance.lm or not guidance.options.needs_tuning:
        return
    sample = _Sample(workers, data, split, guidance.lm.graph)
    for leak in guidance.lm.examine(sample.texts.values())[1]:
        log.warning(f"{split}: {leak}, so its weight may be tuned too high. Take them out of the text.")
    inputs = digest(workers.decoder.fingerprint, given, sample.texts, sample.lines)
    for method in filter(GUIDED_METHODS.__contains__, methods):
        record = stored = workers.ranks.gather(guidance.lm.last_tuning(method))[0]
        if record.get("inputs") != inputs:
            errors = search_weights(partial(sample.count_errors, method), METHODS[method], given)
            trials = [weights._asdict() | {"errors": count} for weights, count in errors.items()]
            record = trials[0] | {"inputs": inputs, "trials": trials}
        record = record | {"tuned_on": split, "data_dir": printable(str(data.root.resolve()))}
        guidance.tunings[method] = record
        if record != stored and workers.ranks.rank == 0:
            write_json(guidance.lm.tuning_file(method), record)
        log.info(
            f"{method}: of {plural(len(record['trials']), 'setting')}, {guidance.weights(method)} makes the fewest "
            f"errors on {plural(len(sample.texts), 'utterance')} of {split}: {record['errors']:,}."
        )
        if not record["ngram_lm_scale"] and "ngram_lm_scale" not in given:
            log.warning(f"The language model does not help {method} on {split}, so it has no weight.")


class _Sample:
    def __init__(self, workers: Workers, data: DataDir, split: str, graph: Automaton) -> None:
        self._workers, self._split, self._graph = workers, split, graph
        self._table = table = CutTable.read(data.prepared(data.cuts(split)))
        references = read_references(data.prepared(data.references(split)))
        rows = [row for row, name in enumerate(table.ids) if name in references]
        random.Random(0).shuffle(rows)
        before = itertools.accumulate((table.seconds[row] for row in rows), initial=0.0)
        self._rows = [row for row, seconds in zip(rows, before, strict=False) if seconds < _MOST_SECONDS]
        self.lines = [table.lines[row] for row in self._rows]
        self.texts = {table.ids[row]: references[table.ids[row]].text for row in self._rows}
        self._choices = {name: references[name].choices for name in self.texts if references[name].choices}

    def count_errors(self, method: str, trials: Sequence[Weights]) -> list[int]:
        def recognize(features: dict[str, Tensor]) -> list[list[str]]:
            decoder, encoded = self._workers.decoder, self._workers.decoder.encode(list(features.values()))
            beam = min(decoder.beam_of(method), _WIDEST_BEAM[METHODS[method]])
            found = [decoder.search(encoded, method, [Fusion(self._graph, *weights)], beam) for weights in trials]
            return [[each.text for each in own] for own in zip(*found, strict=True)]

        batches = self._workers.own_batches(self._table, self._rows)
        outcomes = self._workers.run(self._table, batches, recognize)
        merged = self._workers.merged(dict(progress(outcomes, f"Tuning {method}", sum(map(len, batches)))))
        texts = {name: found for name, found in merged.items() if not isinstance(found, Failure)}
        if not texts:
            reason = next((failure.reason for failure in merged.values()), "it has no utterances")
            raise RecipeError(f"The language model cannot be tuned on {self._split}: {reason}.")
        hypotheses = ({name: own[trial] for name, own in texts.items()} for trial in range(len(trials)))
        return [sum(one.errors for one in align(self.texts, each, {}, choices=self._choices)) for each in hypotheses]


def search_weights(
    count_errors: Callable[[Sequence[Weights]], list[int]], head: str, given: Mapping[str, float]
) -> dict[Weights, int]:
    """The errors of each that was tried, the best first. What is `given` stays as it is.

    It goes downhill on a grid, from the best of a few points that lie far apart.
    """
    third, multiple = _THIRD_WEIGHT[head]
    by_name = {"ngram_lm_scale": _SCALES, "word_bonus": _BONUSES, third: _SHARES}
    grids = [(given[name],) if name in given else grid for name, grid in by_name.items()]

    def weights_at(scale: float, bonus: float, share: float) -> Weights:
        return Weights(scale, bonus)._replace(**{third: round(share * multiple * scale, 2), **given})

    errors: dict[Weights, int] = {}
    points: dict[Weights, tuple[float, ...]] = {}
    nearby = [tuple(map(_nearest, grids, point)) for point in _FIRST_POINTS]
    while trials := {weights: point for point in nearby if (weights := weights_at(*point)) not in errors}:
        points |= trials
        errors |= zip(trials, count_errors(list(trials)), strict=True)
        errors = {each: errors[each] for each in sorted(errors, key=lambda each: (errors[each], _oddness(each)))}
        best = points[next(iter(errors))]
        nearby = [
            (*best[:axis], value, *best[axis + 1 :])
            for axis, grid in enumerate(grids)
            for value in _around(grid, best[axis])
        ]
    return errors


def _nearest(grid: Sequence[float], value: float) -> float:
    return min(grid, key=lambda each: abs(each - value))


def _around(grid: Sequence[float], value: float) -> Sequence[float]:
    return grid[max(grid.index(value) - 1, 0) : grid.index(value) + 2]


def _oddness(weights: Weights) -> tuple[float, ...]:
    """Where dev cannot tell two apart, the more usual one wins."""
    return tuple(abs(own - usual) for own, usual in zip(weights, USUAL_WEIGHTS, strict=True))
