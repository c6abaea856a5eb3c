"""Two results on the same references: the difference, how sure it is, and where it comes from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from recipe_guard.common.console import plural, some
from recipe_guard.common.errors import RecipeError
from recipe_guard.scoring.alignment import Pairs, Scored, align, choose_metric, units_of
from recipe_guard.scoring.bootstrap import Change, Difference
from recipe_guard.scoring.error_rates import HOTWORD_PARTS
from recipe_guard.scoring.hotword_errors import HotwordSplitter
from recipe_guard.scoring.stored_result import StoredResult

_MOST_MOVED = 5  # each way
_EXCERPT_UNITS = 8


@dataclass(frozen=True)
class Comparison:
    a: StoredResult
    b: StoredResult
    metric: str
    overall: Difference
    by_hotwords: dict[str, Difference]  # on "hotwords" and on "the rest", if there are any
    speakers: dict[str, Change]  # those that moved most, from B's greatest gain to its greatest loss
    utterances: dict[str, Change]  # likewise


def compare(a: StoredResult, b: StoredResult, hotwords: Sequence[str] = ()) -> Comparison:
    """The `hotwords` are by default those that either result was scored with."""
    _require_complete(a)
    _require_complete(b)
    metric = choose_metric(a.references.values())
    _require_same_references(a, b, metric)
    in_a, in_b = _aligned(a, metric), _aligned(b, metric)
    pairs = {one.id: (one.alignment, other.alignment) for one, other in zip(in_a, in_b, strict=True)}
    changes = {name: _change(*pair) for name, pair in pairs.items()}
    overall = Difference.of(list(changes.values()))
    by_hotwords = {}
    if phrases := hotwords or [*a.hotwords, *b.hotwords]:
        split = HotwordSplitter(phrases, metric).split
        parts = (map(_change, split(of_a), split(of_b)) for of_a, of_b in pairs.values())
        by_hotwords = dict(zip(HOTWORD_PARTS, map(Difference.of, zip(*parts, strict=True)), strict=True))
    return Comparison(a, b, metric, overall, by_hotwords, _most_moved(_by_speaker(a, b, metric)), _most_moved(changes))


def _require_complete(result: StoredResult) -> None:
    if not result.references:
        raise RecipeError(f"{result.folder} is a result of no utterances.")
    if result.missing:
        raise RecipeError(
            f"{result.folder} is incomplete: {len(result.missing):,} of {plural(len(result.references), 'utterance')} "
            f"were not decoded ({some(result.missing)}). Its score.json says why. Mend that and decode again."
        )


def _require_same_references(a: StoredResult, b: StoredResult, metric: str) -> None:
    remedy = "Score both models on one set, with `recipe-guard evaluate`."
    lacking = [
        f"Only {one.folder} has {plural(len(names), 'id')}: {some(names)}."
        for one, other in ((a, b), (b, a))
        if (names := sorted(one.references.keys() - other.references.keys()))
    ]
    if lacking:
        raise RecipeError(f"The results are of different sets. {' '.join(lacking)} {remedy}")
    units_a, units_b = ({name: units_of(text.split(), metric) for name, text in r.references.items()} for r in (a, b))
    if differing := [name for name in units_a if units_a[name] != units_b[name]]:
        one, other = units_a[differing[0]], units_b[differing[0]]
        start = next(index for index in range(len(one) + 1) if one[index : index + 1] != other[index : index + 1])
        in_a, in_b = (" ".join(units[start : start + _EXCERPT_UNITS]) for units in (one, other))
        raise RecipeError(
            f"The results have different references for {plural(len(differing), 'utterance')}: {some(differing)}. "
            f'The first has "{in_a}" in {a.folder} where it has "{in_b}" in {b.folder}. {remedy}'
        )


def _aligned(result: StoredResult, metric: str) -> list[Scored]:
    scored = align(result.references, result.hypotheses, {}, metric)
    errors, stated = sum(utterance.errors for utterance in scored), result.rate.counts.errors
    if errors != stated and not result.is_of_first_release:
        raise RecipeError(
            f"{result.folder}/recogs.txt has {plural(errors, 'error')}, but its score.json has {stated:,}, so they "
            "are not of one decoding. Decode again."
        )
    return scored


def _change(in_a: Pairs, in_b: Pairs) -> Change:
    errors_a, errors_b = (sum(ref != hyp for ref, hyp in alignment) for alignment in (in_a, in_b))
    return Change(errors_a, errors_b, sum(bool(ref) for ref, _ in in_a))


def _by_speaker(a: StoredResult, b: StoredResult, metric: str) -> dict[str, Change]:
    """Empty unless both results divide the set among the same speakers, and some speaker has several utterances."""
    counts_a, counts_b = ({name: rate.counts for name, rate in r.speakers.items()} for r in (a, b))
    sizes_a, sizes_b = ({name: own.ref_units for name, own in counts.items()} for counts in (counts_a, counts_b))
    if sizes_a != sizes_b or not a.rate.metric == b.rate.metric == metric or not 1 < len(sizes_a) < len(a.references):
        return {}
    return {name: Change(counts_a[name].errors, counts_b[name].errors, size) for name, size in sizes_a.items()}


def _most_moved(changes: Mapping[str, Change]) -> dict[str, Change]:
    ranked = sorted(changes.items(), key=lambda item: item[1].added_errors)
    better = [item for item in ranked[:_MOST_MOVED] if item[1].added_errors < 0]
    worse = [item for item in ranked[-_MOST_MOVED:] if item[1].added_errors > 0]
    return dict(better + worse)
