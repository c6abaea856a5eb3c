"""Each decoding's score and worst utterances, and each method against the plainer one that it should improve on."""

import heapq
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import Json, read_json
from recipe_guard.data.layout import DataDir, data_of
from recipe_guard.data.references import Reference, fingerprint, read_references
from recipe_guard.report import DamagedFiles
from recipe_guard.scoring.alignment import Scored
from recipe_guard.scoring.comparison import Comparison, Difference, compare, sentence
from recipe_guard.scoring.error_rates import ErrorRate, headline
from recipe_guard.scoring.result_files import StoredResult

_WORST = 10
_MOST_COMPARISONS = 24


class Stress(NamedTuple):
    """What `evaluate --stress true` found."""

    percent: dict[str, float]  # by each condition's description
    noise_clips: int
    noise_clips_with_words: int

    @classmethod
    def of(cls, stored: Json) -> "Stress":
        percent = {str(each["description"]): float(each["percent"]) for each in stored["conditions"]}
        return cls(percent, int(stored["noise_alone"]["clips"]), int(stored["noise_alone"]["with_words"]))


@dataclass
class Score:
    folder: Path
    result: Json  # score.json
    rate: ErrorRate
    speakers: dict[str, ErrorRate]
    headline: str
    written_at: float
    stress: Stress | None
    why_stale: str = ""
    worst: list[Scored] = field(default_factory=list)
    confusions: list[tuple[tuple[str, str], int]] = field(default_factory=list)
    with_errors: int = 0  # decoded utterances
    errors_of_form: int = 0  # of case or punctuation
    stored: StoredResult | None = None  # unless its recogs.txt is gone or damaged

    @property
    def split(self) -> str:
        return self.folder.parent.name

    @property
    def method(self) -> str:
        return self.folder.name

    @property
    def is_of_base(self) -> bool:
        """Of the model that fine-tuning started from."""
        return "base" in self.result

    @property
    def is_complete(self) -> bool:
        return not self.result["missing"] and self.result["decoded"] >= self.result["expected"]

    @property
    def weights(self) -> str:
        names = self.result["checkpoints"]
        return " to ".join(dict.fromkeys(names[:1] + names[-1:]))

    @property
    def oov_percent(self) -> float:
        """Of the words that its language model lacks."""
        return float(self.result.get("lm", {}).get("oov", 0.0))

    @property
    def by_hotwords(self) -> dict[str, ErrorRate]:
        return ErrorRate.by_hotwords(self.result)

    @property
    def worst_speakers(self) -> list[tuple[str, ErrorRate]]:
        """Empty where there is one speaker, or where each utterance stands for its own."""
        if not 1 < len(self.speakers) < self.result["expected"]:
            return []
        return heapq.nlargest(_WORST, self.speakers.items(), key=lambda item: item[1].percent)


def read_scores(exp_dir: Path, data: DataDir, damage: DamagedFiles) -> list[Score]:
    """The headline first: a test set before dev, a guided search before a plain one, the transducer before CTC."""

    def rank(path: Path) -> tuple[Any, ...]:
        split, method = path.parts[-3:-1]
        return split == "dev", split, -method.count("-lm") - method.count("-hotwords"), method.startswith("ctc"), method

    scores = []
    for path in sorted(exp_dir.glob("decode/*/*/score.json"), key=rank):
        with damage.reading(path):
            scores.append(score := _read_score(path))
            if (recogs := path.with_name("recogs.txt")).exists():
                with damage.reading(recogs):
                    _examine(score, data_of(score.split, exp_dir, data))
    return scores


def unfinished_decodings(exp_dir: Path) -> list[str]:
    folders = (folder for folder in sorted(exp_dir.glob("decode/*/*")) if folder.is_dir())
    return [f"{folder.parent.name}, {folder.name}" for folder in folders if not (folder / "score.json").exists()]


def _read_score(path: Path) -> Score:
    """What the page will format is checked here, where a fault can be laid to its file."""
    result: Json = {"speakers": {}, "why_missing": {}, "checkpoints": [], "leaks": []} | read_json(path)
    rate, speakers = ErrorRate.of(result), ErrorRate.by_speaker(result)
    numbers = [result["cer"], result["expected"], result["decoded"], *(rate.interval or ())]
    numbers += [number for own in (rate, *speakers.values()) for number in (own.percent, *own.counts)]
    if not all(isinstance(number, int | float) for number in numbers):
        raise TypeError("a count is not a number")
    result |= {key: list(map(str, result[key])) for key in ("missing", "checkpoints", "leaks")}
    result |= {key: dict(result[key]) for key in ("why_missing", "lm", "base") if key in result}
    line, stress = headline(result, names_missing=False), Stress.of(result["stress"]) if "stress" in result else None
    return Score(path.parent, result, rate, speakers, line, path.stat().st_mtime, stress)


def _examine(score: Score, data: DataDir) -> None:
    score.stored = stored = StoredResult.read(score.folder)
    references, missing = stored.references, set(stored.missing)
    differing = {
        name: text for name, text in references.items() if name not in missing and text != stored.hypotheses[name]
    }
    scored = [one for one in replace(stored, references=differing).align(score.rate.metric) if one.errors]
    score.worst = heapq.nlargest(_WORST, scored, key=lambda one: (one.errors, -one.ref_units))
    wrong = Counter(pair for utterance in scored for pair in utterance.alignment if pair[0] != pair[1])
    score.confusions, score.with_errors = wrong.most_common(_WORST), len(scored)
    score.errors_of_form = sum(utterance.errors_of_form for utterance in scored)

    if (path := data.references(score.split)).exists():
        # An icefall recipe may have changed the texts before it scored them, so there score.json has the fingerprint.
        as_scored = score.result.get("references") or fingerprint(Reference(*pair, "") for pair in references.items())
        if fingerprint(read_references(path).values()) != as_scored:
            score.why_stale = f"It scored other utterances or transcripts than {data.root} now has for {score.split}."


@dataclass(frozen=True)
class MethodComparison:
    baseline: Score
    score: Score
    comparison: Comparison

    @property
    def sentence(self) -> str:
        weights = self.baseline.weights, self.score.weights
        caveat = " Their weights differ too: {} and {}.".format(*weights) if weights[0] != weights[1] else ""
        return self.sentence_on(self.comparison.overall) + caveat

    @property
    def sentence_on_training(self) -> str:
        """Where the baseline is the model that fine-tuning started from."""
        overall, name = self.comparison.overall, self.score.rate.name
        outcome = {"b_better": "helped", "a_better": "made it worse", "unclear": "made no clear difference"}
        return (
            f"{self.score.split}: training {outcome[overall.verdict]}. The {name} went from "
            f"{overall.percent(overall.errors_a):.2f}% with {self.baseline.result['base'].get('from')} to "
            f"{overall.percent(overall.errors_b):.2f}% (95% interval of the change: {overall.interval[0]:+.2f} to "
            f"{overall.interval[1]:+.2f})."
        )

    def sentence_on(self, difference: Difference) -> str:
        return sentence(difference, self.comparison.metric, self.baseline.method, self.score.method)


def compare_methods(scores: Sequence[Score]) -> list[MethodComparison]:
    usable, pairs = list(filter(_is_comparable, scores)), []
    for score in usable:
        by_method = {other.method: other for other in usable if other.split == score.split}
        pairs.append((by_method[_baseline_of(score.method, by_method)], score))
    return _compare(pairs)


def compare_with_bases(bases: Sequence[Score], scores: Sequence[Score]) -> list[MethodComparison]:
    """Each under the base's own search, or else under the plainest."""
    pairs = []
    for base in filter(_is_comparable, bases):
        if by_method := {each.method: each for each in scores if each.split == base.split and _is_comparable(each)}:
            method = str(base.result["base"].get("method"))
            pairs.append((base, by_method.get(method) or by_method[_baseline_of(method, by_method)]))
    return _compare(pairs)


def _is_comparable(score: Score) -> bool:
    return bool(score.stored) and score.is_complete and not score.why_stale


def _compare(pairs: Sequence[tuple[Score, Score]]) -> list[MethodComparison]:
    found: list[MethodComparison] = []
    for baseline, score in pairs:
        if baseline is not score and baseline.stored and score.stored and len(found) < _MOST_COMPARISONS:
            with suppress(RecipeError):  # two of a recipe's scripts may score different texts
                found.append(MethodComparison(baseline, score, compare(baseline.stored, score.stored)))
    return found


def _baseline_of(method: str, methods: Collection[str]) -> str:
    """The same search without its -lm or -hotwords, or else the plainest. That one is its own baseline."""
    plainer = sorted((other for other in methods if method.startswith(f"{other}-")), key=len, reverse=True)
    if method.startswith("ctc") and method != "ctc-greedy-search":
        plainer.append("ctc-greedy-search")
    return next(other for other in (*plainer, "greedy_search", "ctc-greedy-search", min(methods)) if other in methods)
