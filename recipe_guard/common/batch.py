"""Batches in the shape of lhotse's `K2SpeechRecognitionDataset`, and giving any other batch that shape.

`inputs` is (B, T, F), or (B, T) for waveforms. `supervisions` has `text`, `num_frames` and `sequence_idx`, which says
to which row of `inputs` each transcript belongs. `cut_ids`, if present, names the rows. A batch of another shape rides
along as `members`.
"""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

from recipe_guard.common.errors import UsageError
from recipe_guard.common.faults import Fault
from recipe_guard.common.features import FRAME_SECONDS

Batch = dict[str, Any]

_ID_KEYS = ("cut_ids", "ids", "id", "utt_ids", "utt_id", "keys", "key", "names", "name", "paths", "path")
_EXPECTED = (
    "A batch is a tensor, or a tuple or dict whose members run along the batch: tensors, arrays or lists with one "
    "entry for each utterance, along their first axis. Pad targets that are joined end to end, and build other objects "
    "inside loss_fn."
)


def as_list(values: Any) -> list[Any]:
    return values.tolist() if isinstance(values, torch.Tensor) else list(values)


def size(batch: Batch) -> int:
    return len(batch["inputs"])


def lengths(batch: Batch) -> list[int]:
    """Of each supervision, in frames or samples."""
    return as_list(batch["supervisions"]["num_frames"])


def frame_seconds(batch: Batch) -> float:
    """0 if the batch does not show how long its utterances are."""
    return float(batch.get("frame_seconds", FRAME_SECONDS))


def owners(batch: Batch) -> list[int]:
    """The row of each supervision."""
    supervisions = batch["supervisions"]
    return as_list(supervisions.get("sequence_idx", range(len(supervisions["text"]))))


def ends(batch: Batch) -> list[int]:
    """The frame at which each supervision ends."""
    frames = lengths(batch)
    starts = as_list(batch["supervisions"].get("start_frame", [0] * len(frames)))
    return [start + length for start, length in zip(starts, frames, strict=True)]


def cut_ids(batch: Batch, unnamed: str = "row") -> list[str]:
    if "cut_ids" in batch:
        return list(batch["cut_ids"])
    names = dict(zip(owners(batch), (cut.id for cut in batch["supervisions"].get("cut", ())), strict=False))
    return [names.get(row, f"{unnamed}-{row}") for row in range(size(batch))]


def named(batch: Batch, unnamed: str = "row") -> Batch:
    return batch if "inputs" not in batch or "cut_ids" in batch else batch | {"cut_ids": cut_ids(batch, unnamed)}


def is_only_noise(batch: Batch) -> bool:
    """Augmentation takes the words out of a few rows. Parted from the others, they are passed over: k2 needs a word."""
    return all(batch.get("is_noise", [False]))


def pad_to(features: torch.Tensor, frames: int) -> torch.Tensor:
    """A clip that would vanish in subsampling holds its last frame."""
    lacking = frames - len(features)
    return torch.cat([features, features[-1:].expand(lacking, -1)]) if lacking > 0 else features


def fault_of(batch: Batch, row: int, code: str, detail: str) -> Fault:
    spans, limit = zip(owners(batch), lengths(batch), strict=False), batch["inputs"].size(1)
    frames = sum(min(max(length, 0), limit) for owner, length in spans if owner == row) or limit
    source = batch["sources"][row] if "sources" in batch else ""
    return Fault(batch["cut_ids"][row], code, detail, frames * frame_seconds(batch), source)


def select(batch: Batch, rows: Sequence[int]) -> Batch:
    """The batch of these rows alone, each of which has one supervision, without needless padding."""
    position = {owner: index for index, owner in enumerate(owners(batch))}
    chosen = [position[row] for row in rows]
    supervisions = _pick(batch["supervisions"], chosen, len(batch["supervisions"]["text"]))
    if "sequence_idx" in supervisions:
        supervisions["sequence_idx"] = torch.arange(len(rows), dtype=torch.int32)
    rest = {key: value for key, value in batch.items() if key not in ("supervisions", "faults", "members")}
    part: Batch = _pick(rest, rows, size(batch)) | {"supervisions": supervisions}
    if "members" in batch:  # the padding stays, since any of them may be as long as it
        return part | {"members": _map_members(batch["members"], lambda _, member: _rows(member, rows))}
    return part | {"inputs": part["inputs"][:, : max(ends(part))].contiguous()}


def halves(batch: Batch) -> tuple[Batch, Batch]:
    middle = size(batch) // 2
    return select(batch, range(middle)), select(batch, range(middle, size(batch)))


def adopted(given: Any, sample_rate: int, names: Callable[[Any], Sequence[Any]] | None = None) -> Batch:
    """Any batch in lhotse's shape. One that has it already comes back as it is."""
    keyed = given if isinstance(given, Mapping) else {}
    if "faults" in keyed and "inputs" not in keyed:  # none of its cuts loaded
        return dict(keyed)
    batch = _of_lhotse(given, sample_rate) or _of_members(given, sample_rate)
    return batch | {"cut_ids": list(map(str, as_list(names(given))))} if names else batch


def _of_lhotse(given: Any, sample_rate: int) -> Batch | None:
    if not (isinstance(given, dict) and isinstance(given.get("inputs"), torch.Tensor)):
        return None
    if not isinstance(spans := given.get("supervisions"), dict) or "text" not in spans:
        return None
    if "num_frames" not in spans:
        in_frames = {"num_samples": "num_frames", "start_sample": "start_frame"}
        spans = spans | {new: spans[old] for old, new in in_frames.items() if old in spans}
        given = given | {"supervisions": spans}
    if "num_frames" not in spans:
        return None
    return given | {"frame_seconds": 1 / sample_rate} if given["inputs"].dim() == 2 else dict(given)


def _of_members(given: Any, sample_rate: int) -> Batch:
    """Only transformers' names say what a member means. A guess at the others could reject valid utterances."""
    members: dict[str, Any] = {}
    _map_members(given, members.setdefault)
    if not members:
        raise UsageError(f"The batch, a {type(given).__name__}, holds nothing to split. {_EXPECTED}")
    first, count = next((place, len(member)) for place, member in members.items())
    for place, member in members.items():
        if len(member) != count or not count:
            raise UsageError(f"{first} has {count} entries, and {place} has {len(member)}. {_EXPECTED}")

    keyed = given if isinstance(given, Mapping) else {}
    candidates = [keyed.get("input_values"), keyed.get("input_features"), *members.values()]
    padded = [each for each in candidates if isinstance(each, torch.Tensor) and each.dim() > 1 and each.numel()]
    inputs = next((each for each in padded if each.is_floating_point()), torch.zeros(count, 1))
    mask, labels = keyed.get("attention_mask"), keyed.get("labels")
    is_waveform = inputs is keyed.get("input_values") and inputs.dim() == 2
    has_mask = isinstance(mask, torch.Tensor) and mask.shape == inputs.shape[:2] and inputs.size(1) > 1
    frames = keyed["attention_mask"].count_nonzero(1).tolist() if has_mask else [inputs.size(1)] * count
    batch = {"inputs": inputs, "members": given, "frame_seconds": 1 / sample_rate if is_waveform else 0.0}
    texts = ["?"] * count
    if (is_waveform or has_mask) and isinstance(labels, torch.Tensor) and labels.dim() == 2:
        batch["label_ids"] = [[token for token in row if token >= 0] for row in labels.tolist()]  # -100 pads them
        texts = [" ".join(map(str, row)) for row in batch["label_ids"]]
    if key := next((key for key in _ID_KEYS if f"batch[{key!r}]" in members), None):
        batch["cut_ids"] = list(map(str, as_list(keyed[key])))
    return batch | {"supervisions": {"text": texts, "num_frames": frames}}


def _map_members(value: Any, change: Callable[[str, Any], Any], place: str = "batch") -> Any:
    """The same nest, with `change(place, member)` for each member that runs along the batch. Constants stay."""
    if isinstance(value, Mapping):
        nest = copy.copy(value) if isinstance(value, MutableMapping) else {}
        nest.update({key: _map_members(item, change, f"{place}[{key!r}]") for key, item in value.items()})
        return nest
    if isinstance(value, list | tuple) and (place == "batch" or _is_nest(value)):
        items = [_map_members(item, change, f"{place}[{index}]") for index, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, list | tuple) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim):
        return change(place, value)
    if isinstance(value, str | bytes | torch.Tensor | np.ndarray) or not (
        isinstance(value, Sized) or hasattr(value, "__dict__") or hasattr(value, "dim0")
    ):
        return value
    raise UsageError(f"{place} is a {type(value).__name__}, which cannot be split. {_EXPECTED}")


def _is_nest(items: Sequence[Any]) -> bool:
    """As (features, lengths) is. The entries of a list along the batch are all of one kind."""
    kinds = {(item.dim(), item.dtype) for item in items if isinstance(item, torch.Tensor)}
    return len(kinds) > 1 or hasattr(items, "_make")


def _rows(member: Any, rows: Sequence[int]) -> Any:
    return type(member)(member[row] for row in rows) if isinstance(member, list | tuple) else member[list(rows)]


def _pick(columns: Batch, indices: Sequence[int], length: int) -> Batch:
    def is_column(value: Any) -> bool:
        has_rows = isinstance(value, list | tuple) or (isinstance(value, torch.Tensor) and value.dim() > 0)
        return has_rows and len(value) == length

    return {key: _rows(value, indices) if is_column(value) else value for key, value in columns.items()}
