"""A result folder, read back: that of any release, and of an icefall script under the plugin."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path

from recipe_guard.common.errors import RecipeError, first_line
from recipe_guard.common.files import Json, numbered_lines, read_json
from recipe_guard.scoring.error_rates import ErrorRate

_RECOGS_LINE = re.compile(r"(.*?):\t(ref|hyp)=(\[.*\])\s*")


@dataclass(frozen=True)
class StoredResult:
    folder: Path
    references: dict[str, str]  # by id, as they were scored
    hypotheses: dict[str, str]
    missing: list[str]
    rate: ErrorRate
    speakers: dict[str, ErrorRate]
    hotwords: list[str]
    is_of_first_release: bool  # which counted words in any script, and told NFC from NFD

    @classmethod
    def read(cls, folder: Path) -> "StoredResult":
        result: Json = {"speakers": {}, "hotwords": {"phrases": []}} | read_json(path := folder / "score.json")
        try:
            rate, speakers = ErrorRate.of(result), ErrorRate.by_speaker(result)
            expected, missing = int(result["expected"]), list(map(str, result["missing"]))
            hotwords = list(map(str, result["hotwords"]["phrases"]))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RecipeError(f"{path} is not a score as recipe_guard writes it ({error!r}). Decode again.") from None
        references, hypotheses = _read_recogs(recogs := folder / "recogs.txt")
        if len(references) != expected or references.keys() != hypotheses.keys():
            raise RecipeError(
                f"{recogs} has {len(references):,} references and {len(hypotheses):,} hypotheses, but {path.name} "
                f"is of {expected:,} utterances. Decode again."
            )
        return cls(folder, references, hypotheses, missing, rate, speakers, hotwords, "metric" not in result)


def _read_recogs(path: Path) -> tuple[dict[str, str], dict[str, str]]:
    texts: dict[str, dict[str, str]] = {"ref": {}, "hyp": {}}
    for number, line in numbered_lines(path):
        try:
            if match := _RECOGS_LINE.fullmatch(line.decode()):
                texts[match[2]][match[1]] = " ".join(ast.literal_eval(match[3]))
        except (SyntaxError, ValueError, TypeError) as error:
            raise RecipeError(f"{path}:{number} holds no list of words ({first_line(error)}). Decode again.") from None
    return texts["ref"], texts["hyp"]
