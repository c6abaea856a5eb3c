"""Logs and curves on a disk that takes no more. A limit on the size of files stands in for it."""

import logging
import resource
from contextlib import closing
from pathlib import Path

import pytest
from commands import Process

from recipe_guard.common.console import log_to_console, log_to_file, share_log_files
from recipe_guard.common.errors import exiting_on_errors

LIMIT_BYTES = 20_000  # leaves room for what the process prints


def _start():
    resource.setrlimit(resource.RLIMIT_FSIZE, (LIMIT_BYTES, LIMIT_BYTES))
    log_to_console()


def _log(is_shared):
    _start()
    if is_shared:
        Path("log").mkdir()
        logging.basicConfig(filename="log/log-train", level=logging.INFO, force=True)  # as icefall's scripts do
        share_log_files()
    else:
        log_to_file(Path("log"), "train")
    log = logging.getLogger("recipe_guard")
    log.handlers[-1].stream.write("x" * LIMIT_BYTES)
    for step in range(3):
        log.info(f"step {step}")
        if is_shared:
            logging.info("the script's own line")


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_log_that_cannot_grow_is_reported_once_and_the_console_goes_on(tmp_path, is_shared):
    printed = Process(_log, is_shared, cwd=tmp_path).wait().expecting(0).err
    assert printed.count(f"Could not write {tmp_path}/log/log-train") == 1
    assert "step 2" in printed


def _plot():
    from torch.utils.tensorboard import SummaryWriter

    _start()
    with exiting_on_errors(), closing(SummaryWriter("tensorboard")) as writer:
        for step in range(LIMIT_BYTES):
            writer.add_scalar("loss", 1.0, step)


def test_tensorboards_thread_leaves_no_traceback(tmp_path):
    assert "The disk is full" in Process(_plot, cwd=tmp_path).wait().expecting(1).err
