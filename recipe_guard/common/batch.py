"""Batches in the shape of lhotse's `K2SpeechRecognitionDataset`.

`inputs` is (B, T, F). `supervisions` has `text`, `num_frames` and `sequence_idx`, which says to which row of
`inputs` each transcript belongs. `cut_ids`, if present, names the rows.
"""

from collections.abc import Sequence
from typing import Any

import torch

from recipe_guard.common.faults import Fault
from recipe_guard.common.features import FRAME_SECONDS

Batch = dict[str, Any]


def as_list(values: Any) -> list[Any]:
    return values.tolist() if isinstance(values, torch.Tensor) else list(values)


def size(batch: Batch) -> int:
    return len(batch["inputs"])


def owners(batch: Batch) -> list[int]:
    """The row of each supervision."""
    supervisions = batch["supervisions"]
    return as_list(supervisions.get("sequence_idx", range(len(supervisions["text"]))))


def ends(batch: Batch) -> list[int]:
    """The frame at which each supervision ends."""
    supervisions = batch["supervisions"]
    lengths = as_list(supervisions["num_frames"])
    starts = as_list(supervisions.get("start_frame", [0] * len(lengths)))
    return [start + length for start, length in zip(starts, lengths, strict=True)]


def cut_ids(batch: Batch, unnamed: str = "row") -> list[str]:
    if "cut_ids" in batch:
        return list(batch["cut_ids"])
    names = dict(zip(owners(batch), (cut.id for cut in batch["supervisions"].get("cut", ())), strict=False))
    return [names.get(row, f"{unnamed}-{row}") for row in range(size(batch))]


def named(batch: Batch, unnamed: str = "row") -> Batch:
    return batch if "inputs" not in batch or "cut_ids" in batch else batch | {"cut_ids": cut_ids(batch, unnamed)}


def pad_to(features: torch.Tensor, frames: int) -> torch.Tensor:
    """A clip that would vanish in subsampling holds its last frame."""
    lacking = frames - len(features)
    return torch.cat([features, features[-1:].expand(lacking, -1)]) if lacking > 0 else features


def fault_of(batch: Batch, row: int, code: str, detail: str) -> Fault:
    lengths = zip(owners(batch), as_list(batch["supervisions"]["num_frames"]), strict=False)
    limit = batch["inputs"].size(1)
    frames = sum(min(max(length, 0), limit) for owner, length in lengths if owner == row) or limit
    source = batch["sources"][row] if "sources" in batch else ""
    return Fault(batch["cut_ids"][row], code, detail, frames * FRAME_SECONDS, source)


def select(batch: Batch, rows: Sequence[int]) -> Batch:
    """The batch of these rows alone, each of which has one supervision, without needless padding."""
    position = {owner: index for index, owner in enumerate(owners(batch))}
    chosen = [position[row] for row in rows]
    supervisions = _pick(batch["supervisions"], chosen, len(batch["supervisions"]["text"]))
    if "sequence_idx" in supervisions:
        supervisions["sequence_idx"] = torch.arange(len(rows), dtype=torch.int32)
    rest = {key: value for key, value in batch.items() if key not in ("supervisions", "faults")}
    part: Batch = _pick(rest, rows, size(batch)) | {"supervisions": supervisions}
    return part | {"inputs": part["inputs"][:, : max(ends(part))].contiguous()}


def halves(batch: Batch) -> tuple[Batch, Batch]:
    middle = size(batch) // 2
    return select(batch, range(middle)), select(batch, range(middle, size(batch)))


def _pick(columns: Batch, indices: Sequence[int], length: int) -> Batch:
    def pick(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dim() and len(value) == length:
            return value[list(indices)]
        if isinstance(value, list | tuple) and len(value) == length:
            return [value[index] for index in indices]
        return value

    return {key: pick(value) for key, value in columns.items()}
