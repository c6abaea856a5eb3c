"""What a user should conclude, and a run in a screenful of text. It claims only what the files show."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from recipe_guard.common.console import plural, some
from recipe_guard.report.advice import HIGH_PERCENT, advise, best_scores, meaning
from recipe_guard.report.facts import Facts
from recipe_guard.report.scores import Score

Level = Literal["done", "caution", "failed"]

_MOST_SETS_EXPLAINED = 5
_SEE_OUTPUT = "The command's own output says why. If it was interrupted, the same command resumes it."


@dataclass(frozen=True)
class Conclusion:
    level: Level
    title: str
    reasons: list[str]  # for the title
    cautions: list[str]  # whatever else bears on how far to trust the run
    advice: list[str]  # on lowering the error rate, the likeliest to help first


def judge(facts: Facts, max_rejected: float, allow_missing: bool = False) -> Conclusion:
    level, title, reasons = _outcome(facts, _over_budget(facts, max_rejected), allow_missing)
    cautions = [caution for caution in _cautions(facts) if caution not in reasons]
    best = best_scores(facts) if level != "failed" else []
    reasons += map(meaning, best[:_MOST_SETS_EXPLAINED])
    reasons += [each.sentence_on_training for each in facts.base_comparisons if best]
    advice = advise(facts, best[0]) if best else []
    return Conclusion("caution" if level == "done" and cautions else level, title, reasons, cautions, advice)


def _outcome(facts: Facts, over_budget: list[str], allow_missing: bool) -> tuple[Level, str, list[str]]:
    failed, scores, trouble = facts.failed_stage, facts.current_scores, _training_trouble(facts)
    if over_budget:
        return "failed" if failed else "caution", "Preparation rejected more than its budget", over_budget
    if failed == "prepare":
        older = [f"What follows of {facts.data.root} may be from an earlier run."] if facts.corpus else []
        return "failed", "Preparation failed", [*_unfinished_preparation(facts), _SEE_OUTPUT, *older]
    if failed == "train" or (trouble and not scores):
        return "failed", "Training did not finish", [trouble or f"It recorded no reason. {_SEE_OUTPUT}"]
    if incomplete := [score for score in scores if not score.is_complete]:
        counts = {score.split: (score.result["decoded"], score.result["expected"]) for score in incomplete}
        reasons = [
            f"{split}: {done:,} of {plural(due, 'utterance')} were decoded." for split, (done, due) in counts.items()
        ]
        level: Level = "caution" if allow_missing and not failed else "failed"
        return level, "The score is incomplete", [*reasons, "The words of the rest count as deleted."]
    if failed == "decode":
        older = ["The scores may be from an earlier run."] if scores else []
        return "failed", "Decoding failed", [*_unfinished_decoding(facts), _SEE_OUTPUT, *older]
    if failed == "export":
        problems = [problem for export in facts.exports if not export.why_stale for problem in export.record.problems]
        return "failed", "The export failed", problems or [_SEE_OUTPUT]
    if scores:
        title = f"Every utterance of {some(list(dict.fromkeys(score.split for score in scores)))} is scored"
        if any(score.result["leaks"] for score in scores):
            return "caution", f"{title}, but with a leak", []
        if any(score.rate.percent >= HIGH_PERCENT for score in best_scores(facts)):
            return "caution", f"{title}, but the model makes many errors", []
        return "done", title, []
    if facts.scores:
        return "caution", "The scores are out of date", [facts.scores[0].why_stale, "Decode again."]
    if facts.damage:
        return "failed", "Some of the run's files cannot be read", list(facts.damage)
    if facts.has_trained or facts.unfinished_decodings:
        title = "Trained, but not scored" if facts.history.has_ended else "There is no score yet"
        return "caution", title, _unfinished_decoding(facts) or [f"{facts.exp_dir} holds no decoding."]
    if unfinished := _unfinished_preparation(facts):
        return "caution", "Preparation has not finished", unfinished
    return "caution", "Prepared, but not trained", [f"{facts.exp_dir} holds no training run."]


def _over_budget(facts: Facts, max_rejected: float) -> list[str]:
    """A run that got past preparation was within its own budget, whatever that was."""
    got_past = facts.failed_stage != "prepare" and (facts.failed_stage or facts.has_trained or facts.scores)
    if got_past or not facts.corpus:
        return []
    tallies = (tally for split in facts.corpus.splits.values() for tally in split.tally.by_corpus())
    return [reason for tally in tallies if (reason := tally.reason_to_stop(max_rejected))]


def _unfinished_preparation(facts: Facts) -> list[str]:
    stage = facts.corpus.unfinished_stage if facts.corpus else "import"
    return [f"The stage {stage} has not finished in {facts.data.root}."] if stage else []


def _unfinished_decoding(facts: Facts) -> list[str]:
    return [f"The decoding of {name} has not finished." for name in facts.unfinished_decodings]


def _training_trouble(facts: Facts) -> str:
    history, stop = facts.history, facts.events.last_stop
    if (
        stop
        and facts.failed_stage == "train"
        and facts.events.stopped_at > max(history.ended_at, history.trained_until)
    ):
        return stop  # it came before the first step, where the history begins
    if history.error:
        return f"At {time.strftime('%H:%M on %Y-%m-%d', time.localtime(history.ended_at))}: {history.error}"
    if history.first_steps and not history.has_ended:
        place = f"after step {history.train[-1].step:,}" if history.train else "before its first loss"
        how = "it was killed" if facts.failed_stage == "train" else "it was killed, or is still running"
        return f"Its record breaks off {place}: {how}. The same command resumes it."
    return "" if history.has_ended or facts.scores else stop  # those show that the stop was overcome


def _cautions(facts: Facts) -> Iterator[str]:
    scores = facts.current_scores
    yield from dict.fromkeys(
        f"The score of {score.split} may be too good, because of a leak: {leak}."
        for score in scores
        for leak in score.result["leaks"]
    )
    if scores and (trouble := _training_trouble(facts)):
        yield f"Training did not finish. {trouble}"
    if scores:
        yield from _unfinished_decoding(facts)
        if stale := [f"{score.split} with {score.method}" for score in facts.scores if score.why_stale]:
            yield f"Out of date, and not counted here: {some(stale)}."
        if unscored := _unscored_test_sets(facts):
            yield f"There is no current score for {some(unscored)}."
        elif all(score.split == "dev" for score in scores):
            yield "Only dev is scored, and no test set."
        if any(each.comparison.overall.verdict == "a_better" for each in facts.base_comparisons):
            yield "The model that training started from is better. Use that one, or train with a lower --base-lr."
        yield from _older_weights(facts)
        if not facts.corpus and (facts.exp_dir / "run.json").exists():
            yield f"{facts.data.root} holds no prepared data, so the scores were not checked against the test sets."
    if rollbacks := sum(kind.times for kind in facts.events.kinds.values() if kind.action == "rolled_back"):
        yield f"The model diverged, and training went on after {plural(rollbacks, 'rollback')}. Lower --base-lr."
    if facts.has_other_tokenizer:
        yield f"{facts.exp_dir} was trained with another tokenizer than {facts.data.root} has now."
    for export in facts.exports:
        if not (facts.failed_stage == "export" and export.record.problems):  # the title has said so
            yield from export.cautions
    yield from facts.damage


def _unscored_test_sets(facts: Facts) -> list[str]:
    accounted_for = {"train", "dev", *(score.split for score in facts.current_scores)}
    return [split for split in (facts.corpus.splits if facts.corpus else ()) if split not in accounted_for]


def _older_weights(facts: Facts) -> Iterator[str]:
    last_used = (name for score in facts.current_scores for name in score.result["checkpoints"][-1:])
    used = {int(match[1]) for name in last_used if (match := re.fullmatch(r"epoch-([0-9]+)\.pt", name))}
    if facts.last_epoch is not None and (others := used - {facts.last_epoch}):
        yield f"A score is of epoch {min(others)}, but the last in {facts.exp_dir} is epoch {facts.last_epoch}."


def summarize(facts: Facts, verdict: Conclusion) -> Iterator[str]:
    """The scores and the verdict, and then what stands behind them. A failure comes before its scores."""
    scores = list(map(_score_line, facts.scores))
    judged = [f"{verdict.title}.", *(f"  {sentence}" for sentence in (*verdict.reasons, *verdict.cautions))]
    blocks = (judged, scores) if verdict.level == "failed" else (scores, judged)
    yield "\n\n".join("\n".join(block) for block in blocks if block)

    splits = facts.corpus.splits.values() if facts.corpus else ()
    sections = {
        "What would help most": [f"{number}. {advice}" for number, advice in enumerate(verdict.advice, 1)],
        f"Results ({facts.exp_dir}/decode)": list(_results(facts)),
        f"Data ({facts.data.root}/ledger)": [x for each in splits for x in (*each.tally.causes(), each.tally.totals())],
        f"Training ({facts.exp_dir}/guard)": list(_training(facts)),
    }
    for export in facts.exports:
        status = "OUT OF DATE" if export.why_stale else export.record.status
        sections[f"Export ({export.folder}): {status}"] = export.headlines or ["Nothing was compared."]
    for title, lines in sections.items():
        if lines:
            yield from ("", title, *(f"  {line}" for line in lines))


def _score_line(score: Score) -> str:
    weights = f" ({score.weights})" if score.weights else ""
    return f"{score.split}, {score.method}: {score.headline}{weights}{'; OUT OF DATE' if score.why_stale else ''}"


def _results(facts: Facts) -> Iterator[str]:
    missing: dict[str, set[str]] = defaultdict(set)
    for score in facts.current_scores:
        missing[score.split] |= set(score.result["missing"]) - facts.rejected_ids(score.split)
    yield from (f"{split}: not decoded: {some(sorted(ids))}" for split, ids in missing.items() if ids)
    for score in facts.current_scores:
        if stress := score.stress:
            rates = ", ".join(f"{percent:.2f}% {condition}" for condition, percent in stress.percent.items())
            noises = f"words in {stress.noise_clips_with_words} of {plural(stress.noise_clips, 'clip')} of noise alone"
            yield f"{score.split}, {score.method}: {rates}; {noises}."
    for each in facts.comparisons:
        yield f"{each.score.split}, from {each.baseline.method} to {each.score.method}. {each.sentence}"


def _training(facts: Facts) -> Iterator[str]:
    """Training leaves out again what preparation rejected, and each attempt what the last did. That is told once."""
    told = facts.rejected_ids("train") | facts.rejected_ids("dev")
    for kind in facts.events.kinds.values():
        if not kind.ids:
            yield f"{kind.code}, {kind.action}: {kind.last_detail}" + f" ({kind.times} times)" * (kind.times > 1)
        elif ids := [name for name in kind.ids if not (kind.leaves_out and name in told)]:
            yield f"{kind.code}, {kind.action}: {plural(len(ids), 'utterance')}: {some(ids)}"
            told.update(ids if kind.leaves_out else ())
    if facts.has_trained and not facts.events.kinds:
        yield "The guards recorded no event."
    if ranking := facts.ranking:
        count = plural(ranking.standing_out, "training transcript") if ranking.standing_out else "no transcript"
        yield f"The model doubts {count}; those that it fits worst are in {facts.exp_dir / ranking.list_name}."
        if facts.ranking_is_stale:
            yield "That list is OUT OF DATE: the model or the data have changed since."
