"""Reading a `torch.save` archive without running any code that it names.

`weights_only=True` refuses the lhotse objects in icefall's batches, and torch 1.13 ignores `pickle_module`.
"""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


class _Inert:
    """Stands in for an object: it keeps the fields and has none of the behaviour."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def _view(storage: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: Any) -> Tensor:
    return storage.as_strided(size, stride, offset)


_DTYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_ALLOWED = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): _view,
    ("torch", "Size"): tuple,
    ("_codecs", "encode"): _Inert,  # how bytes are pickled
    ("__builtin__", "bytes"): _Inert,
    **{("torch", f"{name}Storage"): dtype for name, dtype in _DTYPES.items()},
}
_INERT_PACKAGES = ("lhotse", "numpy", "pathlib")


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._folder = archive, archive.namelist()[0].partition("/")[0]
        super().__init__(archive.open(f"{self._folder}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in _INERT_PACKAGES:
            return _Inert
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which has no place in a batch")
        return _ALLOWED[module, name]

    def persistent_load(self, storage: tuple[Any, ...]) -> Tensor:
        _, dtype, key, *_ = storage
        content = bytearray(self._archive.read(f"{self._folder}/data/{key}"))
        return torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)


def safe_load(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        return _Unpickler(archive).load()
