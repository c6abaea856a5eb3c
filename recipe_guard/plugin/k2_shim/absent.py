"""What a script gets when it asks for a part of k2 that the stand-in lacks."""

import sys
from types import ModuleType
from typing import Any, NoReturn

from recipe_guard.common.errors import RecipeError

# Python evaluates annotations on import, so these names must exist even where nothing builds a graph.
NAMED_IN_ANNOTATIONS = ("DenseFsaVec", "Fsa", "RnntDecodingStream")


class NeedsK2(RecipeError, AttributeError):
    """An AttributeError, so that `hasattr`, `inspect` and `pickle` can probe for names as they always do."""

    def __str__(self) -> str:
        return _explain(self.args[0])


def _explain(name: str) -> str:
    return (
        f"{name} needs the real k2. This process has recipe_guard's stand-in, which covers training a transducer "
        "and the searches that use no graph, such as greedy_search and modified_beam_search. Pick the k2 wheel for "
        "your torch and CUDA (https://k2-fsa.github.io/k2/installation/from_wheels.html), install it with pip, "
        "and leave out --backend builtin."
    )


class PartialModule(ModuleType):
    def __getattr__(self, name: str) -> NoReturn:
        raise NeedsK2(f"{self.__name__}.{name}")


class PartialType(type):
    def __getattr__(cls, name: str) -> NoReturn:
        raise NeedsK2(f"k2.{cls.__name__}.{name}")


class Partial(metaclass=PartialType):
    """The base of a class that has only some of its namesake's members."""

    def __getattr__(self, name: str) -> NoReturn:
        raise NeedsK2(f"k2.{type(self).__name__}.{name}")


def placeholder(name: str) -> type:
    """A class that can be named but not used."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NeedsK2(f"k2.{name}")

    return PartialType(name, (Partial,), {"__init__": refuse, "__module__": "k2"})


class ImportExplainer:
    """Explains `import k2.x` and `from k2 import x`, where Python would discard the message of an AttributeError."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if isinstance(sys.modules.get(name.rpartition(".")[0]), PartialModule):
            raise ImportError(_explain(name), name=name)
