"""Augmenting a batch, for either trainer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from recipe_guard.common import batch as batches
from recipe_guard.common.batch import Batch
from recipe_guard.common.features import FRAME_SAMPLES
from recipe_guard.common.files import Json, digest
from recipe_guard.data.audio.samples import Samples
from recipe_guard.data.sources.fingerprint import source_fingerprint
from recipe_guard.experiment.folder import Experiment
from recipe_guard.loading.augmentation.conditions import Conditions, Noise, Odds, Room, make_synthetic_sounds
from recipe_guard.loading.augmentation.options import AugmentOptions
from recipe_guard.loading.augmentation.recorded import find_noises, find_rooms

_SHORT_FRAMES = 300  # a longer utterance is replaced by noise less often, since it holds more of it
_LARGEST_FEATURE = 50.0  # fbank stays far below it, even of samples on the scale of integers


@dataclass(frozen=True)
class Augmenter:
    """A batch keeps its padded shape, so it needs no more memory than the OOM scan measured."""

    noises: Sequence[Noise] = ()
    rooms: Sequence[Room] = ()
    share: float = 1.0  # of the utterances. The others stay as they are

    @classmethod
    def of(cls, options: AugmentOptions, experiment: Experiment) -> "Augmenter":
        noises = [noise for folder in options.noise for noise in find_noises(folder, experiment)]
        return cls(noises, [room for folder in options.rir for room in find_rooms(folder, experiment)])

    def before_forking(self) -> None:
        """Or each loader worker would make the synthetic sounds again, in every epoch."""
        make_synthetic_sounds()

    def __call__(self, batch: Batch, *seed: object) -> Batch:
        """`inputs` is fbank, or rows of 10 ms of samples, and is changed in place.

        Whatever is faulty stays as it is, for the guards to find.
        """
        inputs, supervisions, lengths = batch["inputs"].numpy(), batch["supervisions"], batches.lengths(batch)
        if batches.owners(batch) != list(range(len(inputs))) or max(lengths) > inputs.shape[1]:
            return batch
        rng, longest = np.random.default_rng(int(digest(*seed), 16)), max(lengths)
        texts, is_noise = list(supervisions["text"]), [False] * len(inputs)
        for row, end in enumerate(batches.ends(batch)):
            if not (0 < end == lengths[row] and texts[row] and np.abs(inputs[row, :end]).max() < _LARGEST_FEATURE):
                continue
            if self.share < 1 and rng.random() >= self.share:
                continue
            others_have_words = any(texts[:row]) or any(texts[row + 1 :])
            wordless = Odds.wordless * min(_SHORT_FRAMES / end, 1) if others_have_words else 0
            conditions = Conditions.draw(rng, Odds(wordless=wordless), self.noises, self.rooms)
            heard = _heard_in(conditions, inputs[row, :end], longest)
            inputs[row, : len(heard)], lengths[row] = heard, len(heard)
            if conditions.is_wordless:
                texts[row], is_noise[row] = "", True
        changed = {"text": texts, "num_frames": torch.tensor(lengths, dtype=torch.int32)}
        return batch | {"supervisions": supervisions | changed, "is_noise": is_noise}


def fingerprints(options: AugmentOptions) -> Json:
    """For the experiment's record."""
    named = {"noise": options.noise, "rir": options.rir}
    return {name: digest(*map(source_fingerprint, folders)) for name, folders in named.items() if folders}


def _heard_in(conditions: Conditions, rows: Samples, longest: int) -> Samples:
    if rows.shape[1] != FRAME_SAMPLES:
        return conditions.on_fbank(rows, longest)
    samples = conditions.on_waveform(rows.ravel(), longest * FRAME_SAMPLES)
    return np.pad(samples, (0, -len(samples) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)
