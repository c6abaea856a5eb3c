"""Resuming work that was killed."""

from pathlib import Path
from typing import Any

import orjson


class Journal:
    """The results of finished jobs, appended as they arrive, so that a killed stage carries on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.results: dict[str, Any] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        with path.open("r+b") as file:
            whole = 0
            for line in file:
                try:
                    key, result = orjson.loads(line if line.endswith(b"\n") else b"")
                except (ValueError, TypeError):  # the write that a kill or a full disk cut short
                    break
                self.results[key] = result
                whole += len(line)
            if whole < path.stat().st_size:
                file.truncate(whole)

    def add(self, key: str, result: Any) -> None:
        with self._path.open("ab") as file:
            file.write(orjson.dumps([key, result], option=orjson.OPT_APPEND_NEWLINE))
