import shutil

import pytest
from builders import WORDS_MODEL
from commands import run


@pytest.fixture(scope="session")
def exported(once, prepared):
    """An experiment that was decoded and exported. Not to be changed."""

    def build(folder):
        exp = shutil.copytree(WORDS_MODEL / "exp", folder / "exp", ignore=shutil.ignore_patterns("decode"))
        run("decode", "--exp-dir", exp, "--data-dir", prepared, "--bpe-model", exp / "bpe.model")
        (folder / "printed").write_text(run("export", "--exp-dir", exp, "--data-dir", prepared, "--int8", "true").out)

    return once("exported", build) / "exp"


@pytest.fixture
def exp(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "exp")
