"""A comparison in sentences, and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict

from recipe_guard.common.console import plural
from recipe_guard.common.files import FORMAT_VERSION, Json
from recipe_guard.scoring.alignment import align_words
from recipe_guard.scoring.bootstrap import FEWEST_CHANGED, Change, Difference
from recipe_guard.scoring.comparison import Comparison
from recipe_guard.scoring.error_rates import HOTWORD_PARTS, UNIT_OF
from recipe_guard.scoring.result_files import mark_errors

_LONGEST_ALIGNMENT = 300  # characters


def sentence(difference: Difference, metric: str, a: str = "A", b: str = "B") -> str:
    d = difference
    if not d.ref_units:
        return f"The references have no such {UNIT_OF[metric]}. {a} inserts {d.errors_a:,}, and {b} {d.errors_b:,}."
    rates = f"{metric.upper()} goes from {d.percent(d.errors_a):.2f}% to {d.percent(d.errors_b):.2f}%"
    counts = f"{d.errors_a:,} to {plural(d.errors_b, 'error')} in {plural(d.ref_units, UNIT_OF[metric])}"
    if not d.utterances_changed:
        return f"There is no difference: the {rates} ({counts}), and no utterance gains or loses an error."
    return (
        f"{_conclusion(d, a, b)}: the {rates} ({counts}), a change of {d.percent(d.added_errors):+.2f} points "
        f"(95% interval {d.interval[0]:+.2f} to {d.interval[1]:+.2f}). "
        f"The chance that {b} is better is {_chance(d.chance_b_better)}."
    )


def _conclusion(difference: Difference, a: str, b: str) -> str:
    if difference.utterances_changed < FEWEST_CHANGED:
        return f"They differ in {plural(difference.utterances_changed, 'utterance')}, too few to tell"
    conclusions = {"a_better": f"{a} is better", "b_better": f"{b} is better", "unclear": "Neither is clearly better"}
    return conclusions[difference.verdict]


def _chance(share: float) -> str:
    return "over 99.9%" if share > 0.999 else "under 0.1%" if share < 0.001 else f"{share:.1%}"


def describe(comparison: Comparison) -> Iterator[str]:
    a, b, metric, overall = comparison.a, comparison.b, comparison.metric, comparison.overall
    yield from (f"A: {a.folder}", f"B: {b.folder}", sentence(overall, metric))
    for part, difference in comparison.by_hotwords.items():
        yield f"On {part}. {sentence(difference, metric)}"
    if overall.utterances_changed:
        yield (
            f"Of {plural(len(a.references), 'utterance')}, B has fewer errors in {overall.utterances_better:,} "
            f"and more in {overall.utterances_worse:,}."
        )
    if comparison.speakers:
        yield "\nThe speakers that moved most:"
    for name, change in comparison.speakers.items():
        rates = f"{change.percent(change.errors_a):.2f}% to {change.percent(change.errors_b):.2f}%"
        yield f"  {change.added_errors:+,}  {name}: {rates} of {plural(change.ref_units, UNIT_OF[metric])}"
    if comparison.utterances:
        yield "\nThe utterances that moved most, with errors as (reference->hypothesis):"
    for name, change in comparison.utterances.items():
        yield f"  {change.added_errors:+,}  {name}"
        for label, result in (("A", a), ("B", b)):
            marked = mark_errors(align_words(result.references[name].split(), result.hypotheses[name].split(), metric))
            yield f"      {label}: {marked[:_LONGEST_ALIGNMENT]}{'…' if len(marked) > _LONGEST_ALIGNMENT else ''}"


def to_json(comparison: Comparison) -> Json:
    a, b = comparison.a, comparison.b
    return {
        "format_version": FORMAT_VERSION,
        "a": str(a.folder),
        "b": str(b.folder),
        "metric": comparison.metric,
        "utterances": len(a.references),
        **_difference_json(comparison.overall),
        **{HOTWORD_PARTS[part]: _difference_json(own) for part, own in comparison.by_hotwords.items()},
        "moved_speakers": [{"speaker": name} | _change_json(change) for name, change in comparison.speakers.items()],
        "moved_utterances": [
            {"id": name, "ref": a.references[name], "hyp_a": a.hypotheses[name], "hyp_b": b.hypotheses[name]}
            | asdict(change)
            for name, change in comparison.utterances.items()
        ],
    }


def _change_json(change: Change) -> Json:
    counts = {"errors_a": change.errors_a, "errors_b": change.errors_b, "ref_units": change.ref_units}
    rated = {"rate_a": change.errors_a, "rate_b": change.errors_b, "difference": change.added_errors}
    return counts | {key: round(change.percent(errors), 4) for key, errors in rated.items()}


def _difference_json(difference: Difference) -> Json:
    return _change_json(difference) | {
        "difference_ci95": [round(end, 4) for end in difference.interval],
        "chance_b_better": round(difference.chance_b_better, 5),
        "verdict": difference.verdict,
        "utterances_better": difference.utterances_better,
        "utterances_worse": difference.utterances_worse,
    }
