"""A model that diverges goes back to a healthy state, and one that does not never does."""

import pytest
import torch
from builders import assert_same_weights, events
from toy import Model, make_batch

from recipe_guard import Guard, Policy, TrainingStopped


class Training:
    def __init__(self, exp_dir, max_rollbacks=3, scaler=None):
        self.model, self.exp_dir, self.loss_weight = Model(batch_norm=True, dropout=0.1), exp_dir, 1.0
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.02)
        policy = Policy(max_rejected=1, max_rollbacks=max_rollbacks)
        self.guard = Guard(self.model, self.optimizer, self._loss, exp_dir, scaler=scaler, policy=policy)

    def _loss(self, batch):
        return self.loss_weight * self.model(batch)

    def steps(self, count):
        return [self.guard.step(make_batch(frames=24)) for _ in range(count)]

    def spoil(self, value):
        self.model.output.weight.data.mul_(value)

    def rollbacks(self):
        return [event for event in events(self.exp_dir) if event["action"] == "rolled_back"]


@pytest.mark.parametrize(("factor", "code"), [(float("nan"), "non_finite_weights"), (-30, "loss_jumped")])
def test_it_goes_back_to_the_weights_and_moments_of_a_healthy_step(tmp_path, factor, code):
    run = Training(tmp_path)
    run.steps(20)
    healthy = run.model.output.weight.detach().clone()
    run.steps(11)
    run.spoil(factor)
    run.optimizer.param_groups[0]["lr"] = 0.0  # so that the weights stay as the rollback leaves them
    for _ in range(20):
        if not run.rollbacks():
            results = run.steps(1)
    torch.testing.assert_close(run.model.output.weight.detach(), healthy, rtol=0, atol=0)
    assert run.optimizer.state[run.model.output.weight]["step"] == 20 + results[0].updated
    assert [(event["code"], event["to_step"]) for event in run.rollbacks()] == [(code, 20)]
    assert run.steps(1)[0].updated
    assert "Rollbacks after the model diverged: 1." in run.guard.finish()
    assert not [event for event in events(tmp_path) if event["action"] == "stopped"]


def test_the_rate_is_lowered_without_touching_the_schedule(tmp_path):
    run = Training(tmp_path)
    run.steps(1)
    run.spoil(float("nan"))
    run.steps(1)
    before = run.model.output.bias.detach().clone()
    run.steps(1)
    assert (run.model.output.bias - before).abs().max().item() == pytest.approx(0.02 / 4, rel=1e-3)  # Adam's first step
    assert run.optimizer.param_groups[0]["lr"] == 0.02


def test_a_loss_that_rises_for_any_weights_is_no_divergence(tmp_path):
    ends = []
    for max_rollbacks in (0, 3):
        run = Training(tmp_path / str(max_rollbacks), max_rollbacks)
        run.steps(30)
        run.loss_weight = 10.0
        run.steps(30)
        assert not events(run.exp_dir)
        ends.append(run.model.state_dict())
    assert_same_weights(*ends)


def test_a_jump_that_does_not_stay_up_is_no_divergence(tmp_path):
    run = Training(tmp_path)
    run.steps(31)
    run.optimizer.param_groups[0]["lr"] = 0.0
    for _ in range(2):
        run.spoil(-32)
        run.steps(10)  # past the end of a window
        run.spoil(-1 / 32)
        run.steps(10)
    assert not events(tmp_path)


def test_it_stops_when_the_rollbacks_are_used_up_and_a_resumed_run_remembers_them(tmp_path):
    run = Training(tmp_path, max_rollbacks=1)
    run.steps(5)
    saved = run.guard.state_dict()
    run.spoil(float("nan"))
    run.steps(1)

    resumed = Training(tmp_path, max_rollbacks=1)
    resumed.guard.load_state_dict(saved)
    before = resumed.model.output.bias.detach().clone()
    resumed.steps(1)
    assert (resumed.model.output.bias - before).abs().max().item() == pytest.approx(0.02 / 4, rel=1e-3)
    resumed.spoil(float("nan"))
    with pytest.raises(TrainingStopped, match=r"diverged.*Lower the learning rate"):
        resumed.steps(1)

    anew = Training(tmp_path, max_rollbacks=1)
    anew.steps(1)
    assert "Rollbacks" not in anew.guard.summary()


def test_checkpoints_from_after_the_healthy_state_are_set_aside(tmp_path):
    run = Training(tmp_path)
    run.steps(15)
    (tmp_path / "epoch-1.pt").touch()
    run.steps(16)
    (tmp_path / "epoch-2.pt").touch()
    run.spoil(float("nan"))
    run.steps(1)
    assert sorted(path.name for path in tmp_path.glob("*.pt")) == ["bad-model-epoch-2.pt", "epoch-1.pt"]


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this torch has no GradScaler for a CPU")
def test_a_collapsed_scale_comes_back_too(tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**-10)
    run = Training(tmp_path, scaler=scaler)
    run.steps(2)
    limit = 1.5 * 2.0**-16 * float(run.model.output.bias.grad.abs().max())
    hook = run.model.output.bias.register_hook(lambda gradient: gradient / (gradient.abs().max() < limit))
    run.steps(5)  # each halves the scale
    hook.remove()
    assert run.rollbacks()[0]["code"] == "scale_collapsed"
    assert scaler.get_scale() == 2.0**-10
    assert run.steps(1)[0].updated


def test_a_model_that_diverges_in_its_warm_up_goes_back_to_before_it_at_a_far_lower_rate(tmp_path):
    run = Training(tmp_path)
    for step in range(1, 37):
        run.optimizer.param_groups[0]["lr"] = 0.001 * step
        if step == 36:
            run.spoil(float("nan"))
        run.steps(1)
    (rollback,) = run.rollbacks()
    assert rollback["to_step"] == 0
    assert f"at most {0.031 / 32:.3g}" in rollback["detail"]
