"""Long audio as overlapping chunks, and where to pass from one chunk's result to the next."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from recipe_guard.common.console import progress
from recipe_guard.common.feasibility import SUBSAMPLING
from recipe_guard.common.features import NUM_MEL_BINS, num_frames
from recipe_guard.data.audio.channels import Samples
from recipe_guard.data.audio.fbank import fbank_blocks
from recipe_guard.decode.token_path import TokenPath
from recipe_guard.decode.trained_model import plan_chunks
from recipe_guard.deploy.fast_fbank import fast_fbank
from recipe_guard.deploy.waveforms import Waveform

_SECONDS_WORTH_A_BAR = 600

Emission = tuple[int, int, float]  # token, frame and log probability


@dataclass(frozen=True)
class Chunk:
    features: torch.Tensor
    start: int  # in output frames of the whole
    shared: int  # input frames that the chunk before has too

    @property
    def new_loudness(self) -> Samples:
        """At each input frame that the chunk before did not have."""
        return np.asarray(self.features.numpy()[self.shared :].mean(1))


def read_chunks(waveform: Waveform, chunk_frames: int) -> Iterator[Chunk]:
    blocks = fbank_blocks(waveform.read, waveform.samples, fast_fbank)
    plan = plan_chunks(num_frames(waveform.seconds), chunk_frames)
    held, held_from, previous_stop = np.zeros((0, NUM_MEL_BINS), np.float32), 0, 0
    for span, _ in progress(plan, "Chunks", len(plan)) if waveform.seconds > _SECONDS_WORTH_A_BAR else plan:
        held, held_from = held[span.start - held_from :], span.start
        while len(held) < chunk_frames and (block := next(blocks, None)) is not None:
            held = np.concatenate([held, block])
        shared, previous_stop = previous_stop - span.start, span.stop
        yield Chunk(torch.from_numpy(held[:chunk_frames]), span.start // SUBSAMPLING, shared)


class JoinedPath:
    """The tokens of a recording, from those of its chunks in order."""

    def __init__(self) -> None:
        self._emissions: list[Emission] = []

    @property
    def path(self) -> TokenPath:
        return TokenPath.of_emissions(self._emissions)

    def add(self, chunk: Chunk, path: TokenPath) -> int:
        """Returns the frame from which on this chunk counts."""
        new = list(zip(path.tokens, (chunk.start + frame for frame in path.frames), path.log_probs, strict=True))
        overlapping = []
        while self._emissions and self._emissions[-1][1] >= chunk.start:
            overlapping.append(self._emissions.pop())
        old = overlapping[::-1]
        overlap = chunk.shared // SUBSAMPLING
        join = _choose_join(old, new, chunk.start + overlap // 4, chunk.start + 3 * overlap // 4)
        self._emissions += [each for each in old if each[1] < join] + [each for each in new if each[1] >= join]
        return join


def _choose_join(old: list[Emission], new: list[Emission], first: int, last: int) -> int:
    """Two chunks may emit a token some frames apart, and a join between those frames would lose or double it.

    So it goes where both have the same tokens on either side, in the longest stretch without an emission.
    """

    def neighbours(emissions: list[Emission], frame: int) -> tuple[int | None, int | None]:
        before = next((token for token, at, _ in reversed(emissions) if at <= frame), None)
        return before, next((token for token, at, _ in emissions if at > frame), None)

    def merit(stretch: tuple[int, int]) -> tuple[int, int]:
        sides = zip(neighbours(old, stretch[0]), neighbours(new, stretch[0]), strict=True)
        return sum(ours == theirs for ours, theirs in sides), stretch[1] - stretch[0]

    frames = sorted({first, last} | {frame for _, frame, _ in old + new if first < frame < last})
    return (sum(max(itertools.pairwise(frames), key=merit, default=(first, last))) + 1) // 2
