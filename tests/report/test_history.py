import math
import subprocess
import sys

from recipe_guard.common.history import HISTORY_FILE, History, Scanned, read_history


def test_a_resumed_run_replaces_the_points_that_it_goes_back_over(tmp_path):
    history = History(tmp_path)
    history.started(1)
    for step in (10, 20, 30):
        history.losses("train", step, {"loss": 1.0}, 0.1)
    history.losses("valid", 30, {"loss": 2.0})
    with (tmp_path / HISTORY_FILE).open("ab") as file:
        file.write(b'{"kind": "tra')  # killed in mid-line
    assert not read_history(tmp_path).has_ended

    history.started(21)
    history.scanned([Scanned(2.0, 8, 5)], chosen=True)
    history.losses("train", 30, {"loss": math.inf}, 0.1)
    history.ended(KeyboardInterrupt())
    past = read_history(tmp_path)
    assert [point.step for point in past.train] == [10, 20, 30]
    assert math.isnan(past.train[-1].losses["loss"])
    assert (past.valid, past.first_steps, past.scan) == ([], [1, 21], [Scanned(2.0, 8, 5)])
    assert (past.has_ended, past.error) == (True, "KeyboardInterrupt")


def test_recording_needs_neither_torch_nor_the_report_s_libraries():
    code = "import sys, recipe_guard.common.history; print(*{'torch', 'matplotlib', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
