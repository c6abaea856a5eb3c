"""The recipe's trainer on data that was spoiled after preparation."""

import re
import shutil
import signal
from functools import partial

import builders as b
import numpy as np
import pytest
import torch
from builders import assert_same_weights, blamed, events, spoil, weights
from commands import rank_environments, run, start
from toy import MB, cap_memory

pytestmark = pytest.mark.slow

QUICK = ("--num-epochs", 1, "--max-duration", 8, "--tensorboard", "false")
ASSERTS, SPOILS_GRADIENT, NEEDS_A_PETABYTE = 101.0, 102.0, 103.0  # feature values that `_fragile_model` reacts to


def text_of(text):
    return lambda cut, _: cut["supervisions"][0].update(text=text)


FAULTS = [
    (b.two_supervisions, "several_supervisions"),
    (b.no_supervision, "no_supervision"),
    (text_of(None), "no_transcript"),
    (b.features_filled_with(np.nan), "non_finite_features"),
    (b.features_filled_with(1e30), "non_finite_loss"),  # finite, so only bisection finds it
    (b.features_gone, "unreadable"),
    (b.tiny_cut, "too_short"),
    (b.tiny_supervision, "too_short"),
    (b.too_much_text, "infeasible"),
    (text_of("#"), "bad_token"),
    (b.features_filled_with(ASSERTS), "model_error"),
    (b.features_filled_with(NEEDS_A_PETABYTE), "out_of_memory"),
    (b.features_filled_with(SPOILS_GRADIENT), "non_finite_gradient"),
]


def _fragile_model(final_weights):
    from recipe_guard.models.asr_model import AsrModel
    from recipe_guard.models.tokenizer import Tokenizer
    from recipe_guard.train.loop import Loop

    forward, encode, train = AsrModel.forward, Tokenizer.encode, Loop.train

    def fragile(self, features, *rest):
        assert not (features == ASSERTS).any()
        torch.empty(2**50 * bool((features == NEEDS_A_PETABYTE).any()), dtype=torch.uint8)
        losses = forward(self, features, *rest)
        if (features == SPOILS_GRADIENT).any():
            losses = {name: loss + (loss * 0).sqrt() for name, loss in losses.items()}
        return losses

    def train_and_keep(self):
        train(self)
        torch.save({"model": self._run.model.state_dict()}, final_weights)

    AsrModel.forward, Loop.train = fragile, train_and_keep
    Tokenizer.encode = lambda self, texts: [[9999] if x == "#" else encode(self, [x])[0] for x in texts]


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("model", ["transducer", "ctc"])
def test_the_run_finishes_and_names_exactly_the_planted_ids(data, tmp_path, model, world_size):
    planted, exp = {}, tmp_path / "exp"
    for split, faults in (("train", FAULTS), ("dev", FAULTS[:-1])):  # validation has no gradient
        spoil(data, split, **{f"n{n}": change for n, (change, _) in enumerate(faults)})
        planted |= {f"{split}-{n:03d}": code for n, (_, code) in enumerate(faults)}
    flags = ("--data-dir", data, "--exp-dir", exp, *QUICK, "--model", model, "--max-rejected", 1, "--num-epochs", 2)
    ranks = [
        start("train", *flags, setup=partial(_fragile_model, tmp_path / f"{rank}.pt"), env=env)
        for rank, env in enumerate(rank_environments(world_size))
    ]
    log, *_ = [rank.wait().expecting(0).err for rank in ranks]
    assert blamed(exp) == planted
    assert {event["rank"] for event in events(exp)} == set(range(world_size))
    assert f"Trained on {2 * (90 - len(FAULTS))} utterances" in log
    assert log.index("OOM scan") < log.index("Epoch 1")
    assert all(weight.isfinite().all() for weight in weights(exp / "epoch-2.pt").values())
    for rank in range(world_size):
        assert_same_weights(weights(tmp_path / f"{rank}.pt"), weights(exp / "epoch-2.pt"))

    for name, line in (("train-000", 1), ("train-004", 5)):
        event = next(event for event in events(exp) if event["ids"] == [name])
        assert f"train/wav.scp:{line}: {name} " in event["detail"]
        assert name in torch.load(event["batch"])["cut_ids"]
        assert re.search(rf"^\* +\d+ +{name} .* {planted[name]}", run("inspect", event["batch"]).out, re.MULTILINE)
        assert re.search(rf"{name} .*\[{planted[name]}\]", run("replay", event["batch"], code=1).out)


def test_a_stop_on_one_rank_saves_and_ends_both(data, tmp_path):
    spoil(data, "train", n5=b.two_supervisions)
    flags = ("--data-dir", data, "--exp-dir", tmp_path, *QUICK, "--on-bad-batch", "raise", "--max-duration", 1)
    for rank in [start("train", *flags, env=env) for env in rank_environments(2)]:
        assert "train-005 has 2 supervisions" in rank.wait().expecting(1).err
    assert list(tmp_path.glob("checkpoint-*.pt"))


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
    flags = ("--base-lr", 1e20, "--save-every-n", 1, "--max-failed-steps", 3, "--max-rollbacks", 0)
    log = run("train", "--data-dir", prepared, "--exp-dir", tmp_path, *QUICK, *flags, code=1).err
    assert "so the model is" in log
    assert (tmp_path / "bad-model.pt").exists()
    assert blamed(tmp_path) == {}
    assert all(x.isfinite().all() for path in tmp_path.glob("*.pt") for x in weights(path).values())


def test_a_model_that_diverges_just_after_a_resumption_is_not_the_result(prepared, trained, tmp_path):
    exp, flags = shutil.copytree(trained, tmp_path / "exp"), ("--num-epochs", 9, "--base-lr", 0.5, "--max-rollbacks", 1)
    done = run("train", "--data-dir", prepared, "--exp-dir", exp, *QUICK, "--max-duration", 4, *flags)
    assert [event["action"] for event in events(exp)] == ["rolled_back"], done.err
    assert_same_weights(weights(exp / "epoch-9.pt"), weights(trained / "epoch-8.pt"))


def _diverge_as_sigterm_comes():
    from recipe_guard.train.loop import Loop

    def step(loop, *arguments, step=Loop._step):
        if loop._run.position.step == 1:
            for parameter in loop._run.model.parameters():
                parameter.data *= 30
            signal.raise_signal(signal.SIGTERM)
        return step(loop, *arguments)

    Loop._step = step


def test_sigterm_saves_no_model_that_has_just_diverged(prepared, tmp_path):
    flags = ("--data-dir", prepared, "--exp-dir", tmp_path, *QUICK, "--model", "ctc")
    assert "Stopped by SIGTERM" in run("train", *flags, setup=_diverge_as_sigterm_comes, code=1).err
    assert [event["action"] for event in events(tmp_path)] == ["rolled_back"]
    assert (tmp_path / "checkpoint-2.pt").exists()


@pytest.mark.parametrize("world_size", [1, 2])
def test_on_clean_data_guards_change_no_bit(prepared, tmp_path, world_size):
    for guards in ("true", "false"):
        flags = ("--guards", guards, "--world-size", world_size, "--num-epochs", 2)
        run("train", "--data-dir", prepared, "--exp-dir", tmp_path / guards, *QUICK, *flags)
    assert_same_weights(*(weights(tmp_path / guards / "epoch-2.pt") for guards in ("true", "false")))


def _hungry():
    """Each second of padded audio costs the model 1,000 MB, and there are 6,500. So small allocations never fail."""
    from recipe_guard.models.asr_model import AsrModel

    forward = AsrModel.forward

    def hungry(self, features, *rest):
        torch.empty(features.size(0) * features.size(1) * 10 * MB, dtype=torch.uint8)
        return forward(self, features, *rest)

    AsrModel.forward = hungry
    cap_memory(6500)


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
    from recipe_guard.experiment import plan

    plan.FEWEST_STEPS_PER_EPOCH["cpu"] = 2
    _hungry()


def test_auto_measures_each_bucket_and_resume_keeps_it(prepared, tmp_path):
    flags = ("--data-dir", prepared, "--exp-dir", tmp_path, *QUICK, "--max-duration", "auto")
    run("train", *flags, setup=_hungry_with_large_batches)
    plan = torch.load(tmp_path / "epoch-1.pt")["plan"]
    assert all(3 < size * bound < 6.5 for size, bound in zip(plan["sizes"], plan["bounds"], strict=True))
    run("train", *flags, "--num-epochs", 2)
    assert torch.load(tmp_path / "epoch-2.pt")["plan"] == plan
