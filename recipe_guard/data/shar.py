"""lhotse Shar, a corpus in numbered shards: finding its files, checking and reading a shard, and our index of them."""

import functools
import gzip
import io
import itertools
import os
import re
import tarfile
import zlib
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import orjson

from recipe_guard.common.console import plural, some
from recipe_guard.common.errors import RecipeError, first_line
from recipe_guard.common.faults import Fault
from recipe_guard.common.files import Json, file_digest, numbered_lines, read_json, write_json
from recipe_guard.data.layout import DataDir
from recipe_guard.runtime.activity import READING, doing

PathLike = str | os.PathLike[str]

# lhotse leaves the number out when it writes a single shard.
_FILE_NAME = re.compile(r"(?P<field>[^.]+)(?:\.(?P<number>[0-9]+))?\.(?:tar|jsonl)(?:\.gz)?")

_BROKEN_TAR = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile)

_END_OF_TAR = bytes(tarfile.BLOCKSIZE)

_NAME, _SIZE, _KIND, _MAGIC = slice(0, tarfile.LENGTH_NAME), slice(124, 135), slice(156, 157), slice(257, 262)
_TAIL_BYTES = 3 * tarfile.RECORDSIZE  # holds the last header, its few lines of JSON, and the padding


@dataclass(frozen=True)
class Damage:
    """Why a cut cannot be read from its shard."""

    reason: str
    code = "shard_damaged"

    @property
    def detail(self) -> str:
        return f"is in a damaged shard: {self.reason}. Copy or write the shard again."

    def fault(self, name: str, seconds: float) -> Fault:
        return Fault(name, self.code, self.detail, float(seconds))


@dataclass(frozen=True)
class Shard:
    """A manifest, and for each field a file that has an entry for each of its cuts, in the same order."""

    cuts: Path
    fields: Mapping[str, Path]
    id_prefix: str = ""  # that its cuts have gained in preparation, as one of several corpora

    def read(self, indices: Iterable[int]) -> Iterator[Any]:
        """For each of the rising `indices`, lhotse's cut with its data attached, or a `Damage`."""
        from lhotse.shar import LazySharIterator

        # lhotse would run a relative name that starts with `pipe:`.
        files = {field: [str(path.absolute())] for field, path in {"cuts": self.cuts, **self.fields}.items()}
        cuts, damage = enumerate(LazySharIterator(files)), None
        for wanted in indices:
            if not damage:
                try:
                    with doing(READING, [f"{self.cuts}:{wanted + 1}"], next(iter(self.fields.values()), self.cuts)):
                        cut = next(cut for index, cut in cuts if index == wanted)
                    for named in (cut, *cut.supervisions) if self.id_prefix else ():
                        named.id = self.id_prefix + named.id
                except Exception as error:  # tar, gzip and JSON each fail in ways of their own
                    # Where a file stops between two entries, lhotse stops too, and says nothing.
                    cause = "it ends too soon" if isinstance(error, StopIteration) else first_line(error)
                    damage = Damage(f"reading {' and '.join(map(str, self.fields.values() or [self.cuts]))}, {cause}")
            yield damage or cut


def read_entry(tar: Path, index: int) -> Any:
    """One cut's `Features` or `Recording`, with its data, for a tool that wants cuts out of their order."""
    from lhotse.shar.readers import TarIterator

    if tar.suffix != ".tar":
        raise ValueError(f"{tar} is compressed, so it can only be read from its front")
    offsets = _entry_offsets(tar)
    with tar.open("rb") as file:
        file.seek(offsets[index])
        entry = io.BytesIO(file.read(offsets[index + 1] - offsets[index]))
    return next(iter(TarIterator(entry)))[0]


@functools.cache
def _entry_offsets(tar: Path) -> Sequence[int]:
    """An entry is two members: the data, and its description."""
    return array("q", [0, *(end for _, end in _members(tar))][::2])


def is_shar(folder: Path) -> bool:
    return folder.is_dir() and not (folder / "wav.scp").exists() and "cuts" in _files_in(folder)


def find_shards(source: PathLike | Mapping[str, Iterable[PathLike]], fields: Collection[str] | None) -> list[Shard]:
    """Of a folder, or of lists of files by field. `fields` chooses among those that are there."""
    if isinstance(source, Mapping):
        listed = {field: [paths] if isinstance(paths, str | os.PathLike) else paths for field, paths in source.items()}
        where, files = "The list of shards", {field: list(map(Path, paths)) for field, paths in listed.items()}
    elif Path(source).is_dir():
        where, files = str(source), _files_in(Path(source))
    else:
        raise RecipeError(f"{source} is not a folder. Name the one that holds cuts.000000.jsonl.gz.")
    if not files.get("cuts"):
        raise RecipeError(f"{where} has no file like cuts.000000.jsonl.gz, so it is not lhotse Shar.")
    if absent := [field for field in fields or () if field not in files]:
        raise RecipeError(f"{where} has no field {some(absent)}. It has: {', '.join(files)}.")

    numbered = {field: _by_number(files[field]) for field in ("cuts", *(files if fields is None else fields))}
    numbers = {number for paths in numbered.values() for number in paths}
    expected = range(min(numbers), max(numbers) + 1)  # lhotse starts at 0 or 1, or at its shard_offset
    for field, paths in numbered.items():
        if len(paths) < len(expected):
            gap = next(number for number in expected if number not in paths)
            raise RecipeError(
                f"{where} has shards {expected[0]} to {expected[-1]}, but only {len(paths)} files of {field}: "
                f"the first that it lacks is {field}.{gap:06d}. Restore what is missing, or renumber the rest."
            )
    manifests = numbered.pop("cuts")
    return [Shard(manifests[n], {field: paths[n] for field, paths in numbered.items()}) for n in expected]


def _files_in(folder: Path) -> dict[str, list[Path]]:
    """The files of each field. Beside numbered shards, a file without a number is something else."""
    matches = [match for name in sorted(os.listdir(folder)) if (match := _FILE_NAME.fullmatch(name))]
    is_numbered = any(match["number"] for match in matches if match["field"] == "cuts")
    files = defaultdict(list)
    for match in matches:
        if bool(match["number"]) == is_numbered:
            files[match["field"]].append(folder / match[0])
    return dict(files)


def _by_number(paths: Iterable[Path]) -> dict[int, Path]:
    numbered: dict[int, Path] = {}
    for path in paths:
        if not (match := _FILE_NAME.fullmatch(path.name)):
            raise RecipeError(f"{path} is not named like a shard (features.000012.tar), so it cannot be paired.")
        if (number := int(match["number"] or 0)) in numbered:
            raise RecipeError(f"{numbered[number]} and {path} are both shard {number}. Remove one.")
        numbered[number] = path
    return numbered


@dataclass
class Survey:
    cuts: list[Json]  # as far as the manifest can be read
    lists_all: bool  # whether that is to its end
    readable: int  # how many of those, from the first on, have all their data
    unlisted: dict[str, float]  # the seconds of cuts that a damaged manifest has lost
    damage: Damage | None = None
    has_known_end: bool = True  # or else all its files break off, and nothing says how many cuts it had


def survey(shard: Shard, count_entries: bool) -> Survey:
    """Raises for files that do not belong together. Without `count_entries`, a tar is judged by its two ends."""
    for path in (shard.cuts, *shard.fields.values()):
        if not path.is_file():
            raise RecipeError(f"The shard file {path} is missing. Restore it, or write the shards again.")
    cuts, is_whole = read_manifest(shard.cuts)
    ids, result = [cut["id"] for cut in cuts], Survey(cuts, is_whole, len(cuts), {})
    if not is_whole:
        result.damage = Damage(f"{shard.cuts} breaks off after {plural(len(cuts), 'cut')}")
        result.unlisted, result.has_known_end = _beyond(shard, len(cuts)), False
    for path in shard.fields.values():
        if is_whole and _looks_right(path, ids, count_entries):
            continue
        names, has_ended = _entries(path)
        result.has_known_end |= has_ended
        for number, (name, cut_id) in enumerate(zip(names, ids, strict=False), start=1):
            if name != cut_id:
                raise RecipeError(
                    f"{path} does not belong to {shard.cuts}: its entry {number} is {name}, but cut {number} is "
                    f"{cut_id}. The files of a shard must hold the same cuts in the same order; write them again."
                )
        if (len(names) < len(ids) and has_ended) or (len(names) > len(ids) and is_whole):
            raise RecipeError(
                f"{shard.cuts} lists {plural(len(ids), 'cut')}, but {path} holds {len(names):,}. Write the shard again."
            )
        if len(names) < result.readable:
            result.readable = len(names)
            result.damage = Damage(f"{path} breaks off after {len(names):,} of its {plural(len(ids), 'cut')}")
    return result


def read_manifest(path: Path) -> tuple[list[Json], bool]:
    """The cuts before any damage, and whether those are all."""
    rows, is_whole = _rows(path)
    cuts = list(itertools.takewhile(_is_a_cut, rows))
    return cuts, is_whole and len(cuts) == len(rows)


def _is_a_cut(row: Json) -> bool:
    return isinstance(row.get("id"), str) and isinstance(row.get("duration"), int | float)


def _rows(path: Path) -> tuple[list[Json], bool]:
    rows: list[Json] = []
    try:
        for _, line in numbered_lines(path):
            rows.append(dict(orjson.loads(line)))
    except (RecipeError, ValueError, TypeError):
        return rows, False
    return rows, path.stat().st_size > 0


def _entries(path: Path) -> tuple[list[str], bool]:
    """The cuts whose entries in a field's file are whole, and whether the file then ends as it should."""
    if ".tar" not in path.suffixes:
        rows, is_whole = _rows(path)
        return [str(row.get("cut_id")) for row in rows], is_whole
    members: list[str] = []
    try:
        with tarfile.open(path) as tar:
            while member := tar.next():
                members.append(member.name)
            tar.fileobj.seek(tar.offset)  # tarfile also stops, silently, at a header that it cannot read
            has_ended = tar.fileobj.read(tarfile.BLOCKSIZE) == _END_OF_TAR
    except _BROKEN_TAR:
        members, has_ended = members[:-1], False
    return [_cut_id(name) for name in members[1::2]], has_ended


def _looks_right(path: Path, ids: list[str], count_entries: bool) -> bool:
    """A quick look at a tar's headers. If it finds anything amiss, `_entries` finds out what."""

    def describes(name: bytes | None, cut_id: str) -> bool:
        return any(name == _short_name(f"{cut_id}.{suffix}") for suffix in ("json", "nometa"))

    if path.suffix != ".tar" or not ids or not describes(_last_name(path), ids[-1]):
        return False
    if count_entries and any(_short_name(cut_id) != cut_id.encode() for cut_id in ids):
        return False  # the headers alone might not tell such ids apart
    descriptions = itertools.islice(_members(path), 1, None if count_entries else 2, 2)
    names = [name for name, _ in descriptions]
    return len(names) == (len(ids) if count_entries else 1) and all(map(describes, names, ids))


def _beyond(shard: Shard, listed: int) -> dict[str, float]:
    """What the tars know of the cuts that the manifest no longer lists."""
    from lhotse.shar.readers import TarIterator

    seconds: dict[str, float] = {}
    for path in (path for path in shard.fields.values() if ".tar" in path.suffixes):
        with suppress(Exception):  # it may be damaged too
            for manifest, name in itertools.islice(TarIterator(path.absolute()), listed, None):
                cut_id = _cut_id(str(name))
                seconds[cut_id] = seconds.get(cut_id) or getattr(manifest, "duration", 0.0)
    return seconds


def _cut_id(member: str) -> str:
    return member.rpartition(".")[0]


def _short_name(name: str) -> bytes:
    """As much of a name as its header holds."""
    return name.encode("ascii", "replace")[_NAME]


def _members(path: Path) -> Iterator[tuple[bytes, int]]:
    """The short name and the end of each, up to a block that is no header. Ten times as fast as tarfile."""
    with path.open("rb", buffering=0) as file:
        while (header := file.read(tarfile.BLOCKSIZE))[_MAGIC] == b"ustar":
            try:
                blocks = -(-abs(int(header[_SIZE], 8)) // tarfile.BLOCKSIZE)
            except ValueError:
                return
            end = file.seek(blocks * tarfile.BLOCKSIZE, os.SEEK_CUR)
            if header[_KIND] == tarfile.REGTYPE:  # the others extend the next header
                yield header[_NAME].rstrip(b"\0"), end


def _last_name(path: Path) -> bytes | None:
    """The short name of the last member, if the tar ends as it should."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        blocks = list(iter(lambda: file.read(tarfile.BLOCKSIZE), b""))
    headers = [block for block in blocks if block[_MAGIC] == b"ustar"]
    return headers[-1][_NAME].rstrip(b"\0") if headers and blocks[-2:] == [_END_OF_TAR] * 2 else None


@dataclass(frozen=True)
class IndexedShard:
    cuts: str  # relative to DATA/shar, or absolute for the user's own shards
    field: str  # "features" or "recording"
    tar: str
    version: str  # of the manifest
    count: int  # no cut from here on is used
    skipped: list[int]  # nor are these: import rejected them, changed them or moved them to dev
    id_prefix: str = ""

    def shard(self, folder: Path) -> Shard:
        return Shard(folder / self.cuts, {self.field: folder / self.tar}, self.id_prefix)


@dataclass(frozen=True)
class Index:
    """`DATA/shar/train.json`: which shards training reads, and which of their cuts."""

    made_from: list[str]
    seconds: float
    shards: list[IndexedShard]
    unwritten: list[Fault]  # their features could not be read

    def save(self, data: DataDir) -> None:
        shards = [{key: value for key, value in asdict(shard).items() if value != ""} for shard in self.shards]
        write_json(data.shar_index, asdict(self) | {"shards": shards})

    @classmethod
    def load(cls, data: DataDir) -> "Index":
        remedy = f"Run `recipe-guard prepare --shar true --stage 4 --data-dir {data.root}`"
        if not data.shar_index.exists():
            raise RecipeError(f"{data.root} has no shards to train from. {remedy}")
        stored = read_json(data.shar_index)
        try:
            shards = [IndexedShard(**row) for row in stored["shards"]]
            index = cls(stored["made_from"], stored["seconds"], shards, [Fault(**row) for row in stored["unwritten"]])
        except (KeyError, TypeError) as error:
            raise RecipeError(f"{data.shar_index} is not an index of shards ({error!r}). {remedy}") from None
        if index.made_from != manifest_versions(data):
            raise RecipeError(f"{data.cuts('train')} has changed since its shards were written. {remedy}")
        return index


def manifest_versions(data: DataDir) -> list[str]:
    return [file_digest(path) for path in data.train_manifests()]
