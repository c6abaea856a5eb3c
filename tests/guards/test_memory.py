"""Real allocation failures: under a resource limit on a CPU, and under a memory cap on a GPU."""

import pytest
import torch
from builders import assert_same_weights, blamed, events
from commands import Process
from toy import MB, Model, cap_memory, make_batch, make_guard, plain_steps

from recipe_guard.common.batch import select
from recipe_guard.guards.oom_scan import largest_that_fits

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def room_for_three(exp_dir, device, phase, **options):
    plain_steps(Model().to(device), [make_batch()])
    model, guard = make_guard(exp_dir, Model(**options).to(device))
    model.mb_per_utterance[phase] = 200
    if device == "cuda":
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 700 * MB) / total)
    else:
        cap_memory(700)
    return model, guard


def _split(exp_dir, device, phase):
    model, guard = room_for_three(exp_dir, device, phase)
    batches = [make_batch(), make_batch(seed=1), make_batch("ab", "huge", "cd")]
    assert guard.step(batches[0]).utterances == 8
    model.batch_sizes.clear()
    guard.step(batches[1])
    assert model.batch_sizes == [2, 2, 2, 2]
    guard.step(batches[2])
    unsplit = plain_steps(Model().to(device), [*batches[:2], select(batches[2], [0, 2])])
    torch.testing.assert_close(model.state_dict(), unsplit)
    assert blamed(exp_dir) == {"u1": "out_of_memory"}
    assert events(exp_dir)[0]["action"] == "split"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_batch_that_does_not_fit_is_split_to_the_same_gradient(tmp_path, device, phase):
    Process(_split, tmp_path, device, phase).wait().expecting(0)


def _scan(exp_dir, device):
    model, guard = room_for_three(exp_dir, device, "backward", batch_norm=True, dropout=0.5)
    before, random_state = {name: x.clone() for name, x in model.state_dict().items()}, torch.get_rng_state()
    assert largest_that_fits(lambda count: guard.fits(make_batch(*["ab"] * count)), 20) == 3
    assert not guard.fits(make_batch("ab", "cd", "ef"), spare_bytes=200 * MB)
    assert not guard.scan([make_batch()])
    assert_same_weights(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in model.parameters())
    model.batch_sizes.clear()
    guard.step(make_batch())
    assert model.batch_sizes == [2, 2, 2, 2]


@pytest.mark.parametrize("device", DEVICES)
def test_the_scan_finds_what_fits_and_leaves_no_trace(tmp_path, device):
    Process(_scan, tmp_path, device).wait().expecting(0)


def _optimizer_state(exp_dir):
    model = Model()
    model.unused.data = torch.empty(100 * MB // 4)
    _, guard = make_guard(exp_dir, model)
    assert guard.fits(make_batch())
    cap_memory(150)
    assert not guard.fits(make_batch())


def test_the_scan_counts_optimizer_state_that_does_not_exist_yet(tmp_path):
    Process(_optimizer_state, tmp_path).wait().expecting(0)
