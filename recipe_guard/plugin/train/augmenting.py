"""Our augmentation inside a script's loader, ahead of the script's own SpecAugment."""

import copy
import logging
from typing import Any

import torch
from lhotse.dataset import PrecomputedFeatures

from recipe_guard.common.batch import Batch
from recipe_guard.common.errors import UsageError
from recipe_guard.common.features import FRAME_SECONDS, NUM_MEL_BINS
from recipe_guard.experiment.folder import Experiment
from recipe_guard.guards.batch_checks import GuardedDataset
from recipe_guard.loading.augmentation.augmenter import Augmenter
from recipe_guard.loading.augmentation.options import AugmentOptions
from recipe_guard.plugin.script.loaders import ScriptDataset, holder_of

log = logging.getLogger(__name__)

_KALDI_FBANKS = ("kaldi-fbank", "kaldifeat-fbank", "fbank")
_SEGMENT_COLUMNS = ("sequence_idx", "start_frame", "num_frames")


class AugmentedDataset(ScriptDataset):
    """It draws nothing from the global random streams."""

    def __init__(self, dataset: Any, augmenter: Augmenter) -> None:
        super().__init__(dataset)
        self.augmenter = augmenter
        self.seed: object = None  # of the epoch. None until augmentation starts

    def _load(self, cuts: Any) -> Batch:
        if self.seed is None:
            return super()._load(cuts)
        unmasked = copy.copy(self.dataset)
        unmasked.input_transforms = []
        batch = self.augmenter(GuardedDataset(unmasked)._load(cuts), self.seed, [cut.id for cut in cuts])
        segments = torch.stack([batch["supervisions"][column] for column in _SEGMENT_COLUMNS], dim=1)
        for transform in self.dataset.input_transforms:
            batch["inputs"] = transform(batch["inputs"], supervision_segments=segments)
        return batch


def augment_loader(loader: Any, some_cuts: Any, options: AugmentOptions, experiment: Experiment) -> None:
    """`some_cuts` is a batch of its sampler's, if that is one of lhotse's."""
    if some_cuts and _gives_fbank((holder := holder_of(loader)).dataset.dataset, next(iter(some_cuts))):
        # A DataLoader refuses these assignments. Workers that persist would never learn of the next epoch.
        vars(holder)["dataset"] = AugmentedDataset(holder.dataset.dataset, Augmenter.of(options, experiment))
        vars(loader)["persistent_workers"] = False
        return
    reason = f"it needs a lhotse dataset of {NUM_MEL_BINS}-bin Kaldi fbank, and this script's loader is another"
    if options.augment or options.noise or options.rir:
        raise UsageError(f"Augmentation is not possible: {reason}. Pass --augment false.")
    log.warning(f"Augmentation is off: {reason}.")


def _gives_fbank(dataset: Any, cut: Any) -> bool:
    if not (hasattr(dataset, "input_strategy") and hasattr(dataset, "input_transforms")):
        return False
    if extractor := getattr(dataset.input_strategy, "extractor", None):
        kind, shape = extractor.name, (extractor.feature_dim(cut.sampling_rate), extractor.frame_shift)
    elif isinstance(dataset.input_strategy, PrecomputedFeatures):
        kind, shape = cut.features_type, (cut.num_features, cut.frame_shift)
    else:
        return False
    return kind in _KALDI_FBANKS and shape == (NUM_MEL_BINS, FRAME_SECONDS)
