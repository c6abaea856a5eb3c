"""Putting a trained model to use."""

import importlib.util
import logging
import shlex
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import click

from recipe_guard.cli.decoding import splits_option
from recipe_guard.common.errors import UsageError
from recipe_guard.common.options import COUNT, EXISTING, EXISTING_FOLDER, FOLDER, Folders, check_options, takes
from recipe_guard.common.outputs import OutputFolder
from recipe_guard.data.layout import DataDir
from recipe_guard.data.options import ImportForModelOptions
from recipe_guard.decode.options import METHODS, GuidanceOptions, ModelOptions, SearchOptions
from recipe_guard.deploy.export.record import USUAL_FOLDER
from recipe_guard.deploy.options import ExportOptions, LabelOptions, SegmentOptions, StreamOptions
from recipe_guard.experiment.published import ModelName, folder_of, results_folder

log = logging.getLogger(__name__)


@click.command()
@click.argument("audio", type=click.Path(readable=False), nargs=-1, required=True)
@takes(Folders, "exp_dir")
@click.option("--format", "output_format", type=click.Choice(["text", "json", "srt", "ctm"]), default="text")
@click.option("--out-dir", type=FOLDER, help="Write a file for each recording here. [default: print]")
@click.option(
    "--decoding-method",
    "method",
    type=click.Choice(list(METHODS)),
    help="[default: a greedy search; with --lm or --hotwords, a beam search]",
)
@click.option("--sample-rate", type=COUNT, help="Of raw 16-bit mono samples on standard input. [default: 16000]")
@takes(StreamOptions)
@takes(SearchOptions)
@takes(GuidanceOptions)
@takes(ModelOptions)
def transcribe(
    streaming: StreamOptions,
    search: SearchOptions,
    guiding: GuidanceOptions,
    choice: ModelOptions,
    audio: tuple[str, ...],
    exp_dir: Path,
    output_format: str,
    out_dir: Path | None,
    method: str | None,
    sample_rate: int | None,
) -> None:
    """Transcribe audio files and folders. As text, a printed line has the file's name and, after a tab, its words.

    With - for AUDIO, a causal model transcribes standard input as it comes, a line for each utterance.
    """
    if (is_live := "-" in audio) and (len(audio) > 1 or out_dir):
        raise UsageError("- reads standard input and prints its words. It takes no other file, and no --out-dir.")
    if sample_rate and not is_live:
        raise UsageError("--sample-rate is for raw samples on standard input. A file tells its own rate.")
    from recipe_guard.decode.decoder import Decoder
    from recipe_guard.decode.guidance import Guidance
    from recipe_guard.deploy.loading import load_model
    from recipe_guard.deploy.recognizer import Transcriber
    from recipe_guard.deploy.transcribe_files import TranscriptionJob
    from recipe_guard.deploy.transcribe_live import transcribe_live

    job = None if is_live else TranscriptionJob(list(map(Path, audio)), output_format, out_dir)
    model = load_model(exp_dir, choice)
    model.move_to_device()
    transcriber = Transcriber(Decoder(model, search, Guidance.load(guiding, model.tokenizer, exp_dir)), method)
    if job:
        job.run(transcriber)
    else:
        stream = transcriber.stream(streaming, keep_words=False)
        with open(0, "rb", closefd=False) as standard_input:
            transcribe_live(stream, standard_input, sample_rate, output_format)


@click.command(short_help="Cut long recordings with plain transcripts into short utterances.")
@click.argument("src", type=EXISTING)
@click.argument("out", type=FOLDER)
@takes(Folders, "exp_dir")
@takes(SegmentOptions)
@takes(ImportForModelOptions)
@takes(ModelOptions)
def segment(
    options: SegmentOptions,
    reading: ImportForModelOptions,
    choice: ModelOptions,
    src: Path,
    out: Path,
    exp_dir: Path,
) -> None:
    """Align SRC's long recordings to their transcripts, and write short utterances to the Kaldi directory OUT.

    Stretches where the audio and the text disagree are left out, and listed in OUT/left_out.jsonl.
    """
    from recipe_guard.deploy.loading import load_model
    from recipe_guard.deploy.segmented_corpus import require_free
    from recipe_guard.deploy.segmenting import segment_corpus

    require_free(src, out)
    model = load_model(exp_dir, choice)
    model.move_to_device()
    click.echo(segment_corpus(model, src, out, reading, options))


@click.command(short_help="Have a model transcribe recordings, as training data.")
@click.argument("audio", type=EXISTING)
@click.argument("out", type=FOLDER)
@click.option(
    "--teacher",
    type=ModelName(),
    required=True,
    metavar="EXP|EXPORT|FOLDER|HUB_ID",
    help="A model of ours or a published one, such as openai/whisper-base.",
)
@click.option("--data-dir", type=EXISTING_FOLDER, help="Follow its training text. [default: data, if it is there]")
@takes(LabelOptions)
@takes(ImportForModelOptions)
@takes(ModelOptions)
def label(
    options: LabelOptions,
    reading: ImportForModelOptions,
    choice: ModelOptions,
    audio: Path,
    out: Path,
    teacher: Path,
    data_dir: Path | None,
) -> None:
    """Cut AUDIO's recordings at pauses, and write what the teacher is sure of to the Kaldi directory OUT.

    AUDIO is a folder, a file, or a Kaldi directory. The rest is listed in OUT/left_out.jsonl. The same command resumes.
    """
    from recipe_guard.deploy.labelling.job import label_recordings
    from recipe_guard.deploy.segmented_corpus import require_free

    require_free(audio, out)
    click.echo(label_recordings(teacher, audio, out, DataDir(data_dir or Folders.data_dir), options, reading, choice))


@click.command(short_help="Write files for sherpa-onnx, and prove them on the test sets.")
@takes(Folders, "exp_dir")
@click.option("--out-dir", type=FOLDER, help="[default: EXP/export]")
@click.option("--data-dir", type=FOLDER, help="The prepared test sets. [default: data, beside EXP or else here]")
@splits_option
@takes(ExportOptions)
@takes(ModelOptions)
@check_options
def export(
    options: ExportOptions,
    choice: ModelOptions,
    exp_dir: Path,
    out_dir: Path | None,
    data_dir: Path | None,
    splits: Sequence[str],
    check_options: bool,
) -> None:
    """Write files for sherpa-onnx, decode the test sets with it, and exit 1 unless it agrees with the checkpoint."""
    if absent := [
        name for name in ("onnx", "onnxruntime", "safetensors", "sherpa_onnx") if not importlib.util.find_spec(name)
    ]:
        command = f'{shlex.quote(sys.executable)} -m pip install ".[export]"'  # run.sh activates no venv
        raise UsageError(f"Exporting needs {', '.join(absent)}. In recipe_guard's checkout, run: {command}")
    if choice.icefall_recipe:
        from recipe_guard.plugin.trained.zipformer import require_zipformer

        require_zipformer(choice.icefall_recipe)
    if check_options:
        return
    from recipe_guard.deploy.export.exporting import Exporter
    from recipe_guard.deploy.loading import load_model
    from recipe_guard.scoring.coverage import choose_splits

    data = DataDir(data_dir) if data_dir else _usual_data(exp_dir, is_needed=bool(splits))
    with data.in_use() if data else nullcontext():
        test_sets = [(data, split) for split in choose_splits(data, splits)] if data else []
        out = OutputFolder(out_dir or results_folder(exp_dir) / USUAL_FOLDER, set_aside=not out_dir)
        Exporter(load_model(exp_dir, choice), folder_of(exp_dir), options).run(out, test_sets)


def _usual_data(exp_dir: Path, is_needed: bool) -> DataDir | None:
    here = DataDir(Folders.data_dir)
    for data in (DataDir(exp_dir.resolve().parent / here.root), here):
        if data.splits_file.exists():
            log.info(f"The test sets are those of {data.root}.")
            return data
    if is_needed:
        return here  # which then says what it lacks
    log.warning("There is no prepared data to prove the export on. Name it with --data-dir.")
    return None


COMMANDS = (transcribe, segment, label, export)
