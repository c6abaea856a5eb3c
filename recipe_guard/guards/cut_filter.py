"""Which cuts of a split training gets to see, and a note of each that it does not."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from recipe_guard.common.budget import Amount
from recipe_guard.common.corpora import corpus_of, label_of
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.faults import Fault, Verdict
from recipe_guard.common.features import num_frames, unperturbed
from recipe_guard.common.limits import Limits
from recipe_guard.common.mixture import Mixture
from recipe_guard.experiment.provenance import Provenance
from recipe_guard.guards.stop_rules import StopRules
from recipe_guard.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass
class CutFilter:
    limits: Limits | None
    tokenizer: Tokenizer | None
    heads: Collection[str]
    output_frames: Callable[[int], int]
    rejected_before: Mapping[str, Verdict]  # by preparation
    left_out: dict[str, Fault] = field(default_factory=dict)  # by id, since a manifest may be read many times
    kept: Provenance | None = None  # for a caller that shows each cut once

    def count_tokens(
        self, cut_id: str, seconds: float, text: str | None, source: Callable[[], str], audio_hash: str = ""
    ) -> int | None:
        """None if the cut is left out."""
        tokens, original = self.tokenizer.encode([text or ""])[0] if self.tokenizer else [], unperturbed(cut_id)
        verdict = self.rejected_before.get(cut_id) or self.rejected_before.get(original)
        if self.limits and not verdict:
            verdict = self.limits.judge(original, seconds, self.output_frames(num_frames(seconds)), tokens, self.heads)
        if verdict:
            self.leave_out(Fault(cut_id, verdict.code, verdict.detail, seconds, source(), verdict.requested))
            return None
        if self.kept:
            self.kept.add(cut_id, seconds, text, audio_hash)
        return len(tokens)

    def leave_out(self, *faults: Fault) -> None:
        for fault in faults:
            self.left_out.setdefault(fault.id, fault)

    def account_for(
        self, split: str, used: Amount, rules: StopRules, version: str, mixture: Mixture | None = None
    ) -> None:
        """Charge to the split's budget what was left out since the last call. `version` changes when the data does."""
        faults, self.left_out = list(self.left_out.values()), {}
        corpora = mixture.sizes if mixture and mixture.corpora else {}
        rules.totals.corpora |= {name: replace(size) for name, size in corpora.items()}
        for fault in faults:
            if name := corpus_of(fault.id, corpora):
                rules.totals.corpora[name].add(fault.seconds)
        count = used.utterances + len(faults)
        total = rules.totals.expected.get(split, Amount())  # a script may have several loaders for a split
        total.add(used.seconds + sum(fault.seconds for fault in faults), count)
        rules.expect(split, total, faults, version)
        for name, size in (corpora or {"": used}).items():
            label, given = label_of(split, name), rules.totals.corpora[name].utterances if name else count
            if not size.utterances:
                raise RecipeError(f"{label}: no cut is left to use, of {given:,}. {rules.events.folder} says why.")
            log.info(f"{label}: using {size} of {given:,}.")
        for line in mixture.describe() if mixture else ():
            log.info(line)
