"""An export as a trained model. onnxruntime runs its graphs, so it needs no experiment and none of the model's code."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

import torch
from torch import Tensor, nn

from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.files import file_digest
from recipe_guard.decode.options import ModelOptions
from recipe_guard.decode.streaming import StreamingEncoder, encode_in_chunks
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.deploy.export.record import ExportRecord
from recipe_guard.deploy.export.sherpa import VOCABULARY_FILE, Variant, read_vocabulary
from recipe_guard.experiment.folder import Experiment
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.models.transducer import TransducerHead

if TYPE_CHECKING:
    from recipe_guard.deploy.export.onnx_parts import Session


@dataclass
class ExportedModel(TrainedModel):
    """Each head's graph has the whole encoder. One copy is run, and each graph's last layer becomes its head."""

    module: nn.ModuleDict  # the heads
    encoder: "Session"
    chunk_sizes: dict[str, int] | None  # of a causal model

    cpu_batch_seconds = 12.0  # as for the widest encoder that it may hold

    @classmethod
    def is_in(cls, folder: Path) -> bool:
        return Experiment(folder).is_export()

    @classmethod
    def load(cls, folder: Path, options: ModelOptions) -> Self:
        import onnx  # which an experiment need not wait for

        from recipe_guard.deploy.export.onnx_parts import ExportedTransducer, Session, take_last_layer

        if (options.epoch, options.avg) != (None, None):
            raise UsageError(f"{folder} is an export, which has one set of weights. Leave out --epoch and --avg.")
        record = ExportRecord.read(folder)
        if record.problems:
            raise RecipeError(f"{folder} is an export that failed its check. {record.problems[0]}")
        tokenizer, paths = _load_tokenizer(folder, record, options.bpe_model), _graphs_by_head(folder, record)
        heads = nn.ModuleDict()
        if "ctc" in paths:
            heads["ctc"] = take_last_layer(encoder := onnx.load(paths["ctc"][0]))
        if "transducer" in paths:
            encoder, decoder, joiner = map(onnx.load, paths["transducer"])
            heads["transducer"] = ExportedTransducer(take_last_layer(encoder), decoder, take_last_layer(joiner))
        files = [path for own in paths.values() for path in own]
        return cls(
            heads.eval(), tokenizer, tuple(paths), files, record.longest_seconds, Session(encoder), record.streaming
        )

    def move_to_device(self, rank: int = 0) -> None:
        """The encoder runs on the CPU, so the heads stay there."""

    def forward_encoder(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if streaming := self.streaming(None, None):
            return encode_in_chunks(streaming, features, lengths)
        encoded, encoded_lengths = map(torch.from_numpy, self.encoder.run(features, lengths))
        return encoded.to(features.device), encoded_lengths

    def ctc_log_probs(self, encoded: Tensor) -> Tensor:
        return self.module["ctc"](encoded).log_softmax(-1)

    @property
    def transducer(self) -> TransducerHead:
        return cast(TransducerHead, self.module["transducer"])

    @property
    def sherpa_onnx_type(self) -> str:
        raise UsageError(f"{self.checkpoints[0].parent} is an export already. Name an experiment with --exp-dir.")

    def streaming(self, chunk_size: int | None, left_context_frames: int | None) -> StreamingEncoder | None:
        from recipe_guard.deploy.export.onnx_parts import ExportedStream

        if not (sizes := self.chunk_sizes):
            return None
        if chunk_size not in (None, sizes["chunk_size"]) or left_context_frames not in (
            None,
            sizes["left_context_frames"],
        ):
            raise UsageError(
                f"This export has --chunk-size {sizes['chunk_size']} and --left-context-frames "
                f"{sizes['left_context_frames']}. For other sizes, export its experiment again."
            )
        return ExportedStream(self.encoder, sizes)


def _graphs_by_head(folder: Path, record: ExportRecord) -> dict[str, list[Path]]:
    """A folder may have been handed over with only one head."""
    names = {head: list(Variant(head, "float32").files.values()) for head in ("transducer", "ctc")}
    exported = {head: own for head, own in names.items() if own[0] in record.files}
    present = {head: own for head, own in exported.items() if (folder / own[0]).exists()}
    return {head: _as_exported(folder, record, own) for head, own in (present or exported).items()}


def _load_tokenizer(folder: Path, record: ExportRecord, named: Path | None) -> Tokenizer:
    if (name := Experiment(folder).bpe_model.name) in record.files:
        tokenizer = Tokenizer.load(*_as_exported(folder, record, [name]))
    else:  # release 0.1.0 wrote none
        tokenizer = read_vocabulary(*_as_exported(folder, record, [VOCABULARY_FILE]))
    if named and Tokenizer.load(named).pieces != tokenizer.pieces:
        raise RecipeError(f"{folder} was trained with another tokenizer than {named}.")
    return tokenizer


def _as_exported(folder: Path, record: ExportRecord, names: Sequence[str]) -> list[Path]:
    """A copy that broke off, or a file of another model, might load and give wrong words."""
    for name in names:
        if not (path := folder / name).is_file():
            raise RecipeError(f"{folder} is an export that lacks {name}. Copy the whole folder.")
        if file_digest(path) != (listed := record.files[name])["digest"]:
            raise RecipeError(
                f"{path} is not the file that was exported: it has {path.stat().st_size:,} bytes, against "
                f"{listed['bytes']:,}, and another digest. Copy or download the folder again."
            )
    return [folder / name for name in names]
