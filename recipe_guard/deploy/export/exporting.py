"""`recipe-guard export`: write the files, compare them with the checkpoint, and only then put them in place."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from importlib.metadata import version
from pathlib import Path

import click
import numpy as np

from recipe_guard.common import outputs
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.features import FRAME_SECONDS, SAMPLE_RATE
from recipe_guard.common.files import Json, file_digest, locked, read_json, write_json, write_lines
from recipe_guard.common.outputs import OutputFolder
from recipe_guard.data.layout import DataDir
from recipe_guard.data.text.alphabet import NORMALIZATION_FILE
from recipe_guard.decode.guidance import EXPORTED_TUNINGS
from recipe_guard.decode.trained_model import TrainedModel
from recipe_guard.deploy.export import sherpa
from recipe_guard.deploy.export.card import CARD_FILE, ModelCard, Score
from recipe_guard.deploy.export.comparing import DecodedTwice
from recipe_guard.deploy.export.graphs import graphs_of, quantize, write_graph
from recipe_guard.deploy.export.record import CHECK_FILE, RECORD_FILE, ExportRecord, failed_folders
from recipe_guard.deploy.export.sherpa import SherpaFailed, SherpaProcess, Usage, Variant
from recipe_guard.deploy.leaks import find_leaks, find_training_data, training_fingerprint
from recipe_guard.deploy.options import ExportOptions
from recipe_guard.experiment.checkpoints import PORTABLE_FILE, save_portable
from recipe_guard.experiment.folder import Experiment
from recipe_guard.experiment.published import results_folder

log = logging.getLogger(__name__)

_TAIL_SECONDS = 0.3  # of silence after the last full chunk, as the checkpoint gets when it decodes
_NOT_FOR_UPLOAD = (".lock", "*~")  # git and `hf upload` skip them

Split = tuple[DataDir, str]


class Exporter:
    def __init__(self, model: TrainedModel, exp_dir: Path, options: ExportOptions) -> None:
        self._model, self._exp_dir, self._options, kind = model, exp_dir, options, model.sherpa_onnx_type
        self._streaming = streaming = model.streaming(options.chunk_size, options.left_context_frames)
        if not streaming and (options.chunk_size or options.left_context_frames):
            raise UsageError(f"--chunk-size and --left-context-frames are for a causal model, and this {kind} is not.")
        precisions = ("float32", "int8") if options.int8 else ("float32",)
        self._variants = [Variant(head, precision) for head in model.heads for precision in precisions]
        tail_seconds = streaming.input_frames * FRAME_SECONDS + _TAIL_SECONDS if streaming else None
        takes_waveforms = kind == sherpa.WAVEFORM_TYPE
        self._usage = Usage(tail_seconds, model.tokenizer.has_byte_tokens, options.num_threads, takes_waveforms)

    def run(self, out: OutputFolder, test_sets: Sequence[Split]) -> None:
        graphs = [name for variant in self._variants for name in variant.files.values()]
        failed, failed_inside = (OutputFolder(path, set_aside=True) for path in failed_folders(out.path))
        for folder in (out, failed_inside):
            folder.adopt("export", _listed_files(folder.path))
        out.check([*graphs, sherpa.TOKENS_FILE, sherpa.VOCABULARY_FILE, PORTABLE_FILE, CARD_FILE, RECORD_FILE])
        experiment, at_hand = Experiment(self._exp_dir), (data.root for data, _ in test_sets)
        training_data = find_training_data(self._exp_dir, self._model.tokenizer.model, *at_hand)
        first, last = (self._model.checkpoints[end].name for end in (0, -1))
        log.info(f"Exporting the weights of {first if first == last else f'{first} to {last}'}.")
        with locked(out.path), out.writing("export", last=RECORD_FILE) as staging:
            self.write_files(staging)
            self._write_own_files(staging)
            record = self._describe(staging, training_data)
            try:
                decoded_sets = self._compare(staging, test_sets, record)
            except SherpaFailed as error:
                record.problems.append(str(error))
            for caution in record.cautions():
                log.warning(caution)
            _remove_export(failed_inside)
            if record.problems:
                record.write(staging)
                with failed.writing("export", last=RECORD_FILE) as aside:
                    shutil.copytree(staging, aside, dirs_exist_ok=True)  # it may be on another disk
                raise RecipeError(_refusal(record, failed.path, out.path))
            card = ModelCard(self._model, experiment, training_data)
            card.write(
                staging, record, list(self._scores(decoded_sets, training_data)), self._sherpa_onnx_lines(Path())
            )
            write_lines(staging / ".gitignore", _NOT_FOR_UPLOAD)
            record.without_utterances().write(staging)
        if experiment.epochs():  # and not a published model
            with suppress(OSError):  # it may be somebody else's
                record.write(self._exp_dir, CHECK_FILE)
        _remove_export(failed)
        click.echo(f"\nThe export is in {out.path}. In sherpa-onnx, for mono float32 samples at any rate:\n")
        click.echo(self._sherpa_onnx_lines(out.path))

    def write_files(self, folder: Path) -> None:
        """Those that sherpa-onnx reads."""
        for head in self._model.heads:
            for argument, graph in graphs_of(self._model, head, self._streaming).items():
                write_graph(graph, self._model.module, path := folder / Variant(head, "float32").files[argument])
                if self._options.int8:
                    quantize(path, folder / Variant(head, "int8").files[argument])
        sherpa.write_vocabulary(self._model.tokenizer, folder)

    def _write_own_files(self, folder: Path) -> None:
        """What it takes besides to stand in for the experiment, and to be fine-tuned."""
        save_portable(self._model.portable_checkpoint(), folder / PORTABLE_FILE)
        Experiment(folder).bpe_model.write_bytes(sherpa.without_paths(self._model.tokenizer))
        if normalization := Experiment(self._exp_dir).read(NORMALIZATION_FILE):
            write_json(folder / NORMALIZATION_FILE, normalization)
        if tunings := _lm_tunings(self._exp_dir):
            write_json(folder / EXPORTED_TUNINGS, tunings)

    def _describe(self, folder: Path, training_data: DataDir | None) -> ExportRecord:
        files = sorted(folder.iterdir())
        return ExportRecord(
            checkpoints=[path.name for path in self._model.checkpoints],
            streaming=self._streaming.sizes if self._streaming else None,
            model_type=self._model.sherpa_onnx_type,
            longest_seconds=self._model.longest_seconds,
            training_data=training_fingerprint(training_data),
            tolerance=self._options.tolerance,
            num_threads=self._options.num_threads,
            versions={name: version(name) for name in ("sherpa-onnx", "onnx", "torch")},
            files={path.name: {"bytes": path.stat().st_size, "digest": file_digest(path)} for path in files},
        )

    def _compare(self, folder: Path, test_sets: Sequence[Split], record: ExportRecord) -> list[DecodedTwice]:
        decoded_sets = []
        with ExitStack() as stack:
            sherpas = {
                variant: stack.enter_context(closing(SherpaProcess(str(variant), self._usage.lines(variant, folder))))
                for variant in self._variants
            }
            for process in sherpas.values():  # this also keeps a first call's cost out of the speed
                process.transcribe(np.zeros(SAMPLE_RATE, np.float32), "loading the files and decoding silence")
            for data, split in test_sets:
                decoded_sets.append(decoded := DecodedTwice(data, split, self._model, sherpas))
                record.not_compared |= {split: decoded.left_out} if decoded.left_out else {}
                for variant in sherpas if decoded.seconds else ():
                    record.comparisons.append(comparison := decoded.comparison(variant))
                    click.echo(comparison.headline)
                    record.problems += filter(None, [comparison.problem(record.tolerance)])
        return decoded_sets

    def _scores(self, decoded_sets: Sequence[DecodedTwice], training_data: DataDir | None) -> Iterator[Score]:
        for decoded in decoded_sets:
            leaks, is_checked = find_leaks(self._exp_dir, training_data, [(decoded.data, split := decoded.split)])
            yield from (Score(split, head, decoded.score(head, leaks[split], is_checked)) for head in self._model.heads)

    def _sherpa_onnx_lines(self, folder: Path) -> str:
        first, *other_heads = (Variant(head, "float32") for head in self._model.heads)
        parts = [self._usage.lines(first, folder)]
        parts += [f"# Or, with the CTC head:\n{self._usage.loading(variant, folder)}" for variant in other_heads]
        if first.head == "transducer" and (unit := sherpa.modeling_unit(self._model.tokenizer)):
            parts.append(f"# For hotwords, add to from_transducer:\n# {sherpa.hotword_arguments(folder, unit)}")
        parts += ["# For int8, write .int8.onnx in place of .onnx."] if self._options.int8 else []
        return "\n\n".join(parts)


def _remove_export(folder: OutputFolder) -> None:
    folder.remove("export")
    if [path.name for path in folder.path.glob("*")] == [outputs.RECORD_FILE]:
        shutil.rmtree(folder.path)


def _listed_files(folder: Path) -> dict[str, str]:
    """With their digests. An export of version 0.1.0 has no other record, and its graphs must not outlive it."""
    if (folder / outputs.RECORD_FILE).exists():
        return {}
    with suppress(OSError, RecipeError, KeyError):
        listed = ExportRecord.read(folder).files
        own = {path.name: listed[path.name]["digest"] for path in folder.iterdir() if path.name in listed}
        return own | {RECORD_FILE: file_digest(folder / RECORD_FILE)}
    return {}


def _lm_tunings(exp_dir: Path) -> Json:
    """The weights alone. A tuning also names the folder of its data."""
    tunings: Json = defaultdict(dict)
    for path in sorted(results_folder(exp_dir).glob("lm/*/*.json")):
        with suppress(RecipeError):  # decoding passes over a damaged one too
            tuning = read_json(path)
            numbers = {name: value for name, value in tuning.items() if isinstance(value, int | float)}
            tunings[path.parent.name][path.stem] = numbers | {"tuned_on": tuning.get("tuned_on")}
    return tunings


def _refusal(record: ExportRecord, folder: Path, out: Path) -> str:
    beyond = {each.precision for each in record.comparisons if each.problem(record.tolerance)}
    remedy = "Leave out --int8, or raise --tolerance" if beyond == {"int8"} else "To accept them, raise --tolerance"
    listed = f" {folder / RECORD_FILE} lists the utterances that differ. {remedy}." if beyond else ""
    kept = " The export before it is left in place." if (out / RECORD_FILE).exists() else ""
    return f"The export failed, and its files are in {folder}.{kept}\n" + "\n".join(record.problems) + listed
