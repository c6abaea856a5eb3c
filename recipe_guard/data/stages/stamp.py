"""What a finished stage leaves in `DATA/.stages`: what it was made from, and the state of each file that it made."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import file_digest, file_version, read_json, write_json
from recipe_guard.data.layout import DataDir

STAGES = ("import", "fbank", "bpe", "limits")


@dataclass
class Stamp:
    fingerprint: str
    retry: bool  # the next run is not to be skipped
    perishable: list[str]  # removed when this stage or an earlier one runs again
    outputs: list[str]
    # Earlier releases wrote none of the rest.
    states: dict[str, Any] | None = None  # of each output but the ledgers, which later stages rewrite
    ledgers: dict[str, Any] = field(default_factory=dict)
    borrowed: list[str] = field(default_factory=list)  # inputs that lie among our audio and archives
    totals: list[str] = field(default_factory=list)
    within_budget: bool = True

    @classmethod
    def read(cls, data: DataDir, stage: str) -> "Stamp | None":
        """None if the stage has not finished, or its stamp is damaged."""
        try:
            return cls(**read_json(stamp_path(data, stage)))
        except (FileNotFoundError, RecipeError, TypeError):
            return None

    def write(self, data: DataDir, stage: str) -> None:
        write_json(stamp_path(data, stage), vars(self))


def stamp_path(data: DataDir, stage: str) -> Path:
    return data.state / f"{stage}.json"


def stamps(data: DataDir) -> dict[str, Stamp]:
    return {stage: stamp for stage in STAGES if (stamp := Stamp.read(data, stage))}


def states_of(data: DataDir, names: Iterable[str]) -> dict[str, Any]:
    """By name under the root: size and time for audio and archives, a digest for the rest, or None if it is gone."""
    bulky = tuple(f"{folder.relative_to(data.root)}/" for folder in (data.features, data.decoded_audio))

    def state(name: str) -> Any:
        try:
            return list(file_version(data.root / name)) if name.startswith(bulky) else file_digest(data.root / name)
        except FileNotFoundError:
            return None

    return {name: state(name) for name in names}


def changed_files(data: DataDir, states: dict[str, Any]) -> list[str]:
    return [name for name, state in states_of(data, states).items() if state != states[name]]
