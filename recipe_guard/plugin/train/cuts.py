"""A training script's cuts on their way to its sampler: through our filter, and the recipe's own. Also its noise."""

import functools
import logging
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import lhotse
import numpy as np
from lhotse import CutSet

from recipe_guard.common.batch import Batch
from recipe_guard.common.budget import Amount
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.faults import NO_TRANSCRIPT, Fault, Verdict, pairing_fault
from recipe_guard.common.feasibility import usual_output_frames
from recipe_guard.common.files import digest, file_digest
from recipe_guard.common.limits import Limits
from recipe_guard.common.mixture import Mixture, shuffled
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import lasting_rejections
from recipe_guard.data.sources.utterance import refuse_models_label
from recipe_guard.guards.cut_filter import CutFilter
from recipe_guard.guards.event_log import EventLog
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.plugin.options import ExecOptions
from recipe_guard.plugin.script.manifests import (
    Manifest,
    Predicate,
    ShuffledLines,
    goes_by_length,
    keep_all,
    source_of,
    split_of,
)
from recipe_guard.plugin.script.patching import Script
from recipe_guard.plugin.train.run_state import RunState
from recipe_guard.runtime.failures import describe

log = logging.getLogger(__name__)

# icefall's filters and datasets assert on these, so they count as bad batches.
_MALFORMED = ("repeated_id", "no_supervision", "several_supervisions", "no_transcript", "bad_cut")
_FEWEST_FAILURES_THAT_STOP = 20


class MixedCuts:
    """The manifests of a train of several corpora. They give each cut once, as dry runs need, until an epoch begins."""

    def __init__(self) -> None:
        self._manifests: list[ShuffledLines] = []
        self.mixture = Mixture({})
        self.is_drawing = False

    def add(self, lines: ShuffledLines) -> None:
        if lines not in self._manifests and (corpora := DataDir.corpora_in(lines.path)):
            if self._manifests and corpora != self.mixture.corpora:
                raise UsageError(f"{self._manifests[0].path} and {lines.path} each mix corpora. Prepare all together.")
            self._manifests.append(lines)
            self.mixture = Mixture(corpora)

    def select(self, left_out: Container[str]) -> Mixture:
        """Rows are numbered through all the manifests."""
        self.mixture = Mixture(self.mixture.corpora)
        for row, cut in enumerate(lines.parsed(n) for lines in self._manifests for n in range(len(lines))):
            if cut["id"] not in left_out:
                self.mixture.add(row, cut["id"], cut["duration"])
        return self.mixture

    def begin_epoch(self, epoch: int, seed: int) -> None:
        if self.mixture.shares and self.mixture.draws:
            rows, self.is_drawing = shuffled(np.concatenate(self.mixture.streams(epoch, seed)), f"{seed}-{epoch}"), True
            for lines in self._manifests:
                lines.order, rows = rows[rows < len(lines)], rows[rows >= len(lines)] - len(lines)


class ScriptCuts:
    """Manifests are lazy, and read many times over. So this only takes notes, until `account_for`."""

    def __init__(self, state: RunState, options: ExecOptions) -> None:
        self._state, self._options, self.mixed = state, options, MixedCuts()

    def read(self, name: str, cuts: CutSet) -> CutSet:
        if isinstance(cuts.data, ShuffledLines):
            self.mixed.add(cuts.data)
        valid = CutSet(Manifest(cuts, functools.partial(self._valid, name, getattr(cuts.data, "path", None))))
        return valid if cuts.is_lazy else valid.to_eager()

    def counted(self, predicate: Predicate) -> Predicate:
        """One of the recipe's own filters."""
        if self._options.limits and goes_by_length(predicate):
            return keep_all
        name, remedy = predicate.__name__, " --limits replaces it." if goes_by_length(predicate) else ""

        def is_kept(cut: Any) -> bool:
            try:
                if predicate(cut):
                    return True
                detail = f"({cut.duration:.2f} s) is left out by the recipe's {name}.{remedy}"
                self._filter.leave_out(Fault(cut.id, "recipe_filter", detail, cut.duration, source_of(cut), True))
            except Exception as error:
                self._reject(cut, "bad_cut", f"makes the recipe's {name} raise {describe(error)}. Fix the cut.")
            return False

        return is_kept

    def account_for(self, split: str, used: Amount, version: str) -> None:
        malformed = [fault for fault in self.left_out.values() if fault.code in _MALFORMED]
        mixture = self.mixed.select(self.left_out) if split == "train" else None
        self._state.provenance.options |= self.mixed.mixture.weighting
        self._filter.account_for(split, used, self._state.rules, version, mixture)
        self._state.rules.stop_for_bad_cuts(malformed)

    @property
    def left_out(self) -> dict[str, Fault]:
        """Since the last account, by id."""
        return self._filter.left_out

    @functools.cached_property
    def version(self) -> str:
        """Of what the filter goes by, beside the cuts."""
        limits, tokenizer = self._options.limits, self._filter.tokenizer
        ledgers = sorted(DataDir(limits.parent).ledger("train").parent.glob("*.jsonl")) if limits else []
        return digest(limits and list(map(file_digest, [limits, *ledgers])), tokenizer and tokenizer.fingerprint)

    def _valid(self, name: str, path: Path | None, cuts: Iterable[Any]) -> Iterator[Any]:
        rejections, seen = self._rejections(path), set[int]()
        is_held_out = split_of(name) != "train"
        for cut in cuts:
            if is_held_out:
                refuse_models_label(str(cut.id), source_of(cut) or name)
            self._filter.rejected_before = rejections  # manifests may be read in turns
            is_repeat = hash(cut.id) in seen
            if path and not self.mixed.is_drawing:  # a script, too, may repeat a whole set to give it weight
                seen.add(hash(cut.id))
            if is_repeat:
                self._reject(cut, "repeated_id", "repeats the id of an earlier cut. Rename or remove it.")
            elif len(cut.supervisions) != 1:
                self._reject(cut, *pairing_fault(len(cut.supervisions)))
            elif not isinstance(text := cut.supervisions[0].text, str):
                self._reject(cut, *NO_TRANSCRIPT)
            elif self._filter.count_tokens(cut.id, cut.duration, text, functools.partial(source_of, cut)) is not None:
                yield cut

    def _reject(self, cut: Any, code: str, detail: str) -> None:
        self._filter.leave_out(Fault(cut.id, code, detail, cut.duration, source_of(cut)))

    @functools.cached_property
    def _filter(self) -> CutFilter:
        """The script's model is not in reach yet. The checks of each batch will ask it about lengths."""
        limits = Limits.load(self._options.limits) if self._options.limits else None
        return CutFilter(limits, self._tokenizer() if limits else None, (), usual_output_frames, {})

    @functools.cache  # noqa: B019  # a process has one script
    def _rejections(self, manifest: Path | None) -> dict[str, Verdict]:
        """If the manifest was prepared together with the limits."""
        if not (limits := self._options.limits):
            return {}
        data = DataDir(limits.parent)
        splits = {data.cuts("train"): "train", data.perturbed_cuts: "train", data.cuts("dev"): "dev"}
        return lasting_rejections(data, splits[manifest]) if manifest in splits else {}

    def _tokenizer(self) -> Tokenizer | None:
        if path := self._state.tokenizer_path:
            return Tokenizer.load(path)
        log.warning("The script has no BPE model, so of --limits only those on duration apply.")
        return None


def do_without_musan(script: Script, args: Any) -> None:
    """Recipes expect that corpus of noise beside their manifests."""
    manifest = Path(getattr(args, "manifest_dir", ""), "musan_cuts.jsonl.gz")
    if manifest.exists() or not hasattr(args, "enable_musan"):
        return
    if args.enable_musan:
        log.info(f"MUSAN is off, because there is no {manifest}.")
    args.enable_musan = False

    def load_manifest(path: str | Path, *rest: Any) -> Any:
        """Many data modules read MUSAN before they look at the flag."""
        return lhotse.CutSet() if Path(path) == manifest else lhotse.load_manifest(path, *rest)

    script.replace(lhotse.load_manifest, load_manifest)


class NoiseFailures:
    """Counts the batches that went without noise because some of it did not load."""

    def __init__(self) -> None:
        self._batches = self._failures = 0

    def note(self, batch: Batch, events: EventLog) -> None:
        self._batches += 1
        if reason := batch.get("noise_failure"):
            self._failures += 1
            detail = f"The noise for a batch cannot be loaded ({reason})."
            events.write("unreadable_noise", "retried", f"{detail} The batch goes without noise.")
            if self._failures >= max(_FEWEST_FAILURES_THAT_STOP, self._batches / 2):
                raise RecipeError(f"{detail} So it is with most batches. Fix MUSAN, or pass --enable-musan 0.")
