"""icefall's `Lexicon` insists on L.pt, which a BPE model's CTC training and decoding never use."""

import re
from pathlib import Path
from typing import Any

from recipe_guard.common.errors import RecipeError
from recipe_guard.plugin.script.patching import Script


def do_without_graphs(script: Script) -> None:
    if not isinstance(original := script.get("Lexicon"), type):
        return

    class SymbolsOnly(original):  # type: ignore[misc, valid-type]
        def __init__(self, lang_dir: Path) -> None:
            import k2

            self._lang_dir, self.disambig_pattern = lang_dir, re.compile(r"#\d+$")
            self.token_table, self.word_table = (
                k2.SymbolTable.from_file(lang_dir / name) for name in ("tokens.txt", "words.txt")
            )

        @property
        def L_inv(self) -> Any:
            raise RecipeError(f"This needs {self._lang_dir}/L.pt. Build it with the recipe's local/prepare_lang*.py.")

    def lexicon(lang_dir: str | Path, *args: Any, **kwargs: Any) -> Any:
        if any(Path(lang_dir, name).exists() for name in ("L.pt", "Linv.pt")):
            return original(lang_dir, *args, **kwargs)
        return SymbolsOnly(Path(lang_dir))

    vars(script.module)["Lexicon"] = lexicon
