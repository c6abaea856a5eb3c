"""Progress bars on a terminal, plain lines everywhere else."""

import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_package_log = logging.getLogger("recipe_guard")
_SECONDS_BETWEEN_PROGRESS_LINES = 30
_reported_errnos: set[int | None] = set()


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname} "
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {level}{super().format(record)}"


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # a third of the time that `--help` takes

        tqdm.write(self.format(record), file=sys.stderr)


def _add_handler(handler: logging.Handler) -> None:
    handler.setFormatter(_Formatter())
    _package_log.addHandler(handler)


def _report_failed_write(what: str, error: OSError) -> None:
    """Once for each cause, and on the console alone."""
    if error.errno not in _reported_errnos:
        _reported_errnos.add(error.errno)
        message = f"Could not write {what}: {error.strerror}."
        console = _AboveBars()
        console.setFormatter(_Formatter())
        console.handle(logging.makeLogRecord({"msg": message, "levelno": logging.WARNING, "levelname": "WARNING"}))


def _explain_failed_writes(handler: logging.FileHandler) -> logging.FileHandler:
    """logging's own way is a traceback for every line that a full disk refuses."""

    def handle_error(record: logging.LogRecord) -> None:
        if isinstance(error := sys.exception(), OSError):
            _report_failed_write(handler.baseFilename, error)
        else:
            type(handler).handleError(handler, record)

    handler.handleError = handle_error  # type: ignore[method-assign]
    return handler


def _explain_failed_thread(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's writer is a thread. It also hands its error to the next caller."""
    if isinstance(failure.exc_value, OSError) and type(failure.thread).__module__.startswith("tensorboard."):
        _report_failed_write("TensorBoard's file", failure.exc_value)
    else:
        threading.__excepthook__(failure)


def log_to_console(level: int = logging.INFO) -> None:
    _package_log.handlers.clear()
    _package_log.setLevel(level)
    _package_log.propagate = False
    _add_handler(_AboveBars())
    threading.excepthook = _explain_failed_thread


def log_to_file(folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"log-{name}-{time.strftime('%Y-%m-%d-%H-%M-%S')}"
    _add_handler(_explain_failed_writes(logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")))


def share_log_files() -> None:
    """Write also to the files that another program's logging has opened."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.FileHandler):
            _package_log.addHandler(_explain_failed_writes(handler))


def progress(items: Iterable[T], title: str, total: int, done: int = 0) -> Iterator[T]:
    if sys.stderr.isatty() and _package_log.isEnabledFor(logging.INFO):
        from tqdm import tqdm

        yield from tqdm(items, desc=title, total=total, initial=done, leave=False, dynamic_ncols=True)
        return
    last_line = time.monotonic()
    for count, item in enumerate(items, start=done + 1):
        yield item
        if time.monotonic() - last_line > _SECONDS_BETWEEN_PROGRESS_LINES:
            _package_log.info(f"{title}: {count:,} of {total:,}")
            last_line = time.monotonic()


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('tch', 's')) else 's'}"


def some(names: Sequence[str], most: int = 5) -> str:
    """'a, b, c and 7 more'."""
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def hours(seconds: float) -> str:
    return f"{seconds / 3600:,.{2 if seconds >= 3600 else 4}f} h"
