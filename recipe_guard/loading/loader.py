"""Loading planned batches of cuts, in lhotse's shape."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from lhotse.cut.set import deserialize_cut
from lhotse.dataset import SpecAugment
from lhotse.utils import LOG_EPSILON, supervision_to_frames
from torch.utils.data import DataLoader

from recipe_guard.common import batch as batches
from recipe_guard.common.batch import Batch
from recipe_guard.common.features import FRAME_SAMPLES, FRAME_SECONDS, NUM_MEL_BINS, SAMPLE_RATE, num_frames
from recipe_guard.data.audio.fbank import fbank_of_audio
from recipe_guard.data.audio.samples import Samples
from recipe_guard.data.audio.waveform import mono_16k, prepared_samples
from recipe_guard.data.commands import check_manifest
from recipe_guard.data.cut_table import CutTable
from recipe_guard.data.foreign_cuts import Origin, files_behind
from recipe_guard.data.shar import read_entry
from recipe_guard.guards.batch_checks import GuardedDataset
from recipe_guard.loading.augmentation.options import LIGHT_MASKS
from recipe_guard.runtime.activity import READING, doing
from recipe_guard.runtime.loader_workers import worker_options
from recipe_guard.runtime.random_streams import seed_everything

if TYPE_CHECKING:  # it brings scipy.signal, which would cost every decoding command a second
    from recipe_guard.loading.augmentation.augmenter import Augmenter

# Many short time masks, which cannot hide a whole word. Time warping costs much and gives little.
_SPEC_AUGMENT = SpecAugment(time_warp_factor=None, frames_mask_size=25)
_LIGHT_SPEC_AUGMENT = SpecAugment(time_warp_factor=None, **LIGHT_MASKS)

Augment = Callable[[Batch, list[int]], Batch]  # with the frames of each row


class NamedCut(NamedTuple):
    """What the guard must know of a cut even if it cannot be built."""

    id: str
    duration: float
    source: str
    build: Callable[[], Any]


def load_features(cut: Any) -> torch.Tensor:
    """Of a prepared cut."""
    origin = Origin.of({"custom": getattr(cut, "custom", None)})  # of a placeholder for a cut in the user's shards
    archive = getattr(getattr(cut, "features", None), "storage_path", None)
    with doing(READING, [cut.id], origin.tar if origin else archive):
        if origin:
            setattr(cut, origin.field, read_entry(Path(origin.tar), origin.index))
        return features_from_shard(cut) if origin else _stored_features(cut)


def features_from_shard(cut: Any) -> torch.Tensor:
    """Of a cut that has been given its data from a shard, which is features or else audio."""
    if cut.has_features and isinstance(cut.features.storage_key, bytes):
        return _stored_features(cut)
    check_manifest(cut.recording, allow_pipes=False)
    return torch.from_numpy(fbank_of_audio(cut.load_audio(), cut.sampling_rate))


def load_samples(cut: Any) -> torch.Tensor:
    """For a model of waveforms, in place of `load_features` and of `features_from_shard`."""
    frames = num_frames(cut.duration)
    if cut.has_recording and isinstance(cut.recording.sources[0].source, bytes):  # a shard gave it its data
        check_manifest(cut.recording, allow_pipes=False)
        return torch.from_numpy(as_rows(mono_16k(cut.load_audio(), cut.sampling_rate), frames))
    stored = cut.to_dict()
    with doing(READING, [cut.id], next(iter(files_behind(stored)), None)):
        return torch.from_numpy(as_rows(prepared_samples(stored), frames))


def as_rows(samples: Samples, frames: int) -> Samples:
    """One for each 10 ms, as features have, so that lengths and limits mean the same for every model."""
    wanted = max(frames, 1) * FRAME_SAMPLES
    return np.pad(samples[:wanted], (0, max(wanted - len(samples), 0))).reshape(-1, FRAME_SAMPLES)


def _stored_features(cut: Any) -> torch.Tensor:
    # Preparation stores features in files, so a command here came from somewhere else.
    check_manifest(getattr(cut, "features", None) or cut, allow_pipes=False)
    features = torch.from_numpy(cut.load_features()).float()
    if features.dim() != 2 or features.size(1) != NUM_MEL_BINS:
        raise ValueError(f"the features are {tuple(features.shape)}, not (frames, {NUM_MEL_BINS})")
    return features


class _Collate:
    """Like lhotse's `K2SpeechRecognitionDataset`, but its masks stay off the padding, and it asserts nothing."""

    def __init__(self, features_of: Callable[[Any], torch.Tensor], augment: Augment | None) -> None:
        self._features_of, self._augment = features_of, augment

    def __getitem__(self, rows: Sequence[NamedCut]) -> Batch:
        cuts = [row.build() for row in rows]
        features = [self._features_of(cut) for cut in cuts]
        pairs = [(index, supervision) for index, cut in enumerate(cuts) for supervision in cut.supervisions]
        spans = [self._span(supervision, cuts[index], len(features[index])) for index, supervision in pairs]
        batch = {
            "inputs": torch.nn.utils.rnn.pad_sequence(features, batch_first=True, padding_value=LOG_EPSILON),
            "supervisions": {
                "sequence_idx": torch.tensor([index for index, _ in pairs], dtype=torch.int32),
                "start_frame": torch.tensor([start for start, _ in spans], dtype=torch.int32),
                "num_frames": torch.tensor([length for _, length in spans], dtype=torch.int32),
                "text": [supervision.text for _, supervision in pairs],
            },
            "cut_ids": [row.id for row in rows],
            "sources": [row.source for row in rows],
        }
        return self._augment(batch, list(map(len, features))) if self._augment else batch

    @staticmethod
    def _span(supervision: Any, cut: Any, frames: int) -> tuple[int, int]:
        start, length = supervision_to_frames(supervision, FRAME_SECONDS, SAMPLE_RATE)
        if start + length > frames + 1:  # one frame is rounding
            raise ValueError(f"its supervision ends at frame {start + length}, but it has {frames}")
        if start > 0 and len(cut.supervisions) == 1:
            raise ValueError(f"its supervision starts {supervision.start} s in; trim the cut to it")
        return start, min(length, frames - start)


@dataclass(frozen=True)
class Augmentation:
    seed: str
    augmenter: "Augmenter"
    first_augmented_batch: float  # infinite for none
    first_masked_batch: float

    def seeded_for(self, number: int, cuts: object) -> Augment:
        """Seeded by the batch's cuts, so that a resumed run, with any workers, augments alike."""

        def augment(batch: Batch, frames: list[int]) -> Batch:
            if number >= self.first_augmented_batch:
                batch = self.augmenter(batch, self.seed, cuts)
                frames = batches.lengths(batch) if "is_noise" in batch else frames
            if number >= self.first_masked_batch and batch["inputs"].size(2) == NUM_MEL_BINS:
                seed_everything(self.seed, cuts)
                mask = _LIGHT_SPEC_AUGMENT if number >= self.first_augmented_batch else _SPEC_AUGMENT
                for row, length in zip(batch["inputs"], frames, strict=True):
                    row[:length] = mask(row[None, :length])[0]
            return batch

        return augment


def load_batch(
    cuts: Sequence[NamedCut],
    augment: Augment | None,
    guarded: bool,
    features_of: Callable[[Any], torch.Tensor] = load_features,
) -> Batch:
    collate = _Collate(features_of, augment)
    return (GuardedDataset(collate) if guarded else collate)[cuts]


def load_batches(
    table: CutTable,
    plan: Sequence[Sequence[int]],
    augmentation: Augmentation | None,
    num_workers: int,
    guarded: bool,
    pin_memory: bool = False,
    features_of: Callable[[Any], torch.Tensor] = load_features,
) -> Iterable[Batch | None]:
    """A batch for each list of rows in `plan`, and None for an empty list."""

    def build(row: int) -> Any:
        return deserialize_cut(table.cut(row))

    def load(number: Any) -> Batch | None:
        if not (rows := plan[number]):
            return None
        cuts = [NamedCut(table.ids[r], table.seconds[r], table.source(r), partial(build, r)) for r in rows]
        return load_batch(cuts, augmentation.seeded_for(number, rows) if augmentation else None, guarded, features_of)

    numbers: Any = range(len(plan))  # without a batch size, `collate_fn` gets one of them at a time
    return DataLoader(numbers, batch_size=None, collate_fn=load, **worker_options(num_workers, pin_memory))
