"""What a CTC head hears in a long recording, in a few megabytes an hour."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from recipe_guard.common.faults import Unusable
from recipe_guard.common.feasibility import BLANK_ID, SUBSAMPLING
from recipe_guard.common.features import FRAME_SECONDS, num_frames
from recipe_guard.data.audio.channels import Samples
from recipe_guard.decode.ctc_search import collapse_to_path
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.deploy.chunks import JoinedPath, read_chunks
from recipe_guard.deploy.waveforms import Waveform

_BATCH_SECONDS = 100.0
_LABELS_KEPT = 24  # at each frame. Any other is too unlikely to be aligned there


@dataclass(frozen=True)
class Posteriors:
    labels: NDArray[np.int32]  # (frames, labels kept), the likeliest first
    scores: NDArray[np.float16]  # their log probabilities, less that of the likeliest

    @cached_property
    def is_onset(self) -> NDArray[np.bool_]:
        """At the frames where a greedy search emits a token."""
        best = self.labels[:, 0]
        return np.asarray((best != BLANK_ID) & (np.diff(best, prepend=BLANK_ID) != 0))


@torch.inference_mode()
def compute_posteriors(model: TrainedModel, waveform: Waveform) -> tuple[Posteriors, Samples]:
    """With the loudness of each input frame."""
    # With room to spare, since a causal model's output outlasts its input.
    shape = (num_frames(waveform.seconds) + model.chunk_frames) // SUBSAMPLING, min(_LABELS_KEPT, len(model.tokenizer))
    labels, scores, end = np.zeros(shape, np.int32), np.zeros(shape, np.float16), 0
    chunks, joined, loudness = read_chunks(waveform, model.chunk_frames), JoinedPath(), []
    while batch := list(itertools.islice(chunks, max(1, int(_BATCH_SECONDS / FRAME_SECONDS / model.chunk_frames)))):
        for chunk, encoded in zip(batch, model.encode([each.features for each in batch], _BATCH_SECONDS), strict=True):
            if not encoded.isfinite().all():
                raise Unusable("audio_not_finite", "has samples that are not finite. Replace the file.")
            best_scores, best_labels = (each.cpu().numpy() for each in model.ctc_log_probs(encoded).topk(shape[1]))
            join = joined.add(chunk, collapse_to_path(best_labels[:, 0].tolist(), best_scores[:, 0].tolist()))
            end = chunk.start + len(encoded)
            labels[join:end] = best_labels[join - chunk.start :]
            scores[join:end] = (best_scores - best_scores[:, :1])[join - chunk.start :]
            loudness.append(chunk.new_loudness)
    return Posteriors(labels[:end], scores[:end]), np.concatenate(loudness)
