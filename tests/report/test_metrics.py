import unicodedata

from builders import kaldi_dir
from commands import run
from pages import report

from recipe_guard.data.layout import DataDir
from recipe_guard.data.references import Reference, write_references


def page_of(tmp_path, **files):
    kaldi_dir(tmp_path, **files)
    speakers = ("--utt2spk", tmp_path / "utt2spk") if "utt2spk" in files else ()
    run("score", tmp_path / "ref", tmp_path / "hyp", *speakers, "--out-dir", tmp_path / "exp/decode/test/search")
    data = DataDir(tmp_path / "data")
    write_references(data.references("test"), [Reference(*line.split(maxsplit=1), "") for line in files["ref"]])
    return report(data.root, tmp_path / "exp")


def test_a_script_without_spaces_is_judged_by_its_cer(tmp_path):
    ref, hyp = [f"{name} 零一二三四五六七八九" for name in "abc"], [f"{name} 零一二三四五六七八八" for name in "abc"]
    page = page_of(tmp_path, ref=ref, hyp=hyp, utt2spk=["a li", "b li", "c wang"])
    assert page.verdict == ("done", "Every utterance of test is scored")
    assert "10.00% CER 95% interval 10.00 to 10.00" in page["header"]
    assert "1 error in 10 characters 零 一 二 三 四 五 六 七 八 九 八" in page["errors"]
    assert "highest CER li 2 / 20 10.00%" in page["errors"]


def test_decomposed_references_are_neither_errors_nor_out_of_date(tmp_path):
    page = page_of(tmp_path, ref=[unicodedata.normalize("NFD", "a tiếng Việt")], hyp=["a tiếng Việt"])
    assert page.verdict == ("done", "Every utterance of test is scored")
    assert "The worst utterances" not in page["errors"]
