"""An export as a trained model. onnxruntime runs its graphs, so it needs no experiment and none of the model's code."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.feasibility import WAV2VEC2_SHORTEST_FRAMES, WAV2VEC2_SUBSAMPLING
from recipe_guard.common.files import file_digest
from recipe_guard.decode.front_end import WaveformFrontEnd
from recipe_guard.decode.options import ModelOptions
from recipe_guard.decode.streaming import StreamingEncoder, encode_in_chunks
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.deploy.export.record import ExportRecord
from recipe_guard.deploy.export.sherpa import VOCABULARY_FILE, WAVEFORM_TYPE, WEIGHTS_SUFFIX, Variant, read_vocabulary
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
    causal_encoder: StreamingEncoder | None = None

    cpu_batch_seconds = 12.0  # as for the widest encoder that it may hold

    @classmethod
    def is_in(cls, folder: Path) -> bool:
        return Experiment(folder).is_export()

    @classmethod
    def load(cls, folder: Path, options: ModelOptions) -> "ExportedModel":
        import onnx  # which an experiment need not wait for

        from recipe_guard.deploy.export.onnx_parts import ExportedStream, ExportedTransducer, Session, take_last_layer

        if (options.epoch, options.avg) != (None, None):
            raise UsageError(f"{folder} is an export, which has one set of weights. Leave out --epoch and --avg.")
        record = ExportRecord.read(folder)
        if record.problems:
            raise RecipeError(f"{folder} is an export that failed its check. {record.problems[0]}")
        tokenizer, paths = _load_tokenizer(folder, record, options.bpe_model), _graphs_by_head(folder, record)
        heads, files = nn.ModuleDict(), [path for own in paths.values() for path in own]
        described = heads, tokenizer, tuple(paths), files, record.longest_seconds
        if record.model_type == WAVEFORM_TYPE:
            return _OfWaveforms(*described, Session(paths["ctc"][0]))
        if "ctc" in paths:
            heads["ctc"] = take_last_layer(encoder := onnx.load(paths["ctc"][0]))
        if "transducer" in paths:
            encoder, decoder, joiner = map(onnx.load, paths["transducer"])
            heads["transducer"] = ExportedTransducer(take_last_layer(encoder), decoder, take_last_layer(joiner))
        stream = ExportedStream(encoder, record.streaming) if record.streaming else None
        return cls(*described, stream or Session(encoder), stream)

    def move_to_device(self, rank: int = 0) -> None:
        """The encoder runs on the CPU, so the heads stay there."""

    def forward_encoder(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if self.causal_encoder:
            return encode_in_chunks(self.causal_encoder, features, lengths)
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
        """Its sizes were chosen when it was exported."""
        return self.causal_encoder


class _OfWaveforms(ExportedModel):
    """Its graph takes one utterance at a time. It has only the CTC head, which stays in the graph."""

    front_end = WaveformFrontEnd()
    subsampling, shortest_frames = WAV2VEC2_SUBSAMPLING, WAV2VEC2_SHORTEST_FRAMES

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def forward_encoder(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        waveforms = (rows[:length].reshape(1, -1) for rows, length in zip(features, lengths.tolist(), strict=True))
        log_probs = [torch.from_numpy(self.encoder.run(samples)[0][0]) for samples in waveforms]
        return pad_sequence(log_probs, batch_first=True), torch.tensor(list(map(len, log_probs)))

    def ctc_log_probs(self, encoded: Tensor) -> Tensor:
        return encoded


def _graphs_by_head(folder: Path, record: ExportRecord) -> dict[str, list[Path]]:
    """A folder may have been handed over with only one head."""
    names = {head: list(Variant(head, "float32").files.values()) for head in ("transducer", "ctc")}
    exported = {head: own for head, own in names.items() if own[0] in record.files}
    present = {head: own for head, own in exported.items() if (folder / own[0]).exists()}
    _as_exported(folder, record, [name for name in record.files if name.endswith(WEIGHTS_SUFFIX)])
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
