"""What is found before the forward pass: cuts that do not load, and the faults that a batch shows on the CPU."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from recipe_guard.common import batch as batches
from recipe_guard.common.batch import Batch
from recipe_guard.common.errors import first_line
from recipe_guard.common.faults import NO_TRANSCRIPT, Fault, Unusable, pairing_fault
from recipe_guard.common.feasibility import length_fault
from recipe_guard.common.features import NUM_MEL_BINS

_COLUMNS = ("text", "num_frames", "sequence_idx", "start_frame")


@dataclass
class BatchChecks:
    heads: Collection[str]
    tokenize: Callable[[list[str]], Sequence[Sequence[int]]] | None
    vocab_size: int | None
    blank_id: int
    output_frames: Callable[[int], int]
    feature_dim: int = NUM_MEL_BINS  # until a batch shows otherwise. 0 if it holds no features of lhotse's

    def __call__(self, batch: Batch) -> tuple[Batch | None, list[Fault]]:
        """What is fit to train on, and the faults of the rest. A valid batch comes back as it is."""
        faults = list(batch.get("faults", ()))  # of cuts that did not load
        if "inputs" not in batch and faults:
            return None, faults
        batch, rows = batches.named(batch), range(batches.size(batch))
        self.feature_dim = batch["inputs"].size(2) if batch["inputs"].dim() > 2 and "members" not in batch else 0
        reasons = self._reasons(batch)
        is_noise = batch.get("is_noise", [False] * len(rows))  # augmentation took its words, which is no fault
        faults += [batches.fault_of(batch, row, *reasons[row]) for row in sorted(reasons) if not is_noise[row]]
        if not reasons and batches.owners(batch) == list(rows):
            return batch, faults
        valid = [row for row in rows if row not in reasons]
        return (batches.select(batch, valid) if valid else None), faults

    def _reasons(self, batch: Batch) -> dict[int, tuple[str, str]]:
        supervisions, rows = batch["supervisions"], range(batches.size(batch))
        counts = {name: len(supervisions[name]) for name in _COLUMNS if name in supervisions}
        if len(set(counts.values())) > 1 or ("sequence_idx" not in counts and counts["text"] != len(rows)):
            detail = f"is in a batch of {len(rows)} inputs with {counts}, so no pairing is safe. Fix the dataset."
            return dict.fromkeys(rows, ("unpaired_batch", detail))

        owners = batches.owners(batch)
        per_row = Counter(owners)
        reasons = {row: pairing_fault(per_row[row]) for row in rows if per_row[row] != 1}
        paired = {row: index for index, row in enumerate(owners) if row in rows and row not in reasons}
        texts, lengths = supervisions["text"], batches.lengths(batch)
        for row, index in list(paired.items()):
            if not isinstance(texts[index], str):
                reasons[row] = NO_TRANSCRIPT
                del paired[row]

        # A sum is finite only if all its terms are, and takes a fortieth of the time of looking at each.
        sums, ends = batch["inputs"].flatten(1).float().sum(1).tolist(), batches.ends(batch)
        values = "samples. Check its audio" if batch["inputs"].dim() == 2 else "features. Compute them again"
        transcripts = [texts[index] for index in paired.values()]
        tokens = self._tokens(batch, transcripts) or [()] * len(paired)
        for (row, index), own_tokens in zip(paired.items(), tokens, strict=True):
            if not 0 <= lengths[index] <= ends[index] <= (available := batch["inputs"].size(1)):
                span = f"frames {ends[index] - lengths[index]} to {ends[index]}"
                reasons[row] = ("bad_length", f"claims {span} of an input that has {available}. Fix its supervision.")
            elif not math.isfinite(sums[row]):
                reasons[row] = "non_finite_features", f"has NaN or infinite {values}."
            elif fault := self._transcript_fault(lengths[index], own_tokens):
                reasons[row] = fault

        left = {row: text for row, text in zip(paired, transcripts, strict=True) if row not in reasons}
        if "transducer" in self.heads and not any(text.strip() for text in left.values()):
            detail = "is in a batch whose transcripts are all empty, which the pruned loss cannot take."
            reasons |= dict.fromkeys(left, ("empty_transcript", detail))
        return reasons

    def _tokens(self, batch: Batch, transcripts: list[str]) -> Sequence[Sequence[int]] | None:
        if "members" in batch:  # without a head, nothing is known of the rules for its labels
            return batch.get("label_ids") if self.heads else None
        return self.tokenize(transcripts) if self.tokenize else None

    def _transcript_fault(self, frames: int, tokens: Sequence[int]) -> tuple[str, str] | None:
        limit = self.vocab_size or math.inf
        if tokens and (min(tokens) < 0 or max(tokens) >= limit or self.blank_id in tokens):
            wrong = next(token for token in tokens if token == self.blank_id or not 0 <= token < limit)
            what = "the blank" if wrong == self.blank_id else f"outside the model's 0 to {limit - 1}"
            return ("bad_token", f"has the token id {wrong}, which is {what}. Check the text and the tokenizer.")
        return length_fault(frames, self.output_frames(frames), tokens, self.heads)


class GuardedDataset:
    """Wraps a dataset that turns cuts into a batch, such as lhotse's `K2SpeechRecognitionDataset`.

    A cut that cannot be loaded is left out and handed to the `Guard` with the batch, and every row is named.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, cuts: Any) -> Batch:
        try:
            return self._load(cuts)
        except Exception:  # each storage backend has errors of its own
            faults = [fault for cut in cuts if (fault := self._fault_of(cut, cuts))]
        lost = {fault.id for fault in faults}
        valid = [cut for cut in cuts if cut.id not in lost]
        return (self._load(_like(cuts, valid)) if valid else {}) | {"faults": faults}

    def _fault_of(self, cut: Any, cuts: Any) -> Fault | None:
        try:
            self.dataset[_like(cuts, [cut])]
        except Unusable as refusal:  # it has hung or crashed before
            return Fault(cut.id, refusal.code, refusal.detail, cut.duration, getattr(cut, "source", ""))
        except Exception as error:
            if len(getattr(cut, "supervisions", [None])) == 0:
                return Fault(cut.id, "no_supervision", "has no supervision. Remove the cut.", cut.duration)
            reason = first_line(error)
            detail = f"cannot be loaded ({type(error).__name__}: {reason}). Fix the cut or its features."
            return Fault(cut.id, "unreadable", detail, cut.duration, getattr(cut, "source", ""))
        return None

    def _load(self, cuts: Any) -> Batch:
        batch: Batch = self.dataset[cuts]
        if "cut_ids" in batch:
            return batch
        # lhotse puts the longest cut first, and returns only those cuts that have a supervision.
        names = dict(zip(batches.owners(batch), (c.id for c in batch["supervisions"].get("cut", ())), strict=False))
        ordered = sorted(cuts, key=lambda cut: cut.duration, reverse=True)
        others = [cut.id for cut in ordered if not (names and cut.supervisions)]
        if len(names) + len(others) != batches.size(batch):  # a transform joined or dropped cuts
            return batch
        rest = iter(others)
        return batch | {"cut_ids": [names.get(row) or next(rest) for row in range(batches.size(batch))]}


def _like(cuts: Any, chosen: list[Any]) -> Any:
    return cuts.from_cuts(chosen) if hasattr(cuts, "from_cuts") else chosen
