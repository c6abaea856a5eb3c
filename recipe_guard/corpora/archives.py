"""Downloading a .tar.gz, and unpacking it whole or not at all."""

import gzip
import http.client
import shutil
import socket
import tarfile
import zlib
from pathlib import Path

from recipe_guard.common.errors import RecipeError

_LONGEST_SILENCE_SECONDS = 120
_CHUNK_BYTES = 2**20


def download_and_unpack(url: str, folder: Path, wanted: Path) -> None:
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
