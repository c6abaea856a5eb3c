"""`export.json`: what was exported, how it compares with the checkpoint, and whether that is good enough."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import Json, read_json, write_json
from recipe_guard.experiment.folder import EXPORT_RECORD

RECORD_FILE = EXPORT_RECORD
CHECK_FILE = "export_check.json"  # in EXP: the last record in full, with the ids and the words of utterances
USUAL_FOLDER = "export"  # in EXP

_FEWEST_TO_FAIL = 3  # differing utterances: rounding alone can tip a close call or two


def failed_folders(export: Path) -> tuple[Path, Path]:
    """A failed export has transcripts, so it lies beside the folder to hand over. Release 0.1.0 put it inside."""
    return Path(f"{export.resolve()}-failed"), export / "failed"


@dataclass(frozen=True)
class Difference:
    id: str
    reference: str
    checkpoint: str
    sherpa_onnx: str


@dataclass(frozen=True)
class Comparison:
    """One variant on one test set. Rates are percentages of the metric's units."""

    split: str
    head: str
    precision: str
    metric: str
    utterances: int
    equal: int
    checkpoint_error_rate: float
    sherpa_onnx_error_rate: float
    checkpoint_units: int  # that the checkpoint recognised
    changed: float  # sherpa-onnx's error rate, with the checkpoint's hypotheses as the references
    audio_seconds: float
    sherpa_onnx_seconds: float
    differing: list[Difference]

    @property
    def name(self) -> str:
        return f"{self.split}, {self.head}, {self.precision}"

    @property
    def speed(self) -> float:
        return self.audio_seconds / max(self.sherpa_onnx_seconds, 1e-6)

    @property
    def headline(self) -> str:
        return (
            f"{self.name}: {self.equal:,} of {self.utterances:,} utterances equal, %{self.metric.upper()} "
            f"{self.sherpa_onnx_error_rate:.2f} against the checkpoint's {self.checkpoint_error_rate:.2f}, "
            f"{self.speed:,.0f} times real time"
        )

    def problem(self, tolerance: float) -> str | None:
        if self.utterances - self.equal < min(_FEWEST_TO_FAIL, self.utterances):
            return None
        # Quantisation is bound to change close calls, so it is judged by what they cost.
        if self.precision == "int8":
            excess = round(self.sherpa_onnx_error_rate - self.checkpoint_error_rate, 4)
            what = f"the {self.metric.upper()} is {excess:.2f} points above the checkpoint's"
        else:
            excess, units = self.changed, "characters" if self.metric == "cer" else "words"
            what = f"sherpa-onnx changes {excess:.2f}% of the checkpoint's {units}"
        return f"{self.name}: {what} (the limit is {tolerance:g})." if excess > tolerance else None


@dataclass
class ExportRecord:
    checkpoints: list[str]
    streaming: Json | None  # chunk_size and left_context_frames
    tolerance: float
    num_threads: int
    versions: dict[str, str]
    files: dict[str, Json]  # the size and the digest of each
    # Release 0.1.0 has none of these three.
    model_type: str = ""  # as sherpa-onnx calls the encoder
    longest_seconds: float = 0.0  # of a training utterance
    training_data: str = ""  # its fingerprint, if it was at hand
    problems: list[str] = field(default_factory=list)
    not_compared: dict[str, dict[str, str]] = field(default_factory=dict)  # why, by split and id
    comparisons: list[Comparison] = field(default_factory=list)

    @property
    def status(self) -> Literal["proven", "unproven", "failed"]:
        """To agree on silence proves nothing, so each head must have recognised something."""
        heads = {each.head for each in self.comparisons}
        has_words = {each.head for each in self.comparisons if each.checkpoint_units}
        return "failed" if self.problems else "proven" if heads and heads == has_words else "unproven"

    def cautions(self) -> Iterator[str]:
        for split, reasons in self.not_compared.items():
            name, reason = next(iter(reasons.items()))
            yield f"The export was not compared on {len(reasons):,} of {split}'s utterances. {name} {reason}"
        if self.status == "unproven":
            why = "the checkpoint recognised no word" if self.comparisons else "there was no test audio"
            yield f"The export loads in sherpa-onnx, but is not proven: {why}."

    def without_utterances(self) -> "ExportRecord":
        """For a folder that will be handed over."""
        return replace(self, not_compared={}, comparisons=[replace(each, differing=[]) for each in self.comparisons])

    def write(self, folder: Path, name: str = RECORD_FILE) -> None:
        write_json(folder / name, {"status": self.status} | asdict(self))

    @classmethod
    def read(cls, folder: Path, name: str = RECORD_FILE) -> "ExportRecord":
        stored = read_json(folder / name)
        try:
            del stored["status"]
            stored["comparisons"] = [
                Comparison(**each | {"differing": [Difference(**one) for one in each["differing"]]})
                for each in stored["comparisons"]
            ]
            return cls(**stored)
        except (KeyError, TypeError) as error:
            raise RecipeError(f"{folder / name} is not as `recipe-guard export` writes it ({error!r}).") from None
