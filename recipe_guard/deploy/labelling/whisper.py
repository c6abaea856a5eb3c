"""Whisper as a teacher.

It costs a window of 30 s however little it is given, so utterances share one. Its attention tells whose each word is.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import regex
import torch
from torch import Tensor

from recipe_guard.common.errors import UsageError
from recipe_guard.common.features import SAMPLE_RATE
from recipe_guard.common.files import digest, file_version
from recipe_guard.data.audio.samples import Samples
from recipe_guard.deploy.labelling.teacher import Label
from recipe_guard.deploy.transcript import Transcript, Word, spell_words
from recipe_guard.experiment import published

_WINDOW_SAMPLES = 30 * SAMPLE_RATE
_GAP_SAMPLES = round(0.3 * SAMPLE_RATE)  # of silence, after each utterance
_FRAME_SECONDS = 0.02  # of the encoder's output
_FRAMES_FOR_A_LANGUAGE = 128
_LIKELY_LANGUAGE = 0.5
_LOOP_TOKENS = 48
_PEAK = 0.5
_WRITTEN_FOR_A_WORD = regex.compile(r"[\d%&\p{Sc}]")


@dataclass(frozen=True)
class _Window:
    utterances: list[Samples]

    @property
    def samples(self) -> Samples:
        """Each utterance at the same level, since Whisper passes over one that is far quieter than the rest."""
        levelled = (each * (_PEAK / max(np.abs(each).max(), 1e-5)) for each in self.utterances)
        return np.concatenate([np.pad(each, (0, _GAP_SAMPLES)) for each in levelled])

    @property
    def edges(self) -> Samples:
        """In seconds: its start, and the middle of each gap."""
        ends = np.cumsum([len(each) + _GAP_SAMPLES for each in self.utterances]) - _GAP_SAMPLES // 2
        return (np.array([0, *ends]) / SAMPLE_RATE).astype(np.float32)


def _fill_windows(utterances: Sequence[Samples]) -> Iterator[_Window]:
    held, room = list[Samples](), _WINDOW_SAMPLES
    for samples in utterances:
        if held and len(samples) > room:
            yield _Window(held)
            held, room = [], _WINDOW_SAMPLES
        held.append(samples)
        room -= len(samples) + _GAP_SAMPLES
    yield _Window(held)


@dataclass
class _Hypothesis:
    language: str
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    attention: list[Samples] = field(default_factory=list)  # of each token, over the frames
    has_ended: bool = False

    @property
    def is_going(self) -> bool:
        """Not once it has fallen into a loop."""
        tail, periods = self.tokens[-_LOOP_TOKENS:], range(1, _LOOP_TOKENS // 2)
        is_looping = len(tail) == _LOOP_TOKENS and any(tail[period:] == tail[:-period] for period in periods)
        return not self.has_ended and not is_looping


class WhisperTeacher:
    def __init__(self, folder: Path, language: str | None, spells_numbers: bool) -> None:
        """With `spells_numbers` it may write no digit, and so writes a number as it was spoken."""
        transformers, name = published.import_transformers("Whisper"), published.name_of(folder)
        config = transformers.AutoConfig.for_model(**published.shape_of(published.config_of(folder)))
        self._model, _ = published.load_pretrained("AutoModelForSpeechSeq2Seq", folder, config)
        if torch.cuda.is_available():
            self._model.to("cuda", torch.float16)
        self._extract_features = transformers.WhisperFeatureExtractor(feature_size=config.num_mel_bins)
        self._new_cache = lambda: transformers.EncoderDecoderCache(*(transformers.DynamicCache() for _ in range(2)))
        self._tokenizer = transformers.WhisperTokenizer.from_pretrained(folder, local_files_only=True)
        self._ids: dict[str, int] = self._tokenizer.get_vocab()
        if "<|notimestamps|>" not in self._ids:
            raise UsageError(f"{name} has no tokenizer. Copy tokenizer.json from the Whisper that it was trained from.")
        self._end = self._ids["<|endoftext|>"]  # the tokens of text come before it

        generation = published.config_of(folder, "generation_config.json")
        self._languages = self._candidates(language, generation.get("is_multilingual", True), name)
        pieces = self._tokenizer.batch_decode([[token] for token in range(self._end)]) if spells_numbers else []
        self._numerals = [token for token, piece in enumerate(pieces) if _WRITTEN_FOR_A_WORD.search(piece)]
        self._annotations = [token for token in generation.get("suppress_tokens") or () if token < self._end]
        layers, heads = config.decoder_layers, config.decoder_attention_heads
        named = generation.get("alignment_heads") or ()
        upper_half = list(itertools.product(range(layers // 2, layers), range(heads)))
        # A distilled model may still name the heads of the larger one.
        self._aligning_heads = named if named and max(named)[0] < layers else upper_half
        self.fingerprint = digest(list(map(file_version, published.weight_files(folder))), language, spells_numbers)

    def _candidates(self, language: str | None, is_multilingual: bool, name: str) -> list[str]:
        """The languages to choose from. Empty for a model of English alone, which is not told its language."""
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        known = [code for code in LANGUAGES if f"<|{code}|>" in self._ids] if is_multilingual else []
        if language and language not in (known or ["en"]):
            raise UsageError(f"{name} has no --language {language}. It has {', '.join(sorted(known or ['en']))}.")
        return [language] if language and known else known

    def label(self, utterances: Sequence[Samples]) -> list[Label]:
        """In a shared window, Whisper may pass over a speaker or translate one. Such an utterance is heard again."""
        windows = list(_fill_windows(utterances))
        heard = self._hear(windows)
        doubtful = [number for number, (_, is_doubtful) in enumerate(heard) if is_doubtful]
        for first in range(0, len(doubtful), len(windows)):  # in no more memory than before
            numbers = doubtful[first : first + len(windows)]
            for number, alone in zip(numbers, self._hear([_Window([utterances[n]]) for n in numbers]), strict=True):
                heard[number] = alone
        return [label for label, _ in heard]

    @torch.inference_mode()
    def _hear(self, windows: Sequence[_Window]) -> list[tuple[Label, bool]]:
        """Each utterance's label, and whether it may have suffered from the others in its window."""
        self._model.set_attn_implementation("sdpa")
        encoded = torch.cat([self._encode(window) for window in windows])
        self._model.set_attn_implementation("eager")  # the only one that shows its weights
        own_languages, heard = self._languages_of_utterances(windows, encoded), []
        for window, hypothesis in zip(windows, self._search(encoded), strict=True):
            for samples, transcript in zip(window.utterances, self._share_out(hypothesis, window.edges), strict=True):
                label, (language, probability) = Label.of(transcript, samples, hypothesis.language), next(own_languages)
                is_stray = language != label.language and probability > _LIKELY_LANGUAGE
                heard.append((label, len(window.utterances) > 1 and (label.lacks_words or is_stray)))
        return heard

    def _encode(self, window: _Window) -> Tensor:
        features = self._extract_features(window.samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        return self._model.get_encoder()(features.input_features.to(self._model.device, self._model.dtype))[0]

    def _search(self, encoded: Tensor) -> list[_Hypothesis]:
        """Greedy. A row leaves the batch when it ends."""
        cache = self._new_cache()
        languages = [language for language, _ in self._detect_languages(encoded, cache)]
        hypotheses = list(map(_Hypothesis, languages))
        told = [[language, "transcribe"] if self._languages else [] for language in languages]
        prompts = self._as_tokens([[*own, "notimestamps"] for own in told])
        going, tokens = hypotheses, prompts
        for _ in range(self._model.config.max_target_positions - prompts.shape[1] - 1):
            step = self._step(encoded, tokens, cache)
            logits = step.logits[:, -1, : self._end + 1].float()
            logits[:, self._numerals] = -math.inf
            # Its wish to write [Music] or the like still counts against the word that it writes instead.
            log_probs = logits.log_softmax(1)
            log_probs[:, self._annotations] = -math.inf
            if log_probs.isnan().any():
                raise FloatingPointError("Whisper's output is not finite")
            best = log_probs.max(1)
            heads = [step.cross_attentions[layer][:, head, -1] for layer, head in self._aligning_heads]
            attention = torch.stack(heads).float().mean(0).cpu().numpy()
            for each, token, log_prob, weights in zip(
                going, best.indices.tolist(), best.values.tolist(), attention, strict=True
            ):
                each.has_ended = token == self._end
                if not each.has_ended:
                    each.tokens.append(token)
                    each.log_probs.append(log_prob)
                    each.attention.append(weights)
            if not (rows := [row for row, each in enumerate(going) if each.is_going]):
                break
            if len(rows) < len(going):
                going, encoded = [going[row] for row in rows], encoded[rows]
                cache.batch_select_indices(torch.tensor(rows, device=encoded.device))
            tokens = best.indices[rows, None]
        return hypotheses

    def _languages_of_utterances(self, windows: Sequence[_Window], encoded: Tensor) -> Iterator[tuple[str, float]]:
        """A rough guess for each, from some of its own frames."""
        samples = [
            frames[np.linspace(start, end, _FRAMES_FOR_A_LANGUAGE, endpoint=False).astype(int).tolist()]
            for window, frames in zip(windows, encoded, strict=True)
            for start, end in itertools.pairwise(np.minimum(window.edges / _FRAME_SECONDS, len(frames)))
        ]
        return iter(self._detect_languages(torch.stack(samples), self._new_cache()))

    def _detect_languages(self, encoded: Tensor, cache: Any) -> list[tuple[str, float]]:
        """The decoder's first step gives each row's likeliest language, with its probability."""
        logits = self._step(encoded, self._as_tokens([["startoftranscript"]] * len(encoded)), cache).logits
        candidates = self._languages or ["en"]
        best = logits[:, -1, self._as_tokens([candidates])[0]].float().softmax(1).max(1)
        return list(zip([candidates[index] for index in best.indices.tolist()], best.values.tolist(), strict=True))

    def _step(self, encoded: Tensor, tokens: Tensor, cache: Any) -> Any:
        # By position, since the cache's keyword depends on the version of transformers.
        return self._model(None, None, tokens, None, (encoded,), cache, use_cache=True, output_attentions=True)

    def _as_tokens(self, names: Sequence[Sequence[str]]) -> Tensor:
        return torch.tensor([[self._ids[f"<|{name}|>"] for name in row] for row in names], device=self._model.device)

    def _share_out(self, hypothesis: _Hypothesis, edges: Samples) -> list[Transcript]:
        """Among the utterances of its window."""
        surfaces, times = self._surfaces(hypothesis.tokens), _times_of_tokens(hypothesis.attention, edges[-1])
        texts, words = ["" for _ in edges[1:]], [list[Word]() for _ in edges[1:]]
        number = 0
        for spelling in spell_words(surfaces):
            # Punctuation is a guess, and lies anywhere in a pause.
            if spoken := [token for token in spelling.tokens if any(map(str.isalnum, surfaces[token]))]:
                number = int(np.searchsorted(edges, times[spoken].mean())) - 1
                start, end = (times[[spoken[0], spoken[-1]]] - edges[number]).tolist()
                confidence = math.exp(sum(hypothesis.log_probs[token] for token in spoken))
                words[number].append(Word(spelling.text.strip(), start, end, confidence))
            texts[number] += spelling.text
        if not hypothesis.has_ended:  # it was stopped, so none of its words counts
            words = [[] for _ in words]
        return list(map(Transcript, map(str.strip, texts), words))

    def _surfaces(self, tokens: Sequence[int]) -> list[str]:
        """What each token adds to the text. Of tokens that spell a character in bytes, the last has it."""
        from tokenizers.decoders import DecodeStream

        stream, tokenizer = DecodeStream(skip_special_tokens=False), self._tokenizer.backend_tokenizer
        return [stream.step(tokenizer, token) or "" for token in tokens]


def _times_of_tokens(attention: Sequence[Samples], seconds: float) -> Samples:
    """The moments, never going back, that the tokens attend to most."""
    count, totals = max(int(seconds / _FRAME_SECONDS), 1), list[Samples]()
    for weights in attention:
        totals.append(weights[:count] + (np.maximum.accumulate(totals[-1]) if totals else 0))
    frames = [count - 1]
    for total in reversed(totals):
        frames.append(int(total[: frames[-1] + 1].argmax()))
    return (np.array(frames[:0:-1], np.float32) + 0.5) * _FRAME_SECONDS
