"""Reading a Kaldi data directory as utterances, and writing one."""

import itertools
import logging
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from recipe_guard.common.console import plural, some
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.faults import Unusable, Verdict, rejected, repaired
from recipe_guard.common.files import write_lines
from recipe_guard.data.audio.locations import AudioSource, locate
from recipe_guard.data.ledger import printable
from recipe_guard.data.sources.utterance import ROUNDING_SECONDS, Utterance
from recipe_guard.data.text.lines import Entry, Table, has_undecoded_bytes, read_entries

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
_CHANNEL = re.compile("[0-9]{1,4}")
_LATEST_SECOND = 1e9


def read_kaldi_dir(folder: Path, roots: Sequence[Path], with_text: bool = True) -> list[Utterance]:
    """One utterance for each id that any file names, with a verdict if the files alone show a fault."""
    for name in ("wav.scp", "text") if with_text else ("wav.scp",):
        if not (folder / name).is_file():
            advice = f" {labelling_advice(folder)}" if name == "text" else ""
            raise RecipeError(f"{folder} has no file {name}. A Kaldi data directory needs wav.scp and text.{advice}")
    recordings, segments = Table(folder / "wav.scp"), Table(folder / "segments")
    segmented = bool(segments.entries)
    spans, spans_name = (segments, "segments") if segmented else (recordings, "wav.scp")
    texts = Table(folder / "text" if with_text else Path(os.devnull), spans.entries)
    _warn_of_spreadsheets(texts, spans)
    speakers = _read_speakers(folder)
    audio = {key: locate(entry.value, roots, entry.source) for key, entry in recordings.entries.items()}

    # As a spreadsheet saves a cell of several lines: a quote stays open, and the next line starts with no id.
    broken_cells = {
        first.key: rejected("bad_row", "has a quoted transcript that runs over lines. Join them.", first.source)
        for first, second in itertools.pairwise(texts.entries.values())
        if first.open_quote and second.key not in spans.entries
    }

    utterances = []
    for key, entry in (spans.entries | {k: e for k, e in texts.entries.items() if k not in spans.entries}).items():
        utterance = Utterance(key, entry.source, speaker=speakers.get(key, key), recording_id=key)
        utterances.append(utterance)
        if key not in spans.entries:
            utterance.judge(
                rejected("no_audio", f"has a transcript but no line in {spans_name}. Add one, or remove this.")
            )
        else:
            utterance.judge(_clash(spans, key))
            if segmented:
                utterance.judge(_read_segment(utterance, entry))
            if utterance.recording_id not in audio:
                detail = f"is in recording {utterance.recording_id}, which wav.scp does not list. Add it there."
                utterance.judge(rejected("no_recording", detail))
            utterance.judge(_clash(recordings, utterance.recording_id))
            utterance.audio = audio.get(utterance.recording_id)
        if with_text:
            utterance.judge(_read_transcript(utterance, texts) or broken_cells.get(key))

    if unused := sorted(audio.keys() - {utterance.recording_id for utterance in utterances}):
        log.warning(f"{folder}: no segment uses {plural(len(unused), 'recording')} of wav.scp: {some(unused)}.")
    return utterances


def labelling_advice(folder: Path) -> str:
    command = f"recipe-guard label --teacher openai/whisper-base {shlex.quote(str(folder))} labelled"
    return f"If nobody has transcribed its audio, a model can: run `{command}`, and pass --train labelled."


def _warn_of_spreadsheets(texts: Table, spans: Table) -> None:
    """These are valid for Kaldi, and are read as Kaldi would, but may not be what was meant."""
    lines = texts.entries.values()
    doubts = {
        "tabs inside the transcript. If those start further columns, remove the columns": [
            entry for entry in lines if "\t" in entry.value
        ],
        "a quote that is not closed. If a cell runs over several lines, join them": [
            entry for entry in lines if entry.open_quote
        ],
        "a comma or a semicolon in an id that no other file has. Fields must be separated by spaces or tabs": [
            entry
            for table, other in ((texts, spans), (spans, texts))
            for key, entry in table.entries.items()
            if key not in other.entries and ("," in key or ";" in key)
        ],
    }
    for doubt, entries in doubts.items():
        if entries:
            log.warning(f"{entries[0].source}: {plural(len(entries), 'line')}, such as this, with {doubt}.")


def _read_speakers(folder: Path) -> dict[str, str]:
    if (folder / "utt2spk").is_file():
        return {entry.key: printable(entry.value) for entry in read_entries(folder / "utt2spk") if entry.value}
    if (folder / "spk2utt").is_file():
        return {key: entry.key for entry in read_entries(folder / "spk2utt") for key in entry.value.split()}
    return {}


def _clash(table: Table, key: str) -> Verdict | None:
    if key not in table.clashes:
        return None
    detail = f"depends on two different lines for {key}: this one and {table.entries[key].source}. Remove one."
    return rejected("repeated_id", detail, table.clashes[key].source)


def _read_segment(utterance: Utterance, entry: Entry) -> Verdict | None:
    def malformed(reason: str) -> Verdict:
        return rejected("bad_segment", f"{reason}. Write: utterance recording start end [channel], in seconds.")

    fields = entry.value.split()
    if len(fields) not in (3, 4):
        return malformed(f"has {plural(len(fields) + 1, 'field')}")
    utterance.recording_id = printable(fields[0])
    for time in fields[1:3]:
        if not _NUMBER.fullmatch(time) or abs(float(time)) > _LATEST_SECOND:
            return malformed(f"has the time '{time}', which is not a number like 12.34")
    start, end = float(fields[1]), float(fields[2])
    if start < -ROUNDING_SECONDS or (end <= start and end != -1):
        return malformed(f"runs from {fields[1]} s to {fields[2]} s")
    utterance.start, utterance.end = max(start, 0.0), None if end == -1 else end
    if len(fields) == 4 and fields[3] != "-1":
        if not _CHANNEL.fullmatch(fields[3]):
            return malformed(f"names the channel '{fields[3]}', but channels are 0, 1 and so on")
        utterance.channel = int(fields[3])
    return None


def _read_transcript(utterance: Utterance, texts: Table) -> Verdict | None:
    entry = texts.entries.get(utterance.id)
    if entry is None:
        return rejected("no_transcript", "has no line in text. Add one, or remove this.")
    utterance.text = printable(" ".join(entry.value.split()))
    if has_undecoded_bytes(entry.value):
        detail = f"has a transcript that is not UTF-8: '{utterance.text[:60]}'. Convert the file with iconv."
        return rejected("bad_encoding", detail, entry.source)
    unquoted = repaired("cell_unquoted", "had its transcript in a spreadsheet's quotes. Removed.", entry.source)
    return _clash(texts, utterance.id) or (unquoted if entry.unquoted else None)


def write_kaldi_dir(folder: Path, files: Mapping[str, Iterable[tuple[str, object]]]) -> None:
    """Each file's entries, as pairs of an id and a value. Audio is given as a `Path` or by `wav_scp_entry`."""

    def line(key: str, value: object) -> str:
        try:
            text = wav_scp_entry(AudioSource(str(value))) if isinstance(value, Path) else str(value)
        except Unusable as fault:
            raise RecipeError(f"{key} {fault.detail}") from None
        if key.split() != [key] or not _fits_a_line(text):
            raise RecipeError(f"No line of a Kaldi directory can hold the id {key!r} with {text!r}. Rename it.")
        return f"{key} {text}".rstrip()

    for name, entries in files.items():
        write_lines(folder / name, (line(*entry) for entry in entries))


def wav_scp_entry(audio: AudioSource) -> str:
    """It works from any folder. Raises `Unusable` for a name that would be read back as something else."""
    if audio.command:
        entry, is_misread = f"cd {shlex.quote(audio.folder)} && {audio.command} |", False
    else:
        entry = f"{audio.path}:{audio.offset}" if audio.offset else audio.path
        is_split = bool(audio.channel_files) and len(entry.split()) != len(audio.channel_files)
        is_misread = is_split or entry != entry.strip() or entry.endswith("|")
    if is_misread or not _fits_a_line(entry):
        detail = f"has its audio in {entry!r}, and no line of wav.scp can hold that name. Rename the file."
        raise Unusable("bad_file_name", detail)
    return entry


def _fits_a_line(text: str) -> bool:
    return "".join(text.splitlines()) == text and not has_undecoded_bytes(text)
