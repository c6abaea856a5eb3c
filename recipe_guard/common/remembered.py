"""Results that take long to find, kept between the starts of a run. Losing them costs only that time."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import digest, read_json, write_json
from recipe_guard.common.version import __version__


class Remembered:
    def __init__(self, exp_dir: Path, name: str, *inputs: Any) -> None:
        """`inputs` is all that the result depends on."""
        self._path = exp_dir / ".remembered" / f"{name}-{digest(__version__, *inputs)}.json"

    def get(self) -> Any:
        with suppress(OSError, RecipeError):
            return read_json(self._path).get("result")

    def put(self, result: Any) -> None:
        with suppress(OSError, TypeError):  # or it holds what JSON cannot
            write_json(self._path, {"result": result})
