"""`recipe-guard transcribe`: which files to read, and each one's transcript as text, JSON, SRT or CTM."""

import itertools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import orjson
from tqdm import tqdm

from recipe_guard.common.console import plural, progress
from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.files import write_lines
from recipe_guard.common.outputs import OutputFolder
from recipe_guard.data.ledger import printable
from recipe_guard.data.sources.audio_files import files_under, ids_of, is_audio
from recipe_guard.deploy.recognizer import Transcriber
from recipe_guard.deploy.transcript import Transcript

log = logging.getLogger(__name__)

# A subtitle is one line, which is as wide as broadcasters allow and does not outstay a pause.
_CUE_COLUMNS, _CUE_SECONDS, _CUE_PAUSE_SECONDS = 42, 7.0, 0.8
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class TranscriptionJob:
    def __init__(self, paths: Sequence[Path], output_format: str, out_dir: Path | None) -> None:
        self._files, self._format = list(_audio_files(paths)), output_format
        self._ids = ids_of(map(str, self._files))
        if output_format == "srt" and len(self._files) > 1 and not out_dir:
            raise UsageError(f"SRT holds one recording, and there are {len(self._files):,}. Pass --out-dir.")
        self._folder, self._names = OutputFolder(out_dir) if out_dir else None, self._output_names() if out_dir else {}
        if self._folder:
            self._folder.check(self._names.values())

    def run(self, transcriber: Transcriber) -> None:
        failures, results = 0, zip(self._files, transcriber.transcribe(self._files), strict=True)
        for file, transcript in progress(results, "Transcribing", len(self._files)):
            if isinstance(transcript, RecipeError):
                has_earlier = self._folder and (self._folder.path / self._names[file]).exists()
                log.error(f"{transcript} The earlier {self._names[file]} is kept." if has_earlier else transcript)
                failures += 1
            elif self._folder:
                with self._folder.writing(self._names[file]) as staging:
                    write_lines(staging / self._names[file], self._lines(file, transcript))
            else:
                with tqdm.external_write_mode():
                    click.echo("".join(f"{line}\n" for line in self._lines(file, transcript)), nl=False)
        if failures:
            raise RecipeError(f"{failures:,} of {plural(len(self._files), 'file')} could not be transcribed.")

    def _lines(self, file: Path, transcript: Transcript) -> Iterator[str]:
        name = printable(str(file))
        if self._format == "srt":
            yield from srt_lines(transcript)
        elif self._format == "ctm":  # in which a line that starts with ;; is a comment
            yield from ctm_lines(re.sub("^;", "_", _escaped(self._ids[str(file)])), transcript)
        elif self._format == "json":
            yield orjson.dumps({"file": name, "text": transcript.text, "words": transcript.words}).decode()
        else:
            yield transcript.text if self._folder else f"{_escaped(name)}\t{transcript.text}"

    def _output_names(self) -> dict[Path, str]:
        """A file keeps its stem, by which import pairs a transcript with its audio, unless another has it too."""
        stems, owners = Counter(file.stem for file in set(self._files)), dict[str, Path]()
        for file in self._files:
            stem = file.stem if stems[file.stem] == 1 else self._ids[str(file)].strip("./").replace("/", "_")
            name = f"{stem}.{'txt' if self._format == 'text' else self._format}"
            if (owner := owners.setdefault(name, file)) != file:
                raise UsageError(f"{owner} and {file} would both be written to {name}. Rename one.")
        return {file: name for name, file in owners.items()}


def _audio_files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not (files := list(filter(is_audio, files_under(path))) if path.is_dir() else [path]):
            raise RecipeError(f"{path} has no audio file. One with an unusual suffix must be named itself.")
        yield from files


def _escaped(name: str) -> str:
    """A tab or a line break in a file's name would pass for another column or another file."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], name)


def ctm_lines(recording_id: str, transcript: Transcript) -> Iterator[str]:
    for word in transcript.words:
        spelled = "_".join(word.word.split())
        yield f"{recording_id} 1 {word.start:.3f} {word.end - word.start:.3f} {spelled} {word.confidence:.4f}"


def srt_lines(transcript: Transcript, numbers: Iterator[int] | None = None) -> Iterator[str]:
    for cue, number in zip(_cues(transcript), numbers or itertools.count(1), strict=False):
        yield from (str(number), f"{_timestamp(cue.start)} --> {_timestamp(cue.end)}", cue.text, "")


@dataclass
class _Cue:
    start: float
    end: float
    text: str


def _cues(transcript: Transcript) -> list[_Cue]:
    cues, position = list[_Cue](), 0
    for word in transcript.words:
        # From the text, which knows whether a space comes first.
        before, position = position, transcript.text.index(word.word, position) + len(word.word)
        longer = cues[-1].text + transcript.text[before:position] if cues else ""
        is_soon = cues and word.start - cues[-1].end < _CUE_PAUSE_SECONDS and word.end - cues[-1].start <= _CUE_SECONDS
        if is_soon and _columns(longer) <= _CUE_COLUMNS:
            cues[-1].end, cues[-1].text = word.end, longer
        else:
            cues.append(_Cue(word.start, word.end, word.word))
    return cues


def _columns(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)


def _timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02},{milliseconds % 1000:03}"
