import shutil

import pytest
from commands import run


@pytest.fixture(scope="session")
def decoded(once, prepared, trained):
    def build(folder):
        shutil.copytree(trained, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("decode"))
        run("decode", "--data-dir", prepared, "--exp-dir", folder)

    return once("decoded-for-reports", build)


@pytest.fixture
def exp(decoded, tmp_path):
    """A copy of a trained and scored experiment, for a test to spoil."""
    return shutil.copytree(decoded, tmp_path / "exp")
