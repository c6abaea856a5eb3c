import copy

import pytest
import torch
from commands import run

from recipe_guard.common.history import read_history
from recipe_guard.experiment.plan import Schedule, TrainingPlan
from recipe_guard.train.optimizer import Muon


def step(model, optimizer, rate=0.01):
    for group in optimizer.param_groups:
        group["lr"] = rate
    optimizer.zero_grad()
    inputs = torch.randn(64, model[0].in_features, generator=torch.Generator().manual_seed(1))
    (model(inputs) - inputs[:, :1]).square().mean().backward()
    optimizer.step()


@pytest.fixture
def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 24), torch.nn.Tanh(), torch.nn.Linear(24, 8), torch.nn.Linear(8, 8))


@pytest.mark.also_with_k2
def test_what_is_no_matrix_gets_adamw(model):
    twin = copy.deepcopy(model)
    groups = [{"params": [twin[0].weight], "weight_decay": 0.1}, {"params": [twin[0].bias], "weight_decay": 0}]
    ours, theirs = Muon(model[:1], []), torch.optim.AdamW(groups, betas=(0.9, 0.98))
    for _ in range(3):
        step(model, ours)
        step(twin, theirs)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon to compare with")
def test_matrices_move_as_under_torchs_muon(model):
    start, twin = copy.deepcopy(model), copy.deepcopy(model)
    for layer in (*model[::2], *twin[::2], model[3], twin[3]):
        layer.bias.requires_grad_(False)
    ours = Muon(model, [each for each in model.parameters() if each.dim() == 2])
    matrices = [each for each in twin.parameters() if each.dim() == 2]
    theirs = torch.optim.Muon(matrices, weight_decay=0.1, ns_steps=4, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        step(model, ours)
        step(twin, theirs)
    for before, one, other in zip(start.parameters(), model.parameters(), twin.parameters(), strict=True):
        assert (one - other).norm() <= 0.15 * (other - before).norm()  # theirs rounds to bfloat16


def test_the_rate_anneals_unless_lr_epochs_is_given():
    schedule = TrainingPlan(1800, "cpu").schedule(100)
    rates = [schedule.learning_rate(10_000, share * schedule.last_epoch) for share in (0, 0.5, 1)]
    assert rates == pytest.approx([schedule.base_lr, schedule.base_lr / 2, 0])
    assert Schedule(1.0, 0, last_epoch=4, lr_epochs=3).learning_rate(1, 4) == pytest.approx(0.6)


def test_only_a_run_of_mini_gets_its_extra_epochs():
    assert TrainingPlan(4.55 * 3600, "cpu", given_size="tiny").epochs == 22  # as in earlier releases
    assert TrainingPlan(4.55 * 3600, "cpu", is_icefalls=True).size == "tiny"
    assert TrainingPlan(4.55 * 3600, "cpu").epochs > 22


def plan_one_epoch():
    TrainingPlan.epochs = 1


@pytest.mark.slow
def test_a_run_that_has_annealed_can_be_extended(prepared, tmp_path):
    def train(epochs):
        flags = "--max-duration", 10, "--warm-step", 0, "--log-interval", 1, "--num-epochs", epochs
        run("train", "--data-dir", prepared, "--exp-dir", tmp_path, *flags, setup=plan_one_epoch)
        return [point.learning_rate for point in read_history(tmp_path).train]

    first = train(1)
    second = train(2)[len(first) :]
    assert first[-1] < first[0] / 5
    assert second[0] == pytest.approx(first[0] / 2)
    assert second[-1] < second[0] / 5
