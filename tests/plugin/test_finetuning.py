"""Starting from a trained model, with either trainer."""

import pytest
import torch
from builders import WORDS_MODEL, append, speak, speech_dir, wav
from commands import prepare, run, script
from scripts import TOY, checkpoint
from test_both_trainers import icefall_train

from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import read_json
from recipe_guard.common.history import read_history
from recipe_guard.experiment.finetuning import load_initial_weights

BASE = WORDS_MODEL / "exp"
QUICK = "--num-epochs", 1, "--max-duration", 8


@pytest.fixture
def sources(tmp_path):
    return "--train", speech_dir(tmp_path / "train", 20), "--dev", speech_dir(tmp_path / "dev", 6)


def add_unspellable(folder, count):
    for number in range(count):
        path = wav(folder / f"new-{number}.wav", speak("GO LEFT RIGHT"))
        append(folder, wav_scp=f"new-{number} {path}", text=f"new-{number} GO ÜBER", utt2spk=f"new-{number} new")


@pytest.mark.slow
def test_run_takes_the_tokenizer_and_weights_and_reports_before_and_after(sources, tmp_path):
    flags = *sources, "--test", tmp_path / "dev", *QUICK, "--suspects", "false", "--finetune-from", BASE
    done = script("run.sh", *flags, cwd=tmp_path)
    assert (tmp_path / "data/lang_bpe/bpe.model").read_bytes() == (BASE / "bpe.model").read_bytes()
    assert "random weights" not in done.err
    history = read_history(tmp_path / "exp")
    assert [point.epoch for point in history.dev] == [0, 1]
    assert all(percent < 20 for point in history.dev for percent in point.percent.values())  # 100 from scratch
    assert history.settings.base_lr == 0.001
    page = (tmp_path / "exp/report.html").read_text()
    assert "Before fine-tuning" in page
    assert "run.sh --train" in page
    (of_base,) = map(read_json, tmp_path.glob("exp/decode/*/base/score.json"))
    assert (of_base["base"]["method"], of_base["checkpoints"], of_base["wer"]) == ("greedy_search", ["epoch-13.pt"], 0)


@pytest.mark.slow
def test_text_that_the_base_cannot_spell_stops_it_and_a_new_tokenizer_keeps_the_encoder(sources, tmp_path):
    add_unspellable(tmp_path / "train", 3)
    data, exp = ("--data-dir", tmp_path / "data"), tmp_path / "exp"
    prepare(data[1], *sources, stages=["fbank"])
    said = run("bpe", *data, "--finetune-from", BASE, code=1).err
    assert "cannot spell 3 of 23 transcripts of train, such as that of new-0" in said
    assert "'Ü'" in said

    anew = "--finetune-from", BASE, "--new-tokenizer", "true"
    run("bpe", *data, *anew)
    run("limits", *data)
    assert "another tokenizer" in run("train", *data, "--exp-dir", exp, *anew[:2], code=1).err
    assert (
        "random weights: ctc, transducer"
        in run("train", *data, "--exp-dir", exp, *QUICK, *anew, "--base-lr", 1e-12).err
    )
    base = checkpoint(max(BASE.glob("epoch-*.pt")))["model"]
    for name, weight in checkpoint(exp / "epoch-1.pt")["model"].items():
        if name.startswith("encoder."):
            torch.testing.assert_close(weight, base[name])


@pytest.mark.slow
def test_an_icefall_model_keeps_its_shape_and_no_other_run_passes_for_fine_tuned(prepared, tmp_path):
    def train(exp, *flags, **options):
        return icefall_train(TOY, "--data-dir", prepared, "--exp-dir", tmp_path / exp, *QUICK, *flags, **options)

    train("base", "--", "--width", 24)
    from_base = "--finetune-from", tmp_path / "base"
    train("tuned", *from_base, "--", "--lr", 0)
    base, tuned = (checkpoint(tmp_path / name / "epoch-1.pt")["model"] for name in ("base", "tuned"))
    assert torch.equal(tuned["context.weight"], base["context.weight"])
    decoding = "decode", "--data-dir", prepared, "--exp-dir", tmp_path / "tuned"
    assert "test, before fine-tuning" in run(*decoding).out
    assert "did not start from" in train("base", "--finetune-from", tmp_path / "tuned", code=2).err
    assert "Leave out --icefall-recipe" in train("mixed", "--finetune-from", BASE, code=2).err
    own = "train", "--data-dir", prepared, "--exp-dir", tmp_path / "mixed"
    assert "name its --icefall-recipe" in run(*own, *from_base, code=2).err


def test_an_encoder_that_does_not_fit_is_refused(tmp_path):
    model = torch.nn.ModuleDict({"encoder": torch.nn.Linear(2, 2), "encoder_embed": torch.nn.Linear(2, 2)})
    weights = {name: weight for name, weight in model.state_dict().items() if "embed" not in name}
    with pytest.raises(RecipeError, match=r"encoder_embed.weight is missing there and \(2, 2\) here"):
        load_initial_weights(model, weights, tmp_path, only_encoder=True)
