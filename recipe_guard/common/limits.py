"""Which utterances are fit to train on: thresholds drawn from the corpus, or set by the user."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from recipe_guard.common.budget import Amount
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.faults import Verdict, rejected
from recipe_guard.common.feasibility import SHORTEST_INPUT_FRAMES, length_fault
from recipe_guard.common.features import FRAME_SECONDS, num_frames
from recipe_guard.common.files import Json, read_json
from recipe_guard.common.options import flag_of

# Each threshold, by the code of what it rejects. Its flag has the same name.
THRESHOLDS = {
    "too_short": "min_duration",
    "too_long": "max_cut_duration",
    "too_few_tokens": "min_tokens_per_second",
    "too_many_tokens": "max_tokens_per_second",
}
_ALWAYS_ALLOWED_SECONDS = 120.0
_UNSEGMENTED_SECONDS = 300.0  # attention grows with the square, so beyond this even trying takes long
# A rate means little over a short clip: one word may be a single token amid silence, or be spelled out.
_SILENCE_SECONDS = 3.0
_SPELLING_SECONDS = 0.5


@dataclass(frozen=True)
class Threshold:
    value: float
    derived: str  # how
    requested: bool = False


@dataclass(frozen=True)
class Limits:
    min_duration: Threshold
    max_cut_duration: Threshold
    min_tokens_per_second: Threshold
    max_tokens_per_second: Threshold
    excluded: frozenset[str] = frozenset()

    @classmethod
    def derive(
        cls,
        seconds: Sequence[float],
        token_counts: Sequence[int],
        requested: Mapping[str, float | None],
        excluded: Collection[str] = (),
    ) -> "Limits":
        """Use medians and inner quantiles, which the outliers themselves cannot move."""
        durations, counts = np.asarray(seconds, dtype=float), np.asarray(token_counts, dtype=float)
        has_rate = (counts > 0) & (durations > 0)
        rates = counts[has_rate] / durations[has_rate] if has_rate.any() else np.ones(1)
        long = float(np.quantile(durations, 0.9, method="lower")) if len(durations) else 0.0
        slow, usual = np.quantile(rates, [0.1, 0.5], method="higher").tolist()
        fast = float(np.quantile(rates, 0.9, method="lower"))
        thresholds = {
            "min_duration": Threshold(
                round(SHORTEST_INPUT_FRAMES * FRAME_SECONDS, 2),
                f"{SHORTEST_INPUT_FRAMES} frames are the fewest that 4x subsampling leaves one of",
            ),
            "max_cut_duration": Threshold(
                round(min(max(2.5 * long, _ALWAYS_ALLOWED_SECONDS), _UNSEGMENTED_SECONDS), 2),
                f"2.5 times the 90th percentile ({long:.2f} s), "
                f"within {_ALWAYS_ALLOWED_SECONDS:g} to {_UNSEGMENTED_SECONDS:g} s",
            ),
            "min_tokens_per_second": Threshold(
                round(min(usual / 5, slow / 2), 3),
                f"the lower of a fifth of the median ({usual:.2f}) and half the 10th percentile ({slow:.2f}), "
                f"after {_SILENCE_SECONDS:g} s allowed for silence",
            ),
            "max_tokens_per_second": Threshold(
                round(max(3 * usual, 2 * fast), 3),
                f"the higher of 3 times the median ({usual:.2f}) and twice the 90th percentile ({fast:.2f}), "
                f"with {_SPELLING_SECONDS:g} s added to each utterance",
            ),
        }
        for name, value in requested.items():
            if value is not None:
                thresholds[name] = Threshold(value, f"set by {flag_of(name)}", requested=True)
        return cls(**thresholds, excluded=frozenset(excluded))

    @classmethod
    def widest(cls, by_corpus: Mapping[str, "Limits"]) -> "Limits":
        """What is usual in a small corpus must not be lost because a large one is different."""
        thresholds = {}
        for name in THRESHOLDS.values():
            own: dict[str, Threshold] = {corpus: getattr(limits, name) for corpus, limits in by_corpus.items()}
            corpus, chosen = (min if name.startswith("min") else max)(own.items(), key=lambda item: item[1].value)
            is_its_own = len({each.value for each in own.values()}) > 1
            thresholds[name] = replace(chosen, derived=f"in {corpus}, {chosen.derived}") if is_its_own else chosen
        return cls(**thresholds, excluded=next(iter(by_corpus.values())).excluded)

    def judge(
        self, name: str, seconds: float, output_frames: int, tokens: Sequence[int], heads: Collection[str]
    ) -> Verdict | None:
        """Why an utterance should not be trained on, or None."""
        if name in self.excluded:
            return rejected("excluded", "is listed in --exclude.", requested=True)
        if self.min_duration.requested and seconds < self.min_duration.value:
            return self._beyond("too_short", f"is {seconds:.2f} s long")
        if seconds > self.max_cut_duration.value:
            return self._beyond("too_long", f"is {seconds:.2f} s long")
        slowest, fastest, count = self.min_tokens_per_second, self.max_tokens_per_second, len(tokens)
        is_slow = 0 < count < slowest.value * (seconds - (0 if slowest.requested else _SILENCE_SECONDS))
        is_fast = count > fastest.value * (seconds + (0 if fastest.requested else _SPELLING_SECONDS))
        # What the user asked to drop is dropped for that reason, and so stays outside the budget.
        is_requested = (is_slow and slowest.requested) or (is_fast and fastest.requested)
        if not is_requested and (fault := length_fault(num_frames(seconds), output_frames, tokens, heads)):
            return rejected(*fault)
        if is_slow or is_fast:
            facts = f"has {count} tokens in {seconds:.2f} s, or {count / max(seconds, FRAME_SECONDS):.2f} a second"
            return self._beyond("too_few_tokens" if is_slow else "too_many_tokens", facts)
        return None

    def _beyond(self, code: str, facts: str) -> Verdict:
        name = THRESHOLDS[code]
        threshold: Threshold = getattr(self, name)
        advice = "Segment it, with a segments file or subtitles" if code == "too_long" else "Check it against its audio"
        remedy = "" if threshold.requested else f" {advice}, or set {flag_of(name)}."
        return rejected(code, f"{facts}; the limit is {threshold.value:g}.{remedy}", requested=threshold.requested)

    def to_json(self, costs: Mapping[str, Amount]) -> Json:
        """`costs` is what each code rejected."""

        def cost(code: str) -> Json:
            amount = costs.get(code, Amount())
            return {"utterances": amount.utterances, "hours": round(amount.seconds / 3600, 6)}

        return {name: vars(getattr(self, name)) | cost(code) for code, name in THRESHOLDS.items()} | {
            "infeasible": cost("infeasible"),
            "excluded": cost("excluded") | {"ids": sorted(self.excluded)},
        }

    @classmethod
    def load(cls, path: Path) -> "Limits":
        stored = read_json(path)
        try:
            thresholds = {
                name: Threshold(float(stored[name]["value"]), stored[name]["derived"], stored[name]["requested"])
                for name in THRESHOLDS.values()
            }
            return cls(**thresholds, excluded=frozenset(stored["excluded"]["ids"]))
        except (KeyError, TypeError, ValueError) as error:
            raise RecipeError(f"{path} is not a limits file ({error!r}). Name DATA/limits.json.") from None
