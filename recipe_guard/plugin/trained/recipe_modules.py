"""Importing a recipe's code into a program that is not that recipe's."""

import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch

from recipe_guard.losses.backend import import_k2
from recipe_guard.plugin import k2_shim
from recipe_guard.plugin.script.patching import explaining_import_errors, import_paths


class RecipeModules:
    """A recipe's modules have names such as `model` and `decoder`, which the program or a second recipe may use too.

    So they are in `sys.modules` only inside `importable`, as is the stand-in for k2.
    """

    def __init__(self, script: Path) -> None:
        self.script = script
        self._needs_stand_in = not import_k2("auto")
        self._names = {path.stem for path in script.parent.glob("*.py")} | {"icefall", "local"}
        self._names |= {"k2"} if self._needs_stand_in else set()
        self._modules: dict[str, ModuleType] = {}

    def get(self, name: str) -> ModuleType:
        with (
            self.importable(),
            explaining_import_errors(self.script.with_name(f"{name}.py")),
            warnings.catch_warnings(action="ignore", category=FutureWarning),
            # train.py sets both as it is imported, and the second can be set only once in a process.
            mock.patch.multiple(torch, set_num_threads=mock.DEFAULT, set_num_interop_threads=mock.DEFAULT),
        ):
            return importlib.import_module(name)

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Inside it, `import scaling` gives the module that the model was built from."""
        before = sys.path[:], sys.meta_path[:], sys.dont_write_bytecode
        programs_own = self._exchange(self._modules)
        sys.path[:], sys.dont_write_bytecode = import_paths(self.script), True
        try:
            if self._needs_stand_in:
                k2_shim.install()
            yield
        finally:
            sys.path[:], sys.meta_path[:], sys.dont_write_bytecode = before
            self._modules = self._exchange(programs_own)

    def _exchange(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        taken = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self._names}
        sys.modules.update(modules)
        return taken
