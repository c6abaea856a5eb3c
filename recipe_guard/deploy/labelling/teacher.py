"""What `label` asks of a teacher, and how a model of ours answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.features import SAMPLE_RATE
from recipe_guard.common.files import digest
from recipe_guard.data.audio.samples import Samples
from recipe_guard.decode.decoder import Decoder
from recipe_guard.decode.options import SearchOptions
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.deploy.recognizer import Transcriber
from recipe_guard.deploy.transcript import Transcript

_LONGEST_WORDLESS_SECONDS = 2.0  # an utterance has no pause of even 1 s


@dataclass(frozen=True, slots=True)
class Label:
    text: str
    confidence: float  # the mean probability of its words
    wordless_seconds: float  # the longest stretch without one
    language: str = ""

    @classmethod
    def of(cls, transcript: Transcript, samples: Samples, language: str = "") -> "Label":
        words = transcript.words
        ends = [0.0, *(word.end for word in words)]
        starts = [*(word.start for word in words), len(samples) / SAMPLE_RATE]
        wordless = max(start - end for end, start in zip(ends, starts, strict=True))
        confidence = fmean(word.confidence for word in words) if words else 0.0
        return cls(transcript.text, round(confidence, 3), round(wordless, 2), language)

    @property
    def lacks_words(self) -> bool:
        return not self.confidence or self.wordless_seconds > _LONGEST_WORDLESS_SECONDS


class Teacher(Protocol):
    fingerprint: str  # of all that can change its labels

    def label(self, utterances: Sequence[Samples]) -> list[Label]: ...


class TrainedTeacher:
    def __init__(self, model: TrainedModel) -> None:
        model.move_to_device()
        decoder = Decoder(model, SearchOptions())
        self._transcriber = Transcriber(decoder, model.aligning_search)
        self.fingerprint = digest(decoder.fingerprint, [path.resolve() for path in model.checkpoints])

    def label(self, utterances: Sequence[Samples]) -> list[Label]:
        labels = []
        for samples, transcript in zip(utterances, self._transcriber.transcribe(utterances), strict=True):
            if isinstance(transcript, RecipeError):
                raise transcript
            labels.append(Label.of(transcript, samples))
        return labels
