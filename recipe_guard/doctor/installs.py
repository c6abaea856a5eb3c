"""What is installed, as far as that shows without importing it, and the lines that install it."""

import re
import shlex
import shutil
import sys
from importlib import metadata
from pathlib import Path

K2_WHEELS = "https://k2-fsa.github.io/k2"


def version_of(distribution: str) -> str:
    try:
        return metadata.version(distribution) or ""
    except metadata.PackageNotFoundError:
        return ""


def release(version: str) -> tuple[int, ...]:
    """(2, 13, 0) of 2.13.0+cpu."""
    numbers = re.match(r"[0-9]+(\.[0-9]+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def torch_that_k2_wants() -> str:
    requirements = (metadata.requires("k2") or []) if version_of("k2") else []
    pins = (re.match(r"torch\s*\(?==\s*([0-9.]+)", requirement) for requirement in requirements)
    return next((pin[1] for pin in pins if pin), "")


def cuda_that_k2_wants() -> str:
    label = re.search(r"\+cuda([0-9]+\.[0-9]+)", version_of("k2"))
    return label[1] if label else ""


def pip() -> str:
    """The pip of this environment, which need not be the active one."""
    found = shutil.which("pip")
    is_ours = found and Path(found).parent == Path(sys.executable).parent
    return "pip" if is_ours else f"{shlex.quote(sys.executable)} -m pip"


def pip_install(*arguments: str) -> str:
    return f"{pip()} install {shlex.join(arguments)}"


def k2_install(torch_version: str, cuda_version: str | None, wheels: str = K2_WHEELS) -> str:
    """A k2 version holds its build date, as in 1.24.3.dev20230718+cuda11.7.torch2.0.1, so the line looks it up."""
    page = f"{wheels}/{'cuda' if cuda_version else 'cpu'}.html"
    build = f"+{f'cuda{cuda_version}' if cuda_version else 'cpu'}.torch{torch_version.partition('+')[0]}"
    newest = f"{pip()} index versions k2 --pre --no-index -f {page} | grep -ow '[^ (]*{build}' | head -1"
    return f'{pip()} install -f {page} "k2==$({newest})"'
