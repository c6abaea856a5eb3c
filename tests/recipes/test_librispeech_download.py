"""Downloads from a server on loopback, which fails in the ways that real ones do."""

import io
import random
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from recipe_guard.common.errors import RecipeError
from recipe_guard.corpora import librispeech

FILES = {f"dev-clean/1/2/1-2-{n}.flac": random.Random(n).randbytes(50_000) for n in range(4)} | {"LICENSE.TXT": b"CC"}


def pack(files):
    with io.BytesIO() as packed:
        with tarfile.open(fileobj=packed, mode="w:gz") as tar:
            for name, content in files.items():
                member = tarfile.TarInfo(f"LibriSpeech/{name}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        return packed.getvalue()


ARCHIVE = pack(FILES)
HALF = len(ARCHIVE) // 2


class Handler(BaseHTTPRequestHandler):
    timeout = 100  # or it would share the client's

    def do_GET(self):
        fault = self.server.faults.pop(0) if self.server.faults else None
        start = 0 if fault == "ignores the range" else int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        self.server.starts.append(start)
        body = bytearray(ARCHIVE[start:])
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if fault == "flips a bit":
            body[HALF // 2 + 10_000] ^= 1
        self.wfile.write(body[:HALF] if fault in ("drops", "stalls") else body)
        if fault == "stalls":
            self.rfile.read()  # until the client gives up


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.starts = [], []
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(librispeech, "_ARCHIVES", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def get(folder):
    root = librispeech._root(folder, ["dev-clean"])
    librispeech._get(root, ["dev-clean"], librispeech._ARCHIVES)
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def assert_fails(folder, message):
    with pytest.raises(RecipeError, match=message):
        get(folder)
    assert {path.name for path in folder.iterdir()} <= {"dev-clean.tar.gz"}


def test_a_dropped_download_is_continued(server, tmp_path):
    server.faults = ["drops"]
    assert_fails(tmp_path, f"broke off after {HALF:,} bytes. Run again")
    assert get(tmp_path) == get(tmp_path) == FILES
    assert server.starts == [0, HALF]


def test_a_stalled_download_ends(server, tmp_path, monkeypatch):
    server.faults = ["stalls"]
    with monkeypatch.context() as patch:
        patch.setattr(librispeech, "_LONGEST_SILENCE_SECONDS", 1)
        assert_fails(tmp_path, "timed out.* Run again")
    assert get(tmp_path) == FILES


@pytest.mark.parametrize("fault", ["flips a bit", "ignores the range"])
def test_a_damaged_archive_is_downloaded_anew(server, tmp_path, fault):
    (tmp_path / "dev-clean.tar.gz").write_bytes(ARCHIVE[:1000])
    server.faults = [fault]
    assert_fails(tmp_path, "was damaged")
    assert get(tmp_path) == FILES


def test_a_part_that_was_being_unpacked_in_place_is_neither_trusted_nor_deleted(server, tmp_path):
    (tmp_path / ".librispeech-unpacking").write_text("dev-clean")
    (part := tmp_path / "LibriSpeech/dev-clean").mkdir(parents=True)
    with pytest.raises(RecipeError, match="only partly unpacked"):
        get(tmp_path)
    part.rmdir()
    assert get(tmp_path) == FILES
