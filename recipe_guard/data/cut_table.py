"""A cuts manifest in memory, as columns, at a fraction of the cost of lhotse's objects."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import orjson

from recipe_guard.common.corpora import Corpora, corpus_of
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.features import num_frames
from recipe_guard.common.files import Json, numbered_lines
from recipe_guard.models.tokenizer import Tokenizer

AUDIO_HASH = "audio_hash"  # a custom field of a supervision: the fingerprint of its features


def text_of(cut: Json) -> str | None:
    """None unless the cut has exactly one transcript."""
    supervisions = cut.get("supervisions", [])
    return supervisions[0].get("text") if len(supervisions) == 1 else None


def source_of(cut: Json) -> str:
    """The line of the user's files that the cut came from, if known."""
    return _custom(cut, "source")


def audio_hash_of(cut: Json) -> str:
    """Empty unless our preparation computed it."""
    return _custom(cut, AUDIO_HASH)


def _custom(cut: Json, name: str) -> str:
    supervisions = cut.get("supervisions") or [{}]
    return str((supervisions[0].get("custom") or {}).get(name, ""))


@dataclass
class CutTable:
    ids: list[str] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    texts: list[str | None] = field(default_factory=list)
    audio_hashes: list[str] = field(default_factory=list)
    lines: list[bytes] = field(default_factory=list)

    @classmethod
    def read(cls, *paths: Path) -> "CutTable":
        table = cls()
        for path in paths:
            for number, line in numbered_lines(path):
                try:
                    cut = orjson.loads(line)
                    name, seconds, text = cut["id"], float(cut["duration"]), text_of(cut)
                except (ValueError, KeyError, TypeError) as error:
                    raise RecipeError(
                        f"{path}:{number} is not a cut as preparation writes them ({error!r}). "
                        "Remove the file and run `recipe-guard prepare` again."
                    ) from None
                table.ids.append(name)
                table.seconds.append(seconds)
                table.texts.append(text)
                table.audio_hashes.append(audio_hash_of(cut))
                table.lines.append(line)
        return table

    def __len__(self) -> int:
        return len(self.ids)

    def by_corpus(self, corpora: Corpora) -> dict[str, "CutTable"]:
        if not corpora:
            return {"": self}
        rows = defaultdict(list)
        for row, name in enumerate(self.ids):
            rows[corpus_of(name, corpora)].append(row)
        columns = vars(self).values()
        return {corpus: CutTable(*([each[row] for row in own] for each in columns)) for corpus, own in rows.items()}

    def frames(self, row: int) -> int:
        return num_frames(self.seconds[row])

    def cut(self, row: int) -> Json:
        return dict(orjson.loads(self.lines[row]))

    def source(self, row: int) -> str:
        return source_of(self.cut(row))

    def tokens(self, tokenizer: Tokenizer) -> Iterator[list[int]]:
        return (tokenizer.encode([text or ""])[0] for text in self.texts)
