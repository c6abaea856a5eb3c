"""k2's table of symbols and ids, as in `tokens.txt` and `words.txt`."""

from pathlib import Path

from recipe_guard.plugin.k2_shim.absent import Partial


class SymbolTable(Partial):
    """Look up an id to get its symbol, and a symbol to get its id. Id 0 is always there."""

    def __init__(self, eps: str = "<eps>") -> None:
        # icefall reads these two under k2's names.
        self._id2sym, self._sym2id = {0: eps}, {eps: 0}
        self.eps = eps

    @staticmethod
    def from_str(s: str) -> "SymbolTable":
        symbol_of: dict[int, str] = {}
        for number, line in enumerate(s.split("\n"), 1):
            match line.split():
                case []:
                    pass
                case [symbol, index] if index.isdecimal() and int(index) not in symbol_of:
                    symbol_of[int(index)] = symbol
                case _:
                    raise ValueError(f"Line {number} of a symbol table is {line!r}; expected a symbol and a new id.")
        table = SymbolTable(symbol_of.get(0, "<eps>"))
        for key, symbol in symbol_of.items():
            if table.add(symbol, key) != key:
                raise ValueError(f"A symbol table gives {symbol!r} two ids, {table[symbol]} and {key}.")
        return table

    @staticmethod
    def from_file(filename: str | Path) -> "SymbolTable":
        return SymbolTable.from_str(Path(filename).read_text(encoding="utf-8"))

    def to_str(self) -> str:
        return "".join(f"{self._id2sym[index]} {index}\n" for index in self.ids)

    def to_file(self, filename: str | Path) -> None:
        Path(filename).write_text(self.to_str(), encoding="utf-8")

    def add(self, symbol: str, index: int | None = None) -> int:
        """The symbol's id. A new symbol gets `index`, or else the id after the highest."""
        if symbol not in self._sym2id:
            index = max(self._id2sym) + 1 if index is None else index
            if index in self._id2sym:
                raise ValueError(f"{symbol!r} cannot have id {index}, which belongs to {self._id2sym[index]!r}.")
            self._id2sym[index], self._sym2id[symbol] = symbol, index
        return self._sym2id[symbol]

    def get(self, k: int | str) -> str | int:
        return self._id2sym[k] if isinstance(k, int) else self._sym2id[k]

    __getitem__ = get

    @property
    def ids(self) -> list[int]:
        return sorted(self._id2sym)

    @property
    def symbols(self) -> list[str]:
        return sorted(self._sym2id)

    def __contains__(self, item: int | str) -> bool:
        return item in self._id2sym or item in self._sym2id

    def __len__(self) -> int:
        return len(self._id2sym)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymbolTable) and self._id2sym == other._id2sym
