"""The public guard, around a user's own model, in one process."""

import math
import random

import numpy as np
import pytest
import torch
from builders import assert_same_weights, blamed, events
from toy import Model, make_batch, make_guard, plain_steps

from recipe_guard import Guard, TrainingStopped
from recipe_guard.common.batch import select
from recipe_guard.common.files import appended_rows
from recipe_guard.guards.lengths import OutputFrames
from recipe_guard.runtime import activity

has_cpu_scaler = pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="needs torch 2.3")


@pytest.mark.also_with_k2
def test_on_clean_data_the_weights_are_those_of_a_plain_loop(tmp_path):
    batches = [make_batch(seed=seed) for seed in range(4)]
    model, guard = make_guard(tmp_path, Model(batch_norm=True, dropout=0.2))
    assert guard.scan(batches[:2])
    assert all(guard.step(batch).updated for batch in batches)
    assert_same_weights(model.state_dict(), plain_steps(Model(batch_norm=True, dropout=0.2), batches))
    assert events(tmp_path) == []
    assert "Trained on 32 utterances" in guard.finish()


class LowRank(torch.nn.Linear):
    """As LoRA's layers do, it merges a part into its weight in eval(), and takes it out in train()."""

    is_merged = False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += -0.1 if mode else 0.1
        self.is_merged = not mode
        return super().train(mode)


def test_a_layer_that_changes_its_weights_with_its_mode_is_left_alone(tmp_path):
    guarded, plain = Model(), Model()
    guarded.output.__class__ = plain.output.__class__ = LowRank
    _, guard = make_guard(tmp_path, guarded, max_rollbacks=3)
    for batch in (batches := [make_batch(seed=seed) for seed in range(3)]):
        assert guard.scan([batch])
        guard.step(batch)
        guard.validate([batch])
    guard.finish()
    assert_same_weights(guarded.state_dict(), plain_steps(plain, batches))


def test_the_gradients_norm_is_reported_and_a_torn_event_costs_no_other(tmp_path):
    (log := tmp_path / "guard/events.jsonl").parent.mkdir()
    log.write_text('{"code": "torn')
    model, guard = make_guard(tmp_path)
    norm = guard.step(make_batch("ab", "nanloss")).grad_norm
    assert norm == pytest.approx(float(torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf)))
    assert [event["ids"] for event in appended_rows(log)] == [["u1"]]


def test_each_bad_utterance_costs_only_itself(tmp_path):
    texts = ["ab", "assert", "nanloss", "nangrad", "cd", "a`", "a~", "a" * 12, "ef", "gh", "ij", None, "kl"]
    batch = make_batch(*texts)
    batch["inputs"][8, 3, 3] = math.inf
    batch["supervisions"]["num_frames"][9] = 6
    batch["supervisions"]["num_frames"][10] = 61
    model, guard = make_guard(tmp_path, Model(batch_norm=True))
    assert guard.step(batch).utterances == 3
    assert_same_weights(model.state_dict(), plain_steps(Model(batch_norm=True), [select(batch, [0, 4, 12])]))
    guard.step(batch)
    assert blamed(tmp_path) == {
        "u1": "model_error",
        "u2": "non_finite_loss",
        "u3": "non_finite_gradient",
        "u5": "bad_token",
        "u6": "bad_token",
        "u7": "infeasible",
        "u8": "non_finite_features",
        "u9": "too_short",
        "u10": "bad_length",
        "u11": "no_transcript",
    }
    (path,) = (tmp_path / "guard/batches").iterdir()
    saved = torch.load(path)
    assert torch.equal(saved["inputs"], batch["inputs"])
    assert saved["cut_ids"] == batch["cut_ids"]
    assert {finding["id"]: finding["code"] for finding in saved["findings"]} == blamed(tmp_path)


def test_pairing_goes_by_sequence_idx_even_when_the_counts_agree(tmp_path):
    batch, expected = make_batch("ab", "cd", "ef", "gh"), make_batch("ab", "cd", "gh", "ef")
    batch["supervisions"]["sequence_idx"] = torch.tensor([0, 0, 3, 2])
    expected["supervisions"]["num_frames"] = batch["supervisions"]["num_frames"][[0, 1, 3, 2]]
    model, guard = make_guard(tmp_path)
    guard.step(batch)
    assert blamed(tmp_path) == {"u0": "several_supervisions", "u1": "no_supervision"}
    assert_same_weights(model.state_dict(), plain_steps(Model(), [select(expected, [2, 3])]))


def test_batches_of_which_nothing_can_be_used(tmp_path):
    model, unpaired = Model(), make_batch("ab", "cd", prefix="unpaired")
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0.1), model, tmp_path, heads=["transducer"])
    unpaired["supervisions"]["text"].pop()
    assert not guard.step(unpaired).updated
    assert not guard.step(make_batch("", prefix="empty")).updated
    assert_same_weights(model.state_dict(), Model().state_dict())
    assert blamed(tmp_path) == {
        "unpaired0": "unpaired_batch",
        "unpaired1": "unpaired_batch",
        "empty0": "empty_transcript",
    }
    with pytest.raises(TrainingStopped):
        guard.finish()
    assert Guard(model, torch.optim.SGD(model.parameters(), 0.1), model, tmp_path).step(make_batch("", "a")).updated


def test_a_batch_that_is_all_guilty_is_not_blamed_on_a_working_model(tmp_path):
    _, guard = make_guard(tmp_path)
    guard.step(make_batch())
    guard.step(make_batch("assert", "nanloss", prefix="bad"))
    assert blamed(tmp_path) == {"bad0": "model_error", "bad1": "non_finite_loss"}


def test_a_diverged_model_is_named_and_no_utterance_is(tmp_path):
    model, guard = make_guard(tmp_path, max_failed_steps=3)
    guard.step(make_batch())
    model.encoder.dropout.register_forward_hook(lambda module, inputs, output: output / 0)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    assert not any(guard.step(make_batch()).updated for _ in range(2))
    with pytest.raises(TrainingStopped, match=r"3 steps in a row.* the output of encoder\.dropout \(Dropout\)"):
        guard.step(make_batch())
    assert blamed(tmp_path) == {}
    assert_same_weights(model.state_dict(), before)
    assert guard.validate([make_batch()]).loss == math.inf


def test_lost_weights_stop_the_run_at_once(tmp_path):
    model, guard = make_guard(tmp_path)
    model.output.bias.data[2] = math.nan
    with pytest.raises(TrainingStopped, match=r"diverged.*output\.bias"):
        guard.step(make_batch())
    assert blamed(tmp_path) == {}


def test_a_failure_that_does_not_repeat_is_retried(tmp_path):
    model, factors = Model(), iter([math.nan])
    _, guard = make_guard(tmp_path, model, lambda batch: model(batch) * next(factors, 1))
    assert guard.step(make_batch()).utterances == 8
    assert [(event["code"], event["action"], event["ids"]) for event in events(tmp_path)] == [
        ("model_fault", "retried", [])
    ]


@pytest.mark.parametrize("good_steps", [0, 1])
def test_a_bug_stops_the_run_with_its_own_traceback(tmp_path, good_steps):
    model, settings = Model(), {"scale": 1}
    _, guard = make_guard(tmp_path, model, lambda batch: model(batch) * settings["scale"])
    for _ in range(good_steps):
        guard.step(make_batch())
    settings.clear()
    with pytest.raises(KeyError, match="scale") as caught:
        guard.step(make_batch())
    assert caught.traceback[-1].name == "<lambda>"
    assert blamed(tmp_path) == {}


def test_a_sticky_cuda_error_is_fatal_and_the_batch_is_saved(tmp_path):
    model, guard = make_guard(tmp_path)
    with pytest.raises(TrainingStopped, match="device-side assert"):
        guard.step(make_batch("ab", "cuda"))
    assert model.batch_sizes == [2]
    assert torch.load(events(tmp_path)[0]["batch"])["supervisions"]["text"] == ["ab", "cuda"]


def test_raise_stops_at_the_first_fault(tmp_path):
    model, guard = make_guard(tmp_path, on_bad_batch="raise")
    with pytest.raises(TrainingStopped, match="u1 gives a loss that is not finite"):
        guard.step(make_batch("ab", "nanloss"))
    assert_same_weights(model.state_dict(), Model().state_dict())


def test_the_budget_counts_distinct_utterances(tmp_path):
    _, guard = make_guard(tmp_path, max_rejected=0.05)
    guard.expect("train", [0.6] * 65)
    for prefix in "aabbcc":
        guard.step(make_batch("ab", "nanloss", prefix=prefix))
    with pytest.raises(TrainingStopped, match=r"rejected 4 of 65 .* 4 non_finite_loss"):
        guard.step(make_batch("ab", "nanloss", prefix="d"))


def test_without_a_known_size_the_budget_is_settled_at_the_end(tmp_path):
    _, guard = make_guard(tmp_path, max_rejected=0.05)
    for prefix in "abcabc":
        guard.step(make_batch("ab", "nanloss", prefix=prefix))
    with pytest.raises(TrainingStopped, match="rejected 3 of 6 "):
        guard.finish()


def test_bad_data_cannot_improve_the_validation_loss(tmp_path):
    model, guard = make_guard(tmp_path, Model(dropout=0.5))
    batch = make_batch("ab", "cd", "nanloss", "assert")
    dirty, clean = guard.validate([batch]), guard.validate([select(batch, [0, 1])])
    assert (dirty.loss, dirty.frames) == (clean.loss, clean.frames)
    assert {event["split"] for event in events(tmp_path)} == {"dev"}
    assert model.training


def test_saved_batches_have_a_cap_and_events_go_on(tmp_path):
    _, guard = make_guard(tmp_path, max_saved_mb=0.05)
    for n in range(12):
        guard.step(make_batch("ab", "a~", prefix=f"b{n}-"))
    sizes = [path.stat().st_size for path in (tmp_path / "guard/batches").iterdir()]
    assert 1 < len(sizes) < 12
    assert sum(sizes) <= 50_000
    assert len(blamed(tmp_path)) == 12


@has_cpu_scaler
def test_an_fp16_overflow_is_no_fault_but_a_bad_gradient_still_is(tmp_path):
    model, scaler = Model(), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    _, guard = make_guard(
        tmp_path, model, torch.autocast("cpu", torch.float16)(model.forward), scaler, max_failed_steps=2
    )
    updated = [guard.step(make_batch()).updated for _ in range(14)]
    assert not updated[2]
    assert updated[-1]
    assert scaler.get_scale() == 2.0 ** (20 - updated.count(False))
    assert events(tmp_path) == []
    guard.step(make_batch("ab", "nangrad"))
    assert blamed(tmp_path) == {"u1": "non_finite_gradient"}


@has_cpu_scaler
def test_a_collapsing_scale_stops_the_run(tmp_path):
    model, scaler = Model(), torch.amp.GradScaler("cpu", init_scale=1.0)
    _, guard = make_guard(
        tmp_path, model, lambda batch: model(batch) + (model.unused - 1).sum().half().float() * 3e9, scaler
    )
    with pytest.raises(TrainingStopped, match="grad_scale is too small"):
        list(map(guard.step, [make_batch()] * 20))
    assert blamed(tmp_path) == {}


@pytest.mark.parametrize(
    "formula",
    [lambda n: (n - 7) // 2, lambda n: ((n - 1) // 2 - 1) // 2, lambda n: (n + 5) // 6, lambda n: n, math.isqrt],
)
def test_lengths_are_measured_without_a_trace(formula):
    model = Model(batch_norm=True)

    def encoder(features, lengths):
        random.random(), np.random.rand(), model.encoder.norm.running_mean.add_(1)
        assert formula(int(lengths)) > 0
        return features, torch.tensor([formula(int(lengths))])

    def state():
        return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist(), model.training

    before = state()
    measured, lengths = OutputFrames(model, encoder, 8), [*range(40), 1000, 1001, 2999]
    assert [measured(n) for n in lengths] == [max(formula(n), 0) for n in lengths]
    assert state() == before
    assert not model.encoder.norm.running_mean.any()


def test_a_model_that_fails_often_but_never_for_long_is_stopped(tmp_path):
    model, factor = Model(), [1.0]
    _, guard = make_guard(
        tmp_path, model, lambda batch: model(batch) * factor[0], max_rejected=0.05, max_failed_steps=3
    )

    def alternate():
        for factor[0] in [1.0, math.nan] * 3:
            guard.step(make_batch())

    with pytest.raises(TrainingStopped, match=r"failed on 50\.0% of all batches"):
        alternate()
    assert "Skipped because the model failed on them: 24 utterances in 3 batches" in guard.summary()


def test_a_last_step_that_wrecks_the_model_is_noticed(tmp_path):
    model, guard = make_guard(tmp_path)
    guard.step(make_batch())
    model.output.weight.data.fill_(3e38)
    with pytest.raises(TrainingStopped, match="diverged in its last step"):
        guard.finish()


def test_a_resumed_guard_keeps_its_totals_and_forgives_what_was_repaired(tmp_path):
    _, guard = make_guard(tmp_path, max_rejected=0.05)
    for n in range(10):
        guard.step(make_batch(prefix=f"{n}-"))
    guard.step(make_batch("ab", *["nanloss"] * 3))
    _, resumed = make_guard(tmp_path, max_rejected=0.05)
    resumed.load_state_dict(guard.state_dict())
    resumed.step(make_batch("ab"))
    assert "3 utterances" in resumed.finish()
    resumed.step(make_batch())
    assert "No utterance was left out" in resumed.finish()


def test_an_utterance_that_keeps_hanging_is_rejected_like_any_other(tmp_path, monkeypatch):
    stuck = activity.Incident("stalled", "Rank 0 hung.", stuck_in=activity.COMPUTING, stuck_ids=["u2"])
    monkeypatch.setattr(activity, "incidents", [stuck, stuck])
    model, guard = make_guard(tmp_path)
    assert guard.step(make_batch("ab", "cd", "assert", "ef")).utterances == 3
    assert blamed(tmp_path) == {"u2": "stalled"}
    assert model.batch_sizes[-1] == 3


def test_the_innocent_stay_innocent(tmp_path):
    model = Model()
    model.register_buffer("mask", torch.full((9,), torch.finfo().min))

    def loss_fn(batch):
        assert any(batch["supervisions"]["text"])  # as k2 does
        return model(batch)

    _, guard = make_guard(tmp_path, model, loss_fn)
    guard.validate([make_batch("nangrad")])
    assert guard.step(make_batch("nanloss", "", "cd", "ef")).utterances == 3
    assert blamed(tmp_path) == {"u0": "non_finite_loss"}


@pytest.mark.parametrize("fault", ["nanloss", "x" * 90, None], ids=["in the loss", "in the checks", "out of memory"])
def test_noise_that_is_parted_from_all_words_is_neither_run_nor_blamed(tmp_path, fault):
    def like_k2(batch):
        assert any(batch["supervisions"]["text"])
        return model(batch)

    model, guard = make_guard(tmp_path, loss_fn=like_k2)
    guard.step(make_batch())
    guard._step.checks.heads = ["ctc", "transducer"]
    guard._step.passes.too_big += [] if fault else [(2, 60)]
    guard.step(make_batch("", fault or "ab", prefix="n") | {"is_noise": [True, False]})
    assert list(blamed(tmp_path)) == (["n1"] if fault else [])
    assert guard.rules.totals.counts.updates == (1 if fault else 2)
