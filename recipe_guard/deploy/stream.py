"""Words while they are spoken.

Whatever the size of the pieces, the model sees the same chunks, and utterances end only between chunks.
"""

import bisect
from collections.abc import Callable
from functools import cached_property, partial, reduce
from operator import iadd
from typing import Any

import numpy as np
import soxr
import torch
from torch import Tensor

from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.faults import Unusable
from recipe_guard.common.features import FRAME_SAMPLES, FRAME_SECONDS, SAMPLE_RATE
from recipe_guard.data.audio.fbank import MARGIN_FRAMES
from recipe_guard.data.audio.samples import Samples
from recipe_guard.data.audio.waveform import as_floats, in_16_bits
from recipe_guard.data.text.scripts import join_texts
from recipe_guard.decode.live_search import LiveSearch
from recipe_guard.decode.streaming import StreamingEncoder, last_chunks, output_frames
from recipe_guard.decode.token_path import TokenPath
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.deploy.options import StreamOptions
from recipe_guard.deploy.transcript import Transcript, TranscriptBuilder, Word, spell_words

_LONGEST_UTTERANCE_SECONDS = 20.0  # this bounds the memory and the cost of a piece
_MOST_CHANNELS = 8  # of a first piece that has fewer frames than channels
_NOTHING = Transcript("", [])


class TranscriptSoFar(Transcript):
    """Its `text` and `words` are put together only if they are read, so a piece costs no more after hours."""

    def __init__(self, utterances: list[Transcript], first_new: int, current: Callable[[], Transcript]) -> None:
        self._utterances, self._count, self._current = utterances, len(utterances), current  # the list may grow
        self.ended = utterances[first_new:]  # the utterances whose end this piece showed

    @cached_property
    def current(self) -> Transcript:
        """The utterance under way. Later pieces may change it."""
        return self._current()

    @cached_property
    def text(self) -> str:
        return join_texts(each.text for each in self._parts())

    @cached_property
    def words(self) -> list[Word]:
        return reduce(iadd, (each.words for each in self._parts()), [])

    def _parts(self) -> list[Transcript]:
        return [*self._utterances[: self._count], self.current]


class Stream:
    """One source of audio. Streams share their model, and each may be fed from a thread of its own."""

    def __init__(
        self,
        model: TrainedModel,
        encoder: StreamingEncoder,
        search: LiveSearch,
        options: StreamOptions,
        keep_words: bool,
    ) -> None:
        self._model, self._encoder, self._search, self._keep_words = model, encoder, search, keep_words
        self._states = [state for _, state, _ in self._encoder.first_states(1)]
        self._resampler, self._device = _Resampler(), model.device
        self._frame_seconds = self._model.subsampling * FRAME_SECONDS
        self._pause_frames = max(round(options.pause / self._frame_seconds), 2)

        self._samples: Samples = np.zeros(0, np.float32)  # from the margin before the next chunk on
        self._margin, self._heard = 0, 0  # in frames, and in samples since the start
        self._utterances, self._is_finished = list[Transcript](), False
        # Of the utterance under way, in output frames.
        self._start, self._frames = 0, 0
        self._loudness: Samples = np.zeros(0, np.float32)
        self._current: Callable[[], Transcript] = lambda: _NOTHING
        self._builder, self._so_far = TranscriptBuilder(model), TranscriptSoFar([], 0, self._current)

    def accept(self, samples: Any, sample_rate: float = SAMPLE_RATE) -> TranscriptSoFar:
        """A numpy array or a tensor, of any length. One that is refused leaves the stream as it was."""
        if self._is_finished:
            raise UsageError("This stream is finished. Start another with Recognizer.stream().")
        try:
            piece = self._resampler.convert(samples, sample_rate)
        except Unusable as error:
            raise RecipeError(f"The piece {error.detail}") from None
        first_new = self._begin_piece()
        if self._decode_full_chunks(piece) or self._so_far.ended:
            self._so_far = TranscriptSoFar(self._utterances, first_new, self._current)
        return self._so_far

    def finish(self) -> TranscriptSoFar:
        """The audio has ended, and with it the last utterance."""
        first_new = self._begin_piece()
        if not self._is_finished:
            self._is_finished = True
            self._decode_full_chunks(self._resampler.flush())
            if len(self._samples):
                self._decode_the_rest()
        return TranscriptSoFar(self._utterances, first_new, self._current)

    def _begin_piece(self) -> int:
        if not self._keep_words:
            self._utterances = []
        return len(self._utterances)

    def _decode_full_chunks(self, piece: Samples) -> bool:
        """Whether the piece completed any."""
        self._samples, self._heard = np.concatenate([self._samples, piece]), self._heard + len(piece)
        stride, frames, held = self._encoder.stride_frames, self._encoder.input_frames, len(self._samples)
        while len(self._samples) >= (needed := (self._margin + frames + MARGIN_FRAMES) * FRAME_SAMPLES):
            features = self._features(self._samples[:needed])[:frames]
            self._samples = self._samples[(self._margin + stride - MARGIN_FRAMES) * FRAME_SAMPLES :]
            self._margin = MARGIN_FRAMES
            self._decode_chunk(features)
        return len(self._samples) < held

    def _features(self, samples: Samples) -> Samples:
        (block,) = self._model.front_end.of_audio(lambda first, last: samples[first:last], len(samples))
        return block[self._margin :]

    @torch.inference_mode()
    def _decode_chunk(self, features: Samples) -> None:
        self._hear(self._encode(torch.from_numpy(features)), features[: self._encoder.stride_frames])
        path = self._search.path(has_ended=False)
        if path.frames and self._frames - path.frames[-1] > self._pause_frames:
            self._end_utterance(self._search.path(has_ended=True), self._frames - self._pause_frames // 2)
            path = self._search.path(has_ended=False)
        elif self._frames * self._frame_seconds >= _LONGEST_UTTERANCE_SECONDS:
            self._end_utterance(path, self._widest_gap(path))
            path = self._search.path(has_ended=False)
        self._current = partial(self._builder.build, path, self._loudness, self._heard / SAMPLE_RATE)

    @torch.inference_mode()
    def _decode_the_rest(self) -> None:
        features = self._features(self._samples)
        encoded = torch.cat([self._encode(chunk) for chunk in last_chunks(self._encoder, torch.from_numpy(features))])
        self._hear(encoded[: output_frames(len(features))], features)
        self._keep(self._search.path(has_ended=True), self._loudness)
        self._current = lambda: _NOTHING

    def _encode(self, chunk: Tensor) -> Tensor:
        encoded, *self._states = self._encoder.encode_chunk(chunk[None].to(self._device), *self._states)
        return encoded[0]

    def _hear(self, encoded: Tensor, features: Samples) -> None:
        self._search.advance(encoded)
        self._frames += len(encoded)
        self._loudness = np.concatenate([self._loudness, self._model.front_end.loudness(features)])

    def _widest_gap(self, path: TokenPath) -> int:
        """The frame in its middle. It lies between two words, in the later half of the utterance."""
        spellings, half = spell_words(self._model.tokenizer.surfaces(path.tokens)), self._frames // 2
        ends = [path.frames[each.tokens[-1]] for each in spellings[:-1]]
        gaps = zip([-1, *ends], [path.frames[each.tokens[0]] for each in spellings], strict=False)
        middles = [(after - before, (before + after + 1) // 2) for before, after in gaps]
        return max(((width, frame) for width, frame in middles if frame >= half), default=(0, half))[1]

    def _end_utterance(self, path: TokenPath, frames: int) -> None:
        count = bisect.bisect_left(path.frames, frames)
        own = TokenPath(path.tokens[:count], path.frames[:count], path.log_probs[:count])
        ending, self._loudness = np.split(self._loudness, [frames * self._model.subsampling])
        self._keep(own, ending)
        self._search.forget(frames)
        self._start, self._frames = self._start + frames, self._frames - frames
        self._builder = TranscriptBuilder(self._model, self._start * self._frame_seconds)

    def _keep(self, path: TokenPath, loudness: Samples) -> None:
        """Built anew, so that it does not matter which transcripts were read on the way."""
        builder = TranscriptBuilder(self._model, self._start * self._frame_seconds)
        if (utterance := builder.build(path, loudness, self._heard / SAMPLE_RATE)).words:
            self._utterances.append(utterance)


class _Resampler:
    """From pieces of any form to mono at 16 kHz, with the same result as if they had come in one."""

    def __init__(self) -> None:
        self._rate: float = SAMPLE_RATE
        self._soxr: Any = None
        self._channel_axis: int | None = None

    def convert(self, audio: Any, rate: float) -> Samples:
        samples = as_floats(audio, rate)
        if samples.ndim == 2:
            if self._channel_axis is None:  # once, since a short piece could be read either way
                self._channel_axis = int(samples.shape[1] <= max(len(samples), _MOST_CHANNELS))
            samples = samples.mean(self._channel_axis)
        if rate == self._rate:
            return self._resample(samples)
        rest, self._rate = self.flush(), rate
        self._soxr = None if rate == SAMPLE_RATE else soxr.ResampleStream(rate, SAMPLE_RATE, 1)
        return np.concatenate([rest, self._resample(samples)])

    def flush(self) -> Samples:
        return self._resample(np.zeros(0, np.float32), last=True)

    def _resample(self, samples: Samples, last: bool = False) -> Samples:
        return in_16_bits(self._soxr.resample_chunk(samples, last)) if self._soxr else samples
