"""A run in a screenful of text."""

from collections.abc import Iterator

from recipe_guard.common.console import plural, some
from recipe_guard.report.facts import Facts
from recipe_guard.report.verdict import Conclusion


def summarize(facts: Facts, verdict: Conclusion) -> Iterator[str]:
    yield f"\nData ({facts.data.root}/ledger)"
    for split in facts.corpus.splits.values() if facts.corpus else ():
        yield from (f"  {line}" for line in (*split.tally.causes(), split.tally.totals()))
    if not facts.corpus:
        yield "  Nothing has been imported."

    yield f"\nTraining ({facts.exp_dir}/guard)"
    for kind in facts.events.kinds.values():
        what = f"{plural(len(kind.ids), 'utterance')}: {some(list(kind.ids))}" if kind.ids else kind.last_detail
        times = f" ({kind.times} times)" if kind.times > 1 and not kind.ids else ""
        yield f"  {kind.code}, {kind.action}: {what}{times}"
    if not facts.events.kinds:
        yield "  The guards recorded no event."
    if ranking := facts.ranking:
        count = plural(ranking.standing_out, "training transcript") if ranking.standing_out else "no transcript"
        yield f"  The model doubts {count}; those that it fits worst are in {facts.exp_dir / ranking.list_name}."
        if facts.ranking_is_stale:
            yield "  That list is OUT OF DATE: the model or the data have changed since."

    yield f"\nResults ({facts.exp_dir}/decode)"
    for score in facts.scores:
        weights = f" ({score.weights})" if score.weights else ""
        yield f"  {score.split}, {score.method}: {score.headline}{weights}{'; OUT OF DATE' if score.why_stale else ''}"
    if not facts.scores:
        yield "  Nothing has been decoded."
    for each in facts.comparisons:
        yield f"  {each.score.split}, from {each.baseline.method} to {each.score.method}. {each.sentence}"

    for export in facts.exports:
        yield f"\nExport ({export.folder}): {'OUT OF DATE' if export.why_stale else export.record.status}"
        yield from (f"  {headline}" for headline in export.headlines)

    yield f"\n{verdict.title}."
    yield from (f"  {sentence}" for sentence in (*verdict.reasons, *verdict.cautions))
