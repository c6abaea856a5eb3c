import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from commands import ROOT


def test_the_wheel_holds_the_whole_package_and_writes_a_report_without_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        shipped = set(wheel.namelist())
    files = (path for path in ROOT.glob("recipe_guard/**/*") if path.is_file() and "__pycache__" not in path.parts)
    assert {str(path.relative_to(ROOT)) for path in files} <= shipped
    assert {".j2", ".css", ".flac"} <= {os.path.splitext(name)[1] for name in shipped}

    stored = shutil.copytree(ROOT / "tests/formats/v1", tmp_path / "v1", ignore=shutil.ignore_patterns("batches"))
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-m", "recipe_guard", "report"], cwd=stored, env=environment, check=True)
    assert "<svg" in (stored / "exp/report.html").read_text()
