"""`DATA/shar/train.json`: which shards training reads, and which of their cuts."""

from dataclasses import asdict, dataclass
from pathlib import Path

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.faults import Fault
from recipe_guard.common.files import file_digest, read_json, write_json
from recipe_guard.data.layout import DataDir
from recipe_guard.data.shar.shards import Shard


@dataclass(frozen=True)
class IndexedShard:
    cuts: str  # relative to DATA/shar, or absolute for the user's own shards
    field: str  # "features" or "recording"
    tar: str
    version: str  # of the manifest
    count: int  # no cut from here on is used
    skipped: list[int]  # nor are these: import rejected them, changed them or moved them to dev

    def shard(self, folder: Path) -> Shard:
        return Shard(folder / self.cuts, {self.field: folder / self.tar})


@dataclass(frozen=True)
class Index:
    made_from: list[str]
    seconds: float
    shards: list[IndexedShard]
    unwritten: list[Fault]  # their features could not be read

    def save(self, data: DataDir) -> None:
        write_json(data.shar_index, asdict(self))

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
