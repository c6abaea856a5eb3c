"""From any number of recordings, of any length, to their transcripts."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import cast, overload

import numpy as np
import torch
from torch import Tensor

from recipe_guard.common.console import progress
from recipe_guard.common.errors import RecipeError, UsageError, first_line
from recipe_guard.common.faults import Unusable
from recipe_guard.common.features import FRAME_SECONDS, SAMPLE_RATE, num_frames
from recipe_guard.data.audio.samples import Samples
from recipe_guard.data.audio.waveform import Audio, Waveform, is_file_content, open_waveform
from recipe_guard.decode.chunks import JoinedPath
from recipe_guard.decode.decoder import Decoder, Hypothesis
from recipe_guard.decode.guidance import Guidance
from recipe_guard.decode.live_search import live_search
from recipe_guard.decode.options import GUIDED_METHODS, METHODS, GuidanceOptions, ModelOptions, SearchOptions
from recipe_guard.decode.streaming import StreamingEncoder
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.deploy.loading import load_model
from recipe_guard.deploy.options import StreamOptions
from recipe_guard.deploy.stream import Stream
from recipe_guard.deploy.transcript import Transcript, TranscriptBuilder
from recipe_guard.loading.buckets import longest_first
from recipe_guard.runtime.failures import describe, in_halves

StrPath = str | os.PathLike[str]
_BATCHES_READ_AHEAD = 6  # so that chunks of like length can share a batch
_SECONDS_WORTH_A_BAR = 600


class Recognizer:
    """The model of an experiment or an export, of any kind.

    The keywords are the options of `recipe-guard transcribe`. `device` is by default the first GPU, if there is one.
    `hotwords` is a file, or a list of its lines.
    """

    def __init__(
        self,
        exp_dir: StrPath,
        *,
        decoding_method: str | None = None,
        beam_size: int | None = None,
        lm: StrPath | None = None,
        lm_order: int = GuidanceOptions.lm_order,
        ngram_lm_scale: float | None = None,
        word_bonus: float | None = None,
        blank_penalty: float | None = None,
        ilme_scale: float | None = None,
        hotwords: StrPath | Iterable[str] | None = None,
        context_score: float = GuidanceOptions.context_score,
        epoch: int | None = None,
        avg: int | None = None,
        device: str | torch.device | None = None,
        bpe_model: StrPath | None = None,
        icefall_recipe: StrPath | None = None,
    ) -> None:
        if decoding_method not in (None, *METHODS):
            raise UsageError(f"Invalid value for decoding_method: it must be one of {', '.join(METHODS)}.")
        phrases = Path(hotwords) if isinstance(hotwords, str | os.PathLike) else tuple(hotwords or ())
        source = lm if lm is None or isinstance(lm, str) else Path(lm)
        weights = ngram_lm_scale, word_bonus, blank_penalty, ilme_scale
        guiding = GuidanceOptions(source, lm_order, *weights, phrases, context_score)
        search = SearchOptions(beam_size=beam_size)
        paths = (Path(path) if path else None for path in (bpe_model, icefall_recipe))
        model = load_model(Path(exp_dir), ModelOptions(epoch, avg, *paths))
        if device is None:
            model.move_to_device()
        else:
            model.module.to(_usable(device))
        guidance = Guidance.load(guiding, model.tokenizer, Path(exp_dir))
        self._transcriber = Transcriber(Decoder(model, search, guidance), decoding_method)

    @overload
    def transcribe(self, audio: Audio, sample_rate: float = ...) -> Transcript: ...  # type: ignore[overload-overlap]

    @overload
    def transcribe(self, audio: Iterable[Audio], sample_rate: float = ...) -> list[Transcript]: ...

    def transcribe(
        self, audio: Audio | Iterable[Audio], sample_rate: float = SAMPLE_RATE
    ) -> Transcript | list[Transcript]:
        """A file, or an array of samples, gives a transcript. A list of them gives a list, and is decoded in batches.

        A file is a path, its bytes, or opened. `sample_rate` is that of the arrays.
        Audio that cannot be used raises a `RecipeError` that names it.
        """
        if isinstance(audio, str) or is_file_content(audio) or hasattr(audio, "shape") or not np.iterable(audio):
            return self.transcribe([cast(Audio, audio)], sample_rate)[0]
        transcripts = []
        for result in self._transcriber.transcribe(cast(Iterable[Audio], audio), sample_rate):
            if isinstance(result, RecipeError):
                raise result
            transcripts.append(result)
        return transcripts

    def stream(self, *, pause: float = StreamOptions.pause, keep_words: bool = True) -> Stream:
        """For audio that comes in pieces. The model must be causal.

        Without `keep_words`, a transcript so far leaves out the utterances that an earlier one had as `ended`.
        """
        return self._transcriber.stream(StreamOptions(pause), keep_words)


def _usable(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # the second, from a torch that was built without CUDA
        raise UsageError(f"Invalid value for device: {first_line(error)}") from None


def read_chunks(model: TrainedModel, waveform: Waveform, loudness: list[Samples]) -> Iterator[Tensor]:
    """The features of each chunk. Meanwhile `loudness` gains that of every input frame, in blocks."""

    def blocks() -> Iterator[Samples]:
        for block in model.front_end.of_audio(waveform.read, waveform.samples):
            loudness.append(model.front_end.loudness(block))
            yield block

    chunks, count = model.chunking.cut(blocks()), len(model.chunking.starts(num_frames(waveform.seconds)))
    return map(
        torch.from_numpy, progress(chunks, "Chunks", count) if waveform.seconds > _SECONDS_WORTH_A_BAR else chunks
    )


@dataclass
class _Recording:
    name: str
    tokens: JoinedPath
    seconds: float = 0.0
    loudness: list[Samples] = field(default_factory=list)
    streamed: Transcript | None = None  # in place of those two
    error: RecipeError | None = None


class Transcriber:
    def __init__(self, decoder: Decoder, method: str | None) -> None:
        methods = decoder.methods([method] if method else [])
        self._decoder, self._method = decoder, next(filter(GUIDED_METHODS.__contains__, methods), methods[0])

    def stream(self, options: StreamOptions, keep_words: bool = True) -> Stream:
        encoder, search = self._stream_encoder, live_search(self._decoder, self._method)
        return Stream(self._decoder.model, encoder, search, options, keep_words)

    @cached_property
    def _stream_encoder(self) -> StreamingEncoder:
        if not self._decoder.streaming:
            raise UsageError(
                "This model cannot stream, since it does not work in chunks. To train one that does, end run.sh's "
                "command with `-- --causal true`. That suits both the Conformer and icefall's Zipformer."
            )
        from recipe_guard.deploy.export.graphs import fastest_for_streams  # which files need not wait for

        return fastest_for_streams(self._decoder.model, self._decoder.streaming)

    def transcribe(
        self, audio: Iterable[Audio], sample_rate: float = SAMPLE_RATE
    ) -> Iterator[Transcript | RecipeError]:
        """In order, each as soon as it is known. A recording that fails costs only itself."""
        read, waiting, frames = deque[_Recording](), list[tuple[_Recording, Tensor]](), 0
        for number, each in enumerate(audio):
            name = os.fspath(each) if isinstance(each, str | os.PathLike) else f"Audio {number}"
            recording = _Recording(name, JoinedPath(self._decoder.model.chunking))
            for chunk in self._read(recording, each, sample_rate):
                waiting.append((recording, chunk))
                frames += len(chunk)
                if frames * FRAME_SECONDS >= _BATCHES_READ_AHEAD * self._decoder.options.batch_seconds:
                    self._decode(waiting)
                    waiting, frames = [], 0
                    while read:
                        yield self._finish(read.popleft())
            read.append(recording)
        self._decode(waiting)
        yield from map(self._finish, read)

    def _read(self, recording: _Recording, audio: Audio, sample_rate: float) -> Iterator[Tensor]:
        try:
            with open_waveform(audio, sample_rate) as waveform:
                recording.seconds, model = waveform.seconds, self._decoder.model
                if self._decoder.streaming and num_frames(waveform.seconds) > model.chunking.frames:
                    recording.streamed = self._as_a_stream(waveform)
                elif waveform.samples:
                    yield from read_chunks(model, waveform, recording.loudness)
        except Unusable as error:
            recording.error = RecipeError(f"{recording.name} {error.detail}")

    def _as_a_stream(self, waveform: Waveform) -> Transcript:
        """A causal model needs no overlapping chunks, which would give other words than its stream."""
        stream, pieces, seconds = self.stream(StreamOptions()), waveform.pieces(), math.ceil(waveform.seconds)
        for piece in progress(pieces, "Seconds", seconds) if seconds > _SECONDS_WORTH_A_BAR else pieces:
            stream.accept(piece)
        return Transcript((whole := stream.finish()).text, whole.words)

    @torch.inference_mode()
    def _decode(self, waiting: Sequence[tuple[_Recording, Tensor]]) -> None:
        def recognize(rows: Sequence[int]) -> list[Hypothesis]:
            return self._decoder.recognize([waiting[row][1] for row in rows], self._method)

        found: dict[int, Hypothesis] = {}
        seconds = [len(chunk) * FRAME_SECONDS for _, chunk in waiting]
        for batch in longest_first(range(len(waiting)), seconds, self._decoder.options.batch_seconds):
            for rows, outcome in in_halves(recognize, batch):
                if isinstance(outcome, Exception):
                    recording = waiting[rows[0]][0]
                    reason = outcome if isinstance(outcome, RecipeError) else describe(outcome)
                    recording.error = RecipeError(f"{recording.name} cannot be decoded: {reason}.")
                else:
                    found.update(zip(rows, outcome, strict=True))
        for row, (recording, _) in enumerate(waiting):
            if not recording.error:
                recording.tokens.add(found[row].path)

    def _finish(self, recording: _Recording) -> Transcript | RecipeError:
        if result := recording.error or recording.streamed:
            return result
        loudness = np.concatenate([np.zeros(0, np.float32), *recording.loudness])
        return TranscriptBuilder(self._decoder.model).build(recording.tokens.path, loudness, recording.seconds)
