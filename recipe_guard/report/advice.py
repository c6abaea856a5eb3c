"""What an error rate means, and what would lower it most. Each piece of advice starts with its evidence."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from recipe_guard.common.history import TrainingRecord
from recipe_guard.data.text.word_counts import MORE_DATA, PRETRAINED_START
from recipe_guard.report.facts import Facts
from recipe_guard.report.scores import Score
from recipe_guard.scoring.alignment import NOTABLE_SHARE_OF_ERRORS
from recipe_guard.scoring.error_rates import USELESS_PERCENT

LOW_PERCENT, HIGH_PERCENT = 5.0, 25.0  # below the first no advice is given, and from the second on a run is not "Done"
_MEANINGS = {  # from each error rate up
    USELESS_PERCENT: "The model recognises next to nothing.",
    HIGH_PERCENT: "That is too many for most uses.",
    15.0: "That serves for searching or for the gist, but a transcript needs much correcting.",
    LOW_PERCENT: "A transcript is readable, but needs correcting.",
    0.0: "That is good enough for most uses, on audio like this.",
}

_PLENTY_OF_HOURS = 100  # from here on, a published model gives no great head start
_NOTABLE_SUSPECTS = 0.03  # as a share of train
_NOTABLE_OOV_PERCENT = 3.0
_MUCH_HARDER = 2.0  # times the errors on dev, or on the audio as it is
_MOST_NOISES_WITH_WORDS = 0.1  # as a share of the clips

# Augmentation and masks raise the loss on train alone, so the true gap is wider than this one.
_OVERFITTING_RATIO = 2.0
# A rate that anneals flattens the end of every curve, so progress is measured from the middle of the run.
_LEAST_FALL = 0.05


def best_scores(facts: Facts) -> list[Score]:
    """Each test set's, or else dev's, with the worst set first. A score without a leak is preferred."""
    scores = [score for score in facts.current_scores if score.is_complete and score.rate.counts.ref_units]
    scores = [score for score in scores if score.split != "dev"] or scores
    best: dict[str, Score] = {}
    for score in sorted(scores, key=lambda score: (bool(score.result["leaks"]), score.rate.percent)):
        best.setdefault(score.split, score)
    return sorted(best.values(), key=lambda score: -score.rate.percent)


def meaning(score: Score) -> str:
    rate = score.rate
    if not rate.counts.errors:
        return f"{score.split}: {score.method} makes no error in {rate.counts.ref_units:,} {rate.unit}s."
    errors, units = (1, round(100 / rate.percent)) if rate.percent < HIGH_PERCENT else (round(rate.percent / 10), 10)
    how_often = f"about {errors} error{'s' * (errors > 1)} in every {units:,} {rate.unit}s"
    judgement = next(sentence for least, sentence in _MEANINGS.items() if rate.percent >= least)
    return f"{score.split}: the best {rate.name} is {rate.percent:.1f}%, {how_often}. {judgement}"


def advise(facts: Facts, score: Score) -> list[str]:
    """The likeliest to help first."""
    if score.rate.percent < LOW_PERCENT:
        return list(_on_stress(facts))
    losses, words = _Losses.of(facts.history), facts.word_counts
    data, epochs = _on_data(facts, losses), _on_epochs(facts, losses)
    lacks_data = (losses and losses.is_overfitting) or (words and words.is_too_small)
    first, last = (data, epochs) if lacks_data else (epochs, data)
    return [
        *_on_transcripts(facts, score, losses),
        *first,
        *_on_language_model(facts, score),
        *last,
        *_on_stress(facts),
    ]


@dataclass(frozen=True)
class _Losses:
    train: float  # over the last tenth of the run
    dev: float
    dev_halfway: float | None  # unless the run is too short to tell

    @classmethod
    def of(cls, history: TrainingRecord) -> "_Losses | None":
        train, dev = ([each for each in points if each.loss > 0] for points in (history.train, history.valid))
        if not train or not dev:
            return None
        late = [point.loss for point in train if point.step >= 0.9 * train[-1].step]
        early = [point.loss for point in dev if 0 < point.step <= dev[-1].step / 2]
        return cls(fmean(late), dev[-1].loss, early[-1] if early else None)

    @property
    def is_overfitting(self) -> bool:
        return self.dev >= _OVERFITTING_RATIO * self.train

    @property
    def has_stalled(self) -> bool:
        return self.dev_halfway is not None and self.dev > (1 - _LEAST_FALL) * self.dev_halfway


def _on_transcripts(facts: Facts, score: Score, losses: _Losses | None) -> Iterator[str]:
    rate, ranking = score.rate, facts.ranking
    if (share := score.errors_of_form / rate.counts.errors) >= NOTABLE_SHARE_OF_ERRORS:
        yield f"{share:.0%} of the errors are only of case or punctuation. --normalize-text true takes those out."
    if ranking and not facts.ranking_is_stale and ranking.standing_out > _NOTABLE_SUSPECTS * ranking.ranked:
        yield (
            f"The model doubts {ranking.standing_out:,} of {ranking.ranked:,} training transcripts. Listen to those "
            f"in {facts.exp_dir / ranking.list_name}, and correct them or give them to --exclude."
        )
    if losses and losses.has_stalled and not losses.is_overfitting and rate.percent >= HIGH_PERCENT:
        yield (
            f"Learning has stalled: the loss on dev was {losses.dev_halfway:.3g} halfway, and {losses.dev:.3g} at the "
            "end. Check that the transcripts belong to their audio. If they do, try a lower --base-lr."
        )
    last = facts.history.dev[-1] if facts.history.dev else None
    on_dev = min(last.percent.values()) if last and last.metric == rate.metric else rate.percent
    if rate.percent >= _MUCH_HARDER * max(on_dev, LOW_PERCENT):
        yield (
            f"Dev has a {rate.name} of only {on_dev:.1f}%, so {score.split} is unlike it. Look at the worst errors for "
            "wrong transcripts. If it is the speakers, the rooms or the topic, add audio of that kind to --train."
        )


def _on_data(facts: Facts, losses: _Losses | None) -> Iterator[str]:
    words, hours, evidence = facts.word_counts, facts.train_hours, []
    is_plenty = hours is not None and hours >= _PLENTY_OF_HOURS
    if losses and losses.is_overfitting:
        evidence.append(
            f"The loss on dev is {losses.dev / losses.train:.1f} times that on train: the model has learnt train by "
            "heart, and more epochs will not help."
        )
    if words and words.is_too_small:
        evidence.append(str(words))
    elif hours and not is_plenty:
        evidence.append(f"Train has only {hours:.3g} hours.")
    if evidence:
        remedies = [MORE_DATA] if is_plenty or facts.is_finetuned else [PRETRAINED_START, MORE_DATA]
        yield " ".join(evidence + remedies)


def _on_epochs(facts: Facts, losses: _Losses | None) -> Iterator[str]:
    if losses and not losses.is_overfitting and not losses.has_stalled:
        trend = f"fell from {losses.dev_halfway:.3g} halfway to" if losses.dev_halfway else "is"
        or_larger = "" if facts.is_finetuned else " A larger --size may help too, in a new --exp-dir."
        yield (
            f"The model was still learning: the loss on dev {trend} {losses.dev:.3g}, against {losses.train:.3g} on "
            f"train. The same command with twice the --num-epochs trains on.{or_larger}"
        )


def _on_language_model(facts: Facts, score: Score) -> Iterator[str]:
    if score.rate.percent >= USELESS_PERCENT or not (facts.word_counts and facts.word_counts.is_open):
        return
    used = [each.oov_percent for each in facts.current_scores if each.split == score.split and "lm" in each.result]
    if not used:
        near_misses = f", and the CER is only {score.result['cer']:.1f}%" * (score.result["cer"] < score.rate.percent)
        yield (
            f"No language model was used{near_misses}. One needs no training: decode again with --stage 2 --lm TEXT, "
            "where TEXT has millions of words like those that are spoken."
        )
    elif min(used) >= _NOTABLE_OOV_PERCENT:
        yield f"The language model lacks {min(used):.1f}% of the words of {score.split}. Give --lm more text."


def _on_stress(facts: Facts) -> Iterator[str]:
    score = min(facts.stressed_scores, key=lambda each: each.rate.percent, default=None)
    if not score or not (stress := score.stress):
        return
    limit = _MUCH_HARDER * max(score.rate.percent, LOW_PERCENT)
    weaknesses = [f"{each:.0f}% errors {condition}" for condition, each in stress.percent.items() if each >= limit]
    if stress.noise_clips_with_words > _MOST_NOISES_WITH_WORDS * stress.noise_clips:
        weaknesses.append(f"words in {stress.noise_clips_with_words} of {stress.noise_clips} clips of noise")
    if weaknesses:
        yield (
            f"The model is fragile: {', '.join(weaknesses)}. Train with --augment true, and with recordings of your "
            "own noises and rooms in --noise and --rir."
        )
