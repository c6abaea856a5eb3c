"""The one writer of results, and the one log that it keeps its record in."""

import gzip
import os
from dataclasses import dataclass

import pytest
from commands import Process

from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.files import MAX_ROW_BYTES, PARTIAL, append_row, appended_rows, locked, read_jsonl
from recipe_guard.common.options import COUNT, POSITIVE, automatic, check_values, option, switch
from recipe_guard.common.outputs import RECORD_FILE, OutputFolder


def write(folder, files, result="score", **options):
    with OutputFolder(folder, **options).writing(result, last="score.json") as staging:
        for name, text in files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != RECORD_FILE)
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_a_result_replaces_its_own_earlier_files_and_no_others(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write(tmp_path, {"other.txt": "0"}, result="other")
    write(tmp_path, {"a.txt": "1", "deep/b.txt": "1", os.fsdecode(b"caf\xe9 %41"): "1"})
    write(tmp_path, {"a.txt": "2"})
    assert contents(tmp_path) == {"notes.txt": "mine", "other.txt": "0", "a.txt": "2"}
    OutputFolder(tmp_path).remove("score")
    assert contents(tmp_path) == {"notes.txt": "mine", "other.txt": "0"}


@pytest.mark.parametrize("name", ["replaced.txt", "stale.txt", "new.txt"])
def test_a_users_file_stops_the_result_or_is_set_aside(tmp_path, name):
    write(tmp_path, {"replaced.txt": "1", "stale.txt": "1"})
    (tmp_path / name).write_text("mine")
    before, files = contents(tmp_path), {"replaced.txt": "2", "new.txt": "2"}
    with pytest.raises(UsageError, match=f"{name} would be written over"):
        write(tmp_path, files)
    assert contents(tmp_path) == before
    write(tmp_path, files, set_aside=True)
    assert contents(tmp_path) == files | {f"{name}.~1~": "mine"}


def test_a_users_file_does_not_become_ours_by_being_equal(tmp_path):
    (tmp_path / "a.txt").write_text("ONE")
    write(tmp_path, {"a.txt": "ONE"})
    with pytest.raises(UsageError):
        write(tmp_path, {"a.txt": "TWO"})


def test_a_link_is_the_users(tmp_path):
    (tmp_path / "a.txt").symlink_to("nowhere")
    with pytest.raises(UsageError):
        write(tmp_path, {"a.txt": "1"})


def test_a_failure_leaves_the_earlier_result_whole(tmp_path):
    write(tmp_path, {"a.txt": "1"})
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(FileNotFoundError):
            write(folder, {"a.txt": "2", "no/such/folder": "2"})
    assert contents(tmp_path) == {"a.txt": "1"}
    assert sorted(os.listdir(tmp_path)) == [RECORD_FILE, "a.txt"]


def test_a_result_that_was_cut_off_has_no_marker_and_can_be_written_again(tmp_path):
    write(tmp_path, {"a.txt": "1", "score.json": "1"})
    (tmp_path / "deep").write_text("in the way of a folder")
    with pytest.raises(FileExistsError):
        write(tmp_path, {"a.txt": "2", "score.json": "2", "deep/b.txt": "2"})
    assert "score.json" not in contents(tmp_path)
    write(tmp_path, {"a.txt": "3", "score.json": "3"})
    assert contents(tmp_path) == {"a.txt": "3", "score.json": "3", "deep": "in the way of a folder"}


def test_a_torn_row_costs_only_itself(tmp_path):
    append_row(log := tmp_path / "log", {"n": 1})
    log.write_bytes(log.read_bytes() + b'{"n": ')
    append_row(log, {"n": 3})
    assert list(appended_rows(log)) == [{"n": 1}, {"n": 3}]


def test_an_endless_line_is_refused(tmp_path):
    (path := tmp_path / "rows.gz").write_bytes(gzip.compress(b"1" * (MAX_ROW_BYTES // 16), 1) * 1000)
    with pytest.raises(RecipeError, match=r"rows\.gz:1: the line is longer than the limit"):
        list(read_jsonl(path))


def _killed_while_writing(folder):
    with OutputFolder(folder).writing("score") as staging:
        (staging / "half.txt").touch()
        os._exit(9)


def test_only_what_a_killed_writer_left_is_cleared(tmp_path):
    Process(_killed_while_writing, tmp_path).wait()
    (abandoned,) = tmp_path.iterdir()
    (about_to_lock := tmp_path / f"{PARTIAL}new").mkdir()
    with OutputFolder(tmp_path).writing("report") as staging:
        (staging / "report.html").write_text("whole")
        Process(OutputFolder.remove_abandoned, OutputFolder(tmp_path)).wait().expecting(0)
    assert contents(tmp_path) == {"report.html": "whole"}
    assert about_to_lock.exists()
    assert not abandoned.exists()


@dataclass(frozen=True)
class Options:
    beam: int = option(4, COUNT, "")
    scale: float | None = automatic(POSITIVE, "X", "")
    fast: bool = switch(True, "")
    __post_init__ = check_values


@pytest.mark.parametrize("wrong", [{"beam": 0}, {"beam": 1.5}, {"beam": None}, {"scale": float("nan")}, {"fast": 7}])
def test_options_are_checked_in_python_as_on_the_command_line(wrong):
    assert Options(beam="2", scale="auto", fast="false") == Options(2, None, False)
    with pytest.raises(UsageError, match=f"Invalid value for {next(iter(wrong))}"):
        Options(**wrong)


def test_a_downloaded_folder_cannot_reach_the_files_beside_it(tmp_path):
    (mine := tmp_path / "mine.txt").write_text("mine")
    write(tmp_path / "download", {"a.txt": "mine"})
    record = tmp_path / "download" / RECORD_FILE
    record.write_text(record.read_text().replace("a.txt", "../mine.txt"))
    (tmp_path / "download/.lock").symlink_to(mine)
    with locked(tmp_path / "download"):
        write(tmp_path / "download", {"b.txt": "new"})
    assert mine.read_text() == "mine"
