"""LibriSpeech and Mini LibriSpeech, from OpenSLR as a manifest of files and transcripts for each split."""

import gzip
import http.client
import shutil
import socket
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import Json, write_jsonl
from recipe_guard.common.outputs import OutputFolder
from recipe_guard.data.text.lines import read_entries

_ARCHIVES = "https://www.openslr.org/resources/12"
_MINI_ARCHIVES = "https://www.openslr.org/resources/31"
_MINI_HELD_OUT = {"dev": {"32", "1737", "7312"}, "test": {"669", "6272", "2136", "3664"}}  # speakers of train-clean-5
_FOLDER = "LibriSpeech"  # what the archives unpack to

_LONGEST_SILENCE_SECONDS = 120
_CHUNK_BYTES = 2**20


def prepare(corpus_dir: Path | None, out: Path, full: bool) -> None:
    splits = {
        "train": ["train-clean-100", *(["train-clean-360", "train-other-500"] if full else [])],
        "dev": ["dev-clean", "dev-other"],
        "test-clean": ["test-clean"],
        "test-other": ["test-other"],
    }
    wanted = [part for parts in splits.values() for part in parts]
    _get(root := _root(corpus_dir, wanted), wanted, _ARCHIVES)
    _write(out, {name: (row for part in parts for row in _rows(root / part)) for name, parts in splits.items()})


def prepare_mini(corpus_dir: Path | None, out: Path) -> None:
    """Dev and test are speakers of train-clean-5, so a folder that has only that part needs no download."""
    root = _root(corpus_dir, ["train-clean-5"])
    if not (root / "train-clean-5").is_dir():
        _get(root, ["dev-clean-2", "train-clean-5"], _MINI_ARCHIVES)  # in this order, an interrupted run gets both
    splits: dict[str, list[Json]] = {"train": [], "dev": [], "test": []}
    for row in _rows(root / "train-clean-5"):
        splits[next((name for name, held in _MINI_HELD_OUT.items() if row["speaker"] in held), "train")].append(row)
    if empty := [name for name, rows in splits.items() if not rows]:
        raise RecipeError(f"{root / 'train-clean-5'} has none of the speakers of {empty[0]}. Unpack it again.")
    if (root / "dev-clean-2").is_dir():
        splits["dev-clean-2"] = list(_rows(root / "dev-clean-2"))
    _write(out, splits)


def _write(out: Path, splits: Mapping[str, Iterable[Json]]) -> None:
    with OutputFolder(out, set_aside=True).writing("corpus") as staging:
        for name, rows in splits.items():
            write_jsonl(staging / f"{name}.jsonl.gz", rows)


def _root(corpus_dir: Path | None, parts: list[str]) -> Path:
    """The folder of the parts, which is `corpus_dir` or the `LibriSpeech` in it."""
    corpus_dir = corpus_dir or Path("download")
    holds_parts = corpus_dir.name == _FOLDER or any((corpus_dir / part).is_dir() for part in parts)
    return (corpus_dir if holds_parts else corpus_dir / _FOLDER).absolute()


def _get(root: Path, parts: list[str], archives: str) -> None:
    mark = root.parent / ".librispeech-unpacking"  # left by a release that unpacked in place
    if mark.exists():
        if (unfinished := root / mark.read_text()).is_dir():
            raise RecipeError(f"{unfinished} may be only partly unpacked. Remove it if so, and then remove {mark}.")
        mark.unlink()
    for part in (part for part in parts if not (root / part).is_dir()):
        if root.name != _FOLDER:
            raise RecipeError(f"{root} has no {part}. Add it, or pass --full-libri false if it is a training part.")
        _download_and_unpack(f"{archives}/{part}.tar.gz", root.parent, root / part)


def _rows(part: Path) -> Iterator[Json]:
    for listing in sorted(part.glob("*/*/*.trans.txt")):
        for name, text, *_ in read_entries(listing):
            if not (audio := listing.with_name(f"{name}.flac")).exists():
                raise RecipeError(f"{listing} lists {name}, whose audio is missing. Unpack that part again.")
            yield {"audio_filepath": str(audio), "text": text, "speaker": name.partition("-")[0]}


def _download_and_unpack(url: str, folder: Path, wanted: Path) -> None:
    """Keep the archive in `folder`, and unpack it there. `wanted`, one of its folders, appears last."""
    archive = folder / url.rpartition("/")[2]
    scratch = folder / f".partial-{archive.name}"
    folder.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)
    _download(url, archive)
    try:
        _unpack(archive, scratch)
        unpacked = scratch / wanted.relative_to(folder)
        wanted.parent.mkdir(parents=True, exist_ok=True)
        for path in list(unpacked.parent.iterdir()):  # such as the licence and the list of speakers
            if path != unpacked and not (wanted.parent / path.name).exists():
                path.rename(wanted.parent / path.name)
        unpacked.rename(wanted)
    except EOFError:  # to lhotse, a connection that closes early looks like the end of the file
        raise RecipeError(
            f"The download of {url} broke off after {archive.stat().st_size:,} bytes. Run again to continue it. "
            f"If it gets no further, remove {archive}."
        ) from None
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error) as error:
        archive.unlink()
        raise RecipeError(f"{archive} was damaged ({error}), and has been removed. Run again to download it.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _download(url: str, archive: Path) -> None:
    from lhotse.utils import resumable_download

    usual_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_LONGEST_SILENCE_SECONDS)  # lhotse sets none, and would wait for ever
    try:
        resumable_download(url, archive)
    except (OSError, http.client.HTTPException) as error:
        raise RecipeError(
            f"Could not download {url} to {archive}: {error}. Run again to continue, or pass --corpus-dir."
        ) from None
    finally:
        socket.setdefaulttimeout(usual_timeout)


def _unpack(archive: Path, folder: Path) -> None:
    from lhotse.utils import safe_extract

    with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
        safe_extract(tar, folder)
        # tarfile takes a damaged header for the end, and stops short of gzip's checksum.
        while stream.read(_CHUNK_BYTES):
            pass
