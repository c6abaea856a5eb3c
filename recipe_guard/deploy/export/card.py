"""An export's README.md: a model card with a hub's metadata, and with no path, id or transcript of the user's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from recipe_guard.common.budget import Amount
from recipe_guard.common.console import plural
from recipe_guard.common.files import Json, write_bytes
from recipe_guard.common.version import __version__
from recipe_guard.data.layout import DataDir
from recipe_guard.data.ledger import Row, read_ledger
from recipe_guard.data.sources.utterance import MODEL_LABELLED
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.deploy.export.record import ExportRecord
from recipe_guard.deploy.export.sherpa import WAVEFORM_TYPE
from recipe_guard.deploy.leaks import is_as_trained_on
from recipe_guard.experiment.folder import Experiment
from recipe_guard.experiment.published import hub_id
from recipe_guard.scoring.error_rates import ErrorRate

CARD_FILE = "README.md"

_TASK = "automatic-speech-recognition"
_ARCHITECTURES = {"conformer": "Conformer", "zipformer2": "Zipformer", WAVEFORM_TYPE: "wav2vec2-style model"}
_RECIPES = {"zipformer2": "$ICEFALL_ROOT/egs/librispeech/ASR/zipformer"}


@dataclass(frozen=True)
class Score:
    """The checkpoint's, on the whole of a test set."""

    split: str
    head: str
    result: Json  # as in score.json

    @property
    def rate(self) -> ErrorRate:
        return ErrorRate.of(self.result)

    @property
    def name(self) -> str:
        return f"{self.rate.name}, {self.head}"


@dataclass(frozen=True)
class ModelCard:
    model: TrainedModel
    experiment: Experiment
    training_data: DataDir | None

    def write(self, folder: Path, record: ExportRecord, scores: Sequence[Score], sherpa_onnx_lines: str) -> None:
        model, published = self.model, hub_id(self.experiment.root)  # which may be exported as it is
        base = {"hub_id": published} if published else self.experiment.provenance().base or {}
        templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent), trim_blocks=True, keep_trailing_newline=True
        )
        card = templates.get_template("card.md.j2").render(
            metadata=self._metadata(scores) | ({"base_model": base["hub_id"]} if "hub_id" in base else {}),
            architecture=_ARCHITECTURES[model.sherpa_onnx_type],
            recipe=_RECIPES.get(model.sherpa_onnx_type),
            version=__version__,
            heads=model.heads,
            parameters=sum(weight.numel() for weight in model.module.parameters()),
            tokens=len(model.tokenizer),
            trained_on=self._trained_on(),
            trained_from=self._trained_from(base),
            record=record,
            scores=scores,
            cautions=dict.fromkeys(_cautions(scores)),
            sherpa_onnx_lines=sherpa_onnx_lines,
        )
        write_bytes(folder / CARD_FILE, card.encode())

    def _metadata(self, scores: Sequence[Score]) -> Json:
        """A hub shows the results without the card's cautions, so it gets only those that need none."""
        results = [
            {
                "task": {"type": _TASK},
                "dataset": {"type": each.split, "name": each.split},
                "metrics": [{"type": each.rate.metric, "value": each.rate.percent, "name": each.name}],
            }
            for each in scores
            if not any(_cautions([each]))
        ]
        name = _ARCHITECTURES[self.model.sherpa_onnx_type]
        metadata: Json = {"pipeline_tag": _TASK, "tags": ["recipe-guard", "sherpa-onnx", "onnx", *self.model.heads]}
        return metadata | ({"model-index": [{"name": name, "results": results}]} if results else {})

    def _trained_on(self) -> str:
        if (data := self.training_data) and is_as_trained_on(data, self.experiment.root):
            rows = [row for row in read_ledger(data.ledger("train")) if row.status != "rejected"]
            corpora, labelled = {row.corpus for row in rows}, [row for row in rows if MODEL_LABELLED in row.id]
            of_several = f" of {len(corpora)} corpora" if len(corpora) > 1 else ""
            return (
                _amount(rows) + of_several + (f". A model transcribed {_amount(labelled)} of them" if labelled else "")
            )
        count = self.experiment.provenance().utterances
        return f"{plural(count, 'utterance')}, counting any copies at other speeds" if count else "Not recorded"

    def _trained_from(self, base: Json) -> str:
        if not base:
            return "Random weights" if self.experiment.provenance().utterances else "Not recorded"
        name = f"`{base['hub_id']}`" if "hub_id" in base else "An earlier model"
        fingerprint = f", whose weights have the fingerprint `{base['weights']}`" if "weights" in base else ""
        return name + fingerprint + (". Only its encoder was kept" if base.get("new_tokenizer") else "")


def _amount(rows: Sequence[Row]) -> str:
    return str(Amount(len(rows), sum(row.seconds for row in rows)))


def _cautions(scores: Sequence[Score]) -> Iterator[str]:
    for each in scores:
        yield from (f"The scores on `{each.split}` are too good, since {leak}." for leak in each.result["leaks"])
        if not each.result["leaks_checked"]:
            yield "Not all of the training data was at hand, so the model may have heard some of the test audio."
        if each.result["missing"]:
            yield f"The utterances of `{each.split}` that could not be decoded count as deleted."
