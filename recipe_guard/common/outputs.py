"""The one writer of results. It replaces or removes only what it wrote itself and nobody has edited since."""

import itertools
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, unquote

from recipe_guard.common.errors import UsageError
from recipe_guard.common.files import PARTIAL, Json, append_row, appended_rows, digest, file_digest, is_locked, locked

log = logging.getLogger(__name__)

RECORD_FILE = ".written.jsonl"
_STAGING = "files"


class OutputFolder:
    """A folder that holds results, and perhaps the user's files too.

        with OutputFolder(out_dir).writing("score", last="score.json") as staging:
            write_json(staging / "score.json", score)

    A file in the way that is not ours stops the command. With `set_aside`, it is renamed instead, which suits
    the folders of an experiment, where the user has no other name to choose.
    """

    def __init__(self, path: Path, set_aside: bool = False, fingerprint: Callable[[Path], str] = file_digest) -> None:
        self.path, self._set_aside, self._fingerprint = path, set_aside, fingerprint
        self._digests: defaultdict[str, set[str]] = defaultdict(set)  # of all that was ever written under a name
        self._names: defaultdict[str, set[str]] = defaultdict(set)  # of each result's files
        for row in appended_rows(path / RECORD_FILE):
            self._remember(row)

    def adopt(self, result: str, files: Mapping[str, str]) -> None:
        """Take for ours the files of a result that has its own record of their digests."""
        self._remember({"result": digest(result), "files": files})

    def is_ours(self, name: str) -> bool:
        """Whether the file is as we wrote it."""
        return name in self._digests and not self._foreign([name])

    def check(self, names: Iterable[str]) -> None:
        """Refuse now, and not after the work, what `writing` would refuse."""
        if not self._set_aside and (foreign := self._foreign(names)):
            others = f" (and {len(foreign) - 1:,} more)" if len(foreign) > 1 else ""
            raise UsageError(
                f"{self.path / foreign[0]}{others} would be written over, and recipe_guard did not write it, "
                "or it was edited since. Nothing was changed. Move it away, or write somewhere else."
            )

    @contextmanager
    def writing(self, result: str, last: str | None = None) -> Iterator[Path]:
        """Yield an empty folder. If the block succeeds, its files take the place of the earlier ones of `result`.

        `last` is the file that marks the result as whole: the old one goes first, and the new one comes last.
        """
        self.check(self._names[digest(result)])
        scratch, is_new = self.path / f"{PARTIAL}{digest(result)}", not self.path.exists()
        with locked(scratch):
            try:
                shutil.rmtree(staging := scratch / _STAGING, ignore_errors=True)  # of a run that was killed
                staging.mkdir()
                yield staging
                self._publish(result, staging, last)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
                if is_new:
                    with suppress(OSError):  # unless it is empty
                        self.path.rmdir()

    def remove(self, result: str) -> None:
        if self._names[digest(result)]:
            with self.writing(result):
                pass

    def remove_abandoned(self) -> None:
        """Clear what killed writers left. One without a staging folder may be alive, and about to take its lock."""
        for staging in list(self.path.glob(f"{PARTIAL}*/{_STAGING}")):
            if not is_locked(staging.parent):
                shutil.rmtree(staging.parent, ignore_errors=True)

    def _publish(self, result: str, staging: Path, last: str | None) -> None:
        files = {
            str(path.relative_to(staging)): self._fingerprint(path) for path in staging.rglob("*") if path.is_file()
        }
        stale = [name for name in self._names[digest(result)] - files.keys() if os.path.lexists(self.path / name)]
        for name in self._foreign(files):
            if self._digest(name) == files[name]:  # it stays as it is, and stays the user's
                del files[name]
        self.check([*files, *stale])
        for name in self._foreign([*files, *stale]):
            keep_aside(self.path / name)

        # First, so that whatever a kill leaves, old or new, is known to be ours.
        row = {"result": digest(result), "files": {quote(os.fsencode(name)): each for name, each in files.items()}}
        append_row(self.path / RECORD_FILE, row)
        self._remember(row)
        for name in [*(files.keys() & {last}), *stale]:
            (self.path / name).unlink(missing_ok=True)
        for name in sorted(files, key=lambda name: name == last):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            with (staging / name).open("rb") as file:
                os.fsync(file.fileno())
            (staging / name).replace(self.path / name)

    def _remember(self, row: Json) -> None:
        for quoted, content in row["files"].items():
            name = unquote(quoted, errors="surrogateescape")  # a file's name need not be UTF-8, and JSON must
            if not os.path.isabs(name) and ".." not in name.split("/"):  # the folder may be a download
                self._names[row["result"]].add(name)
                self._digests[name].add(content)

    def _foreign(self, names: Iterable[str]) -> list[str]:
        present = (name for name in names if os.path.lexists(self.path / name))
        return sorted(name for name in present if self._digest(name) not in self._digests[name])

    def _digest(self, name: str) -> str | None:
        path = self.path / name
        return self._fingerprint(path) if path.is_file() and not path.is_symlink() else None


def keep_aside(path: Path) -> None:
    """Give a file that is in the way a numbered name, as `cp --backup` does."""
    backups = (path.with_name(f"{path.name}.~{number}~") for number in itertools.count(1))
    backup = next(backup for backup in backups if not os.path.lexists(backup))
    log.info(f"Keeping {path} as {backup.name}: it may hold changes of yours.")
    path.rename(backup)
