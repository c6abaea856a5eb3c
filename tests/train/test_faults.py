"""The recipe's trainer on data that was spoiled after preparation."""

import re

import builders as b
import numpy as np
import pytest
import torch
from builders import assert_same_weights, blamed, events, spoil, weights
from commands import run
from toy import MB, cap_memory

QUICK = ("--num-epochs", 1, "--max-duration", 8, "--tensorboard", "false")
FAULTS = [
    (b.two_supervisions, "several_supervisions"),
    (b.no_supervision, "no_supervision"),
    (b.features_filled_with(np.nan), "non_finite_features"),
    (b.features_filled_with(1e30), "non_finite_loss"),  # finite, so only bisection finds it
    (b.features_gone, "unreadable"),
    (b.tiny_cut, "too_short"),
    (b.tiny_supervision, "too_short"),
    (b.too_much_text, "infeasible"),
]


def plant_everything(data):
    for split in ("train", "dev"):
        spoil(data, split, **{f"n{n}": change for n, (change, _) in enumerate(FAULTS)})
    return {f"{split}-{n:03d}": code for split in ("train", "dev") for n, (_, code) in enumerate(FAULTS)}


@pytest.mark.parametrize(("model", "world_size"), [("transducer", 1), ("ctc", 1), ("both", 2)])
def test_the_run_finishes_and_names_exactly_the_planted_ids(data, tmp_path, model, world_size):
    planted, exp = plant_everything(data), tmp_path / "exp"
    flags = ("--model", model, "--world-size", world_size, "--max-rejected", 1, "--num-epochs", 2)
    log = run("train", "--data-dir", data, "--exp-dir", exp, *QUICK, *flags).err
    assert blamed(exp) == planted
    assert all(weight.isfinite().all() for weight in weights(exp / "epoch-2.pt").values())
    assert f"Trained on {2 * (90 - len(FAULTS))} utterances" in log
    assert log.index("OOM scan") < log.index("Epoch 1")
    assert re.search(r"train/wav\.scp:3: train-002 has NaN", log + str(events(exp)))

    for name in ("train-000", "train-003"):
        saved = next(event["batch"] for event in events(exp) if event["ids"] == [name])
        assert name in torch.load(saved)["cut_ids"]
        assert re.search(rf"^\* +\d+ +{name} .* {planted[name]}", run("inspect", saved).out, re.MULTILINE)
        assert re.search(rf"{name} .*\[{planted[name]}\]", run("replay", saved, code=1).out)


def test_past_the_budget_it_saves_and_stops(data, tmp_path):
    spoil(data, "train", **{f"n{n}": b.features_filled_with(np.inf) for n in range(8)})
    for _ in range(2):
        log = run("train", "--data-dir", data, "--exp-dir", tmp_path, *QUICK, code=1).err
        assert "raise --max-rejected" in log
        assert "Left out of train" in log
    assert list(tmp_path.glob("checkpoint-*.pt"))
    run("train", "--data-dir", data, "--exp-dir", tmp_path, *QUICK, "--max-rejected", 0.2)


def test_raise_stops_and_the_batch_replays_without_a_checkpoint(data, tmp_path):
    spoil(data, "train", n5=b.two_supervisions)
    flags = ("--data-dir", data, "--exp-dir", tmp_path, *QUICK, "--max-duration", 500)
    assert "train-005 has 2 supervisions" in run("train", *flags, "--on-bad-batch", "raise", code=1).err
    assert not list(tmp_path.glob("*.pt"))
    assert "train-005" in run("replay", events(tmp_path)[0]["batch"], code=1).out


def test_a_diverging_model_stops_the_run_and_saves_nothing_non_finite(prepared, tmp_path):
    flags = ("--base-lr", 1e20, "--save-every-n", 1, "--max-failed-steps", 3)
    log = run("train", "--data-dir", prepared, "--exp-dir", tmp_path, *QUICK, *flags, code=1).err
    assert "so the model is" in log
    assert (tmp_path / "bad-model.pt").exists()
    assert blamed(tmp_path) == {}
    assert all(x.isfinite().all() for path in tmp_path.glob("*.pt") for x in weights(path).values())


@pytest.mark.parametrize("world_size", [1, 2])
def test_on_clean_data_guards_change_no_bit(prepared, tmp_path, world_size):
    for guards in ("true", "false"):
        flags = ("--guards", guards, "--world-size", world_size, "--num-epochs", 2)
        run("train", "--data-dir", prepared, "--exp-dir", tmp_path / guards, *QUICK, *flags)
    assert_same_weights(*(weights(tmp_path / guards / "epoch-2.pt") for guards in ("true", "false")))


def _hungry():
    """Each second of padded audio costs the model 100 MB, and there are 650."""
    from recipe_guard.models.asr_model import AsrModel

    forward = AsrModel.forward

    def hungry(self, features, *rest):
        torch.empty(features.size(0) * features.size(1) * MB, dtype=torch.uint8)
        return forward(self, features, *rest)

    AsrModel.forward = hungry
    cap_memory(650)


def test_a_split_batch_trains_the_recipe_as_a_whole_one_does(prepared, tmp_path):
    flags = ("--data-dir", prepared, *QUICK, "--max-duration", 30, "--dropout", 0)
    run("train", *flags, "--exp-dir", tmp_path / "whole")
    log = run("train", *flags, "--exp-dir", tmp_path / "split", setup=_hungry).err
    assert 3 <= int(re.search(r"--max-duration (\d+) would fit", log)[1]) <= 6
    assert "Trained on 90 utterances" in log
    whole, split = (torch.load(tmp_path / name / "epoch-1.pt")["optimizer"]["state"] for name in ("whole", "split"))
    gradients = [torch.cat([state["exp_avg"].flatten() for state in run.values()]) for run in (whole, split)]
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()


def _hungry_with_large_batches():
    from recipe_guard.train import sizing

    sizing.FEWEST_STEPS_PER_EPOCH["cpu"] = 2
    _hungry()


def test_auto_measures_each_bucket_and_resume_keeps_it(prepared, tmp_path):
    flags = ("--data-dir", prepared, "--exp-dir", tmp_path, *QUICK, "--max-duration", "auto")
    run("train", *flags, setup=_hungry_with_large_batches)
    plan = torch.load(tmp_path / "epoch-1.pt")["plan"]
    assert all(3 < size * bound < 6.5 for size, bound in zip(plan["sizes"], plan["bounds"], strict=True))
    run("train", *flags, "--num-epochs", 2)
    assert torch.load(tmp_path / "epoch-2.pt")["plan"] == plan
