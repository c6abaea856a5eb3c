"""Telling which form a source has, and reading it."""

import gzip
import re
import zlib
from collections import Counter
from pathlib import Path

from recipe_guard.common.console import some
from recipe_guard.common.errors import RecipeError
from recipe_guard.data.audio.locations import search_roots
from recipe_guard.data.options import ImportOptions
from recipe_guard.data.shar import is_shar
from recipe_guard.data.sources import tables
from recipe_guard.data.sources.audio_files import AudioByStem, files_under, is_audio
from recipe_guard.data.sources.audio_tree import read_one_recording, read_tree
from recipe_guard.data.sources.kaldi_dir import labelling_advice, read_kaldi_dir
from recipe_guard.data.sources.lhotse_cuts import adopt_cuts, audit_supervisions, one_for_each_id, read_cuts_source
from recipe_guard.data.sources.shar import audit_shar
from recipe_guard.data.sources.splits import choose_split, has_splits, shard_set, split_folder, split_named
from recipe_guard.data.sources.timed_text import TIMED_SUFFIXES, read_stm
from recipe_guard.data.sources.utterance import Utterance
from recipe_guard.data.text.markup import optional_notes

_KNOWN_FORMS = """The known forms are:
  a folder of audio files, with a .txt or .lab file beside each
  a folder of long audio files, with .srt, .vtt, .stm or .TextGrid files
  a Kaldi data directory, with wav.scp and text
  a NeMo manifest, with audio_filepath and text on each line
  a .tsv or .csv table of files and transcripts, such as Common Voice's, FLEURS's or LJSpeech's
  a Hugging Face audio folder, with metadata.csv or metadata.jsonl
  a Hugging Face .parquet shard, or a folder of them
  a tree like LibriSpeech's, with .trans.txt files
  a lhotse manifest of supervisions, beside that of their recordings
  a lhotse manifest of cuts
  a folder of lhotse Shar"""

# The name of a JSON file tells little, so its keys decide. Cuts may hold any of the others' keys, and come first.
_HEAD_BYTES = 1 << 20
_CUTS = re.compile(rb'"supervisions"\s*:\s*\[|"type"\s*:\s*"(Mono|Multi|Mixed|Padding)?Cut"')
_SUPERVISIONS = re.compile(rb'"recording_id"\s*:|"sources"\s*:\s*\[')
_NEMO = re.compile(rb'"audio_file(path|name)"\s*:')
_METADATA = re.compile(rb'"(audio_)?file_name"\s*:|"audio"\s*:')
_MANIFEST_NAME = re.compile(r"\.(jsonl?(\.gz)?|tsv|csv|parquet|stm)$", re.IGNORECASE)


def read_source(
    source: Path, options: ImportOptions, unpack_to: Path | None = None, split: str | None = None
) -> list[Utterance]:
    """Audio that lies inside a Parquet shard is written to the folder `unpack_to`.

    Of a source with several splits, `split` gets its own part. Any name but train and dev is a test set's.
    """
    utterances = _once_each((_read_folder if source.is_dir() else _read_file)(source, options, unpack_to, split))
    for utterance in utterances:
        utterance.choices = utterance.choices or optional_notes(utterance.text)
    return utterances


def _read_folder(folder: Path, options: ImportOptions, unpack_to: Path | None, split: str | None) -> list[Utterance]:
    if is_shar(folder):
        return one_for_each_id(audit_shar(folder, options.max_overrun))
    if (folder / "wav.scp").exists():
        return read_kaldi_dir(folder, search_roots(folder, options.audio_root))
    for name in tables.METADATA_NAMES:
        if (folder / name).is_file():
            return _read_file(folder / name, options, unpack_to, split)
    if any(folder.glob("[!.]*.parquet")):
        return tables.read_table(folder, tables.HUB_FIELDS, options.audio_root, unpack_to, split)
    if len(supervisions := list(folder.glob("*supervisions*.json*"))) == 1:
        return _read_file(supervisions[0], options, unpack_to, split)

    files = files_under(folder)
    if split and (parts := _parts_of_split(folder, files, split)):
        if len(parts) == 1:
            return read_source(parts[0], options, unpack_to, split)
        files = [path for path in files if any(path.is_relative_to(part) for part in parts)]
    if utterances := read_tree(folder, files):
        return utterances
    if (folder / "text").is_file():
        return read_kaldi_dir(folder, [])  # which tells what is missing
    inner = [path.parent for path in files if path.name == "wav.scp"]
    inner += [path for path in files if _MANIFEST_NAME.search(path.name)]
    advice = f"If one of these is meant, name it: {some([str(path) for path in inner], 8)}. " if inner else ""
    if not inner and any(map(is_audio, files)) and split in (None, "train"):
        advice = f"{labelling_advice(folder)} "
    raise RecipeError(f"{folder} is not a source of any known form. {advice}{_KNOWN_FORMS}")


def _parts_of_split(folder: Path, files: list[Path], split: str) -> list[Path]:
    """The files or else the folders that are named after `split`, if others are named after another split."""
    names = [str(path.relative_to(folder)) for path in files]
    stems = {path.with_suffix("") for path in files if is_audio(path)}
    has_pairs = any(path.with_suffix("") in stems and not is_audio(path) for path in files)
    listings: dict[object, str] = {}  # one for a set of shards, and one for lhotse's pair of manifests
    for name, path in () if has_pairs else zip(names, files, strict=True):
        is_listing = _MANIFEST_NAME.search(name) and "recordings" not in path.name
        if is_listing and split_named(path.name) and not split_named(split_folder(name)):
            listings.setdefault((path.parent, shard_set(path), path.suffix) if "-of-" in name else path, name)
    folders = {split_folder(name) for name in names if "/" in name or is_audio(Path(name))}
    for parts in (set(listings.values()), folders):
        if has_splits(parts):
            return sorted(folder / part for part in choose_split(folder, parts, split))
    return []


def _read_file(path: Path, options: ImportOptions, unpack_to: Path | None, split: str | None) -> list[Utterance]:
    suffix, roots = path.suffix.lower(), search_roots(path.parent, options.audio_root)
    head = b"" if suffix == ".parquet" else _head(path)
    if _CUTS.search(head):
        return read_cuts_source(path, roots, options.max_overrun)
    if suffix in TIMED_SUFFIXES:
        return read_one_recording(path)
    if suffix == ".stm":
        return list(read_stm(path, AudioByStem(files_under(options.audio_root or path.parent))))
    fields, is_named_as_lhotse = _fields_of(path, head), "supervisions" in path.name or "recordings" in path.name
    if _SUPERVISIONS.search(head) and (is_named_as_lhotse or not fields):
        return adopt_cuts(audit_supervisions(path, options.max_overrun), roots)
    if fields:
        return tables.read_table(path, fields, options.audio_root, unpack_to, split)
    if "cuts" in path.name or head.startswith(b'{"id"'):  # damaged ones, of which their reader tells more
        return read_cuts_source(path, roots, options.max_overrun)
    if not head.strip():
        raise RecipeError(f"{path} is empty. Write it again.")
    raise RecipeError(f"{path} is not a source of any known form. {_KNOWN_FORMS}")


def _fields_of(path: Path, head: bytes) -> tables.FieldNames | None:
    """None if it is no table."""
    if _NEMO.search(head):
        return tables.NEMO_FIELDS
    if path.name in tables.METADATA_NAMES or path.suffix.lower() == ".parquet":
        return tables.HUB_FIELDS
    if path.suffix.lower() in tables.TABLE_SUFFIXES:
        return tables.TABLE_FIELDS
    return tables.HUB_FIELDS if _METADATA.search(head) else None


def _head(path: Path) -> bytes:
    """The start of a file, with its ASCII as single bytes."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            return file.read(_HEAD_BYTES).replace(b"\0", b"")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise RecipeError(f"{path} is damaged: {error}. Write it again.") from None


def _once_each(utterances: list[Utterance]) -> list[Utterance]:
    """The same row twice is harmless. Two different ones with one id are both rejected."""
    uses = Counter(utterance.id for utterance in utterances)
    repeated = [utterance for utterance in utterances if uses[utterance.id] > 1]
    for utterance in repeated:
        utterance.place = (utterance.audio, utterance.end), utterance.start
    return [utterance for utterance in utterances if uses[utterance.id] == 1] + one_for_each_id(repeated)
