"""`recipe-guard transcribe`: which files to read, and where each one's transcript goes."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
from tqdm import tqdm

from recipe_guard.common.console import plural, progress
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.files import write_lines
from recipe_guard.data.ledger import printable
from recipe_guard.data.sources.audio_files import files_under, ids_of, is_audio
from recipe_guard.deploy.transcriber import Transcriber
from recipe_guard.deploy.transcript_formats import ctm_lines, json_lines, srt_lines, text_lines

log = logging.getLogger(__name__)

_WRITERS = {"text": text_lines, "json": json_lines, "srt": srt_lines, "ctm": ctm_lines}


class TranscriptionJob:
    def __init__(self, paths: Sequence[Path], output_format: str, out_dir: Path | None) -> None:
        self._files, self._format, self._out_dir = list(_audio_files(paths)), output_format, out_dir
        self._ids = ids_of(map(str, self._files))
        if output_format == "srt" and len(self._files) > 1 and not out_dir:
            raise UsageError(f"SRT holds one recording, and there are {len(self._files):,}. Pass --out-dir.")
        if out_dir:
            self._check_outputs()

    def run(self, transcriber: Transcriber) -> None:
        failures, results = 0, zip(self._files, transcriber.transcribe(self._files), strict=True)
        for file, transcript in progress(results, "Transcribing", len(self._files)):
            if isinstance(transcript, RecipeError):
                log.error(transcript)
                failures += 1
                if self._out_dir:
                    self._output(file).unlink(missing_ok=True)
                continue
            name = self._ids[str(file)] if self._format == "ctm" else printable(str(file))
            lines = _WRITERS[self._format](name, transcript)
            if self._out_dir:
                write_lines(self._output(file), lines)
            else:
                with tqdm.external_write_mode():
                    click.echo("".join(f"{line}\n" for line in lines), nl=False)
        if failures:
            raise RecipeError(f"{failures:,} of {plural(len(self._files), 'file')} could not be transcribed.")

    def _output(self, file: Path) -> Path:
        assert self._out_dir
        name = self._ids[str(file)].strip("./").replace("/", "_")
        return self._out_dir / f"{name}.{'txt' if self._format == 'text' else self._format}"

    def _check_outputs(self) -> None:
        owners: dict[Path, Path] = {}
        for file in self._files:
            if (owner := owners.setdefault(output := self._output(file), file)) != file:
                raise UsageError(f"{owner} and {file} would both be written to {output}. Rename one.")
            if output.exists() and output.parent.samefile(file.parent):  # as a corpus keeps its transcripts
                raise UsageError(f"{output} lies beside its audio, and would be written over. Use another --out-dir.")


def _audio_files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not (files := list(filter(is_audio, files_under(path))) if path.is_dir() else [path]):
            raise RecipeError(f"{path} has no audio file. One with an unusual suffix must be named itself.")
        yield from files
