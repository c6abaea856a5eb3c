"""Which weights an experiment decodes with, and which of its files it may remove."""

import os
import shutil

import pytest
import torch

from recipe_guard.common.errors import RecipeError, UsageError
from recipe_guard.common.files import write_json
from recipe_guard.common.history import History
from recipe_guard.experiment.finetuning import Finetuning
from recipe_guard.experiment.folder import Experiment
from recipe_guard.experiment.provenance import Provenance


def ours(epoch):
    return {"model": {"w": torch.tensor([float(epoch)])}, "model_settings": {}, "batch_idx_train": 10 * epoch}


def icefalls(epoch):
    """The weight is 100 times the epoch during it, and the epoch itself at its end."""
    mean_so_far = {"w": torch.tensor([50.0 * (epoch + 1)], dtype=torch.float64)}
    return {"model": ours(epoch)["model"], "model_avg": mean_so_far, "batch_idx_train": 10 * epoch, "average_period": 2}


def save(experiment, name, checkpoint):
    experiment.save(name, checkpoint, torch.save)


def trained(folder, kind, epochs=12, keep_epochs=None, dev=lambda epoch: 100 - epoch):
    experiment = Experiment(folder)
    for epoch in range(1, epochs + 1):
        History(folder).dev_errors(10 * epoch, epoch, "wer", {"ctc": dev(epoch)})
        save(experiment, f"epoch-{epoch}.pt", kind(epoch))
        experiment.prune(keep_epochs, None)
        experiment.save_provenance(Provenance())
    return experiment


def weight(average):
    return average.load()["model"]["w"].item()


def choose(experiment, count):
    return experiment.choose_average(lambda average: {"ctc": abs(average.count - count)})


@pytest.mark.parametrize(("kind", "usual", "chosen", "named"), [(ours, 11, 10.5, 4.5), (icefalls, 1200, 1050, 450)])
def test_one_rule_gives_the_weights_of_either_kind(tmp_path, kind, usual, chosen, named):
    experiment = trained(tmp_path, kind)
    assert weight(experiment.average()) == pytest.approx(usual)
    assert choose(experiment, 4).count == 4
    assert weight(experiment.average()) == weight(Finetuning(tmp_path).average()) == pytest.approx(chosen)
    assert weight(experiment.average(epoch=5, count=2)) == pytest.approx(named)
    assert weight(Finetuning(tmp_path / "epoch-7.pt").average()) == 7
    assert choose(experiment, 2) is None
    with pytest.raises(UsageError, match="--epoch 5 --avg 6 needs the epochs from 0 to 5"):
        experiment.average(epoch=5, count=6)


@pytest.mark.parametrize(("of_one_epoch", "chosen"), [((2.22, 2.22), 3), ((2.22, 2.17), 1)])
def test_as_many_errors_are_a_tie_however_they_were_rounded(tmp_path, of_one_epoch, chosen):
    def dev_errors(average):
        return dict(zip(("transducer", "ctc"), of_one_epoch if average.count == 1 else (1.67, 2.78), strict=True))

    assert trained(tmp_path, ours).choose_average(dev_errors).count == chosen


@pytest.mark.parametrize("has_chosen", [True, False])
@pytest.mark.parametrize("kind", [ours, icefalls])
def test_a_folder_that_has_lost_an_averaged_epoch_gives_no_other_weights(tmp_path, kind, has_chosen):
    experiment = trained(tmp_path, kind)
    needed = (choose(experiment, 4) if has_chosen else experiment.average()).paths
    for path in set(experiment.epochs().values()).difference(needed):
        path.unlink()
    assert experiment.average().paths == needed
    needed[0].unlink()
    for ask in (experiment.average, Finetuning(tmp_path).average):
        with pytest.raises(RecipeError, match=f"but lacks {needed[0].name}"):
            ask()
    assert weight(experiment.average(count=1)) == 12


def test_the_last_epoch_is_missed_too(tmp_path):
    choose(experiment := trained(tmp_path, ours), 1)
    (tmp_path / "epoch-12.pt").unlink()
    with pytest.raises(RecipeError, match=r"but lacks epoch-12\.pt"):
        experiment.average()


def test_a_choice_stands_until_there_are_new_weights(tmp_path):
    choose(experiment := trained(tmp_path, ours), 4)
    experiment.start_training(Provenance(), step=120)
    assert experiment.average().count == 4
    (tmp_path / "epoch-12.pt").unlink()
    experiment.start_training(Provenance(), step=110)
    save(experiment, "epoch-12.pt", ours(99))
    assert choose(experiment, 2).count == 2


def test_epochs_that_training_pruned_are_not_missed(tmp_path):
    assert trained(tmp_path, ours, keep_epochs=2).average().count == 2


def test_an_older_folder_without_a_choice_is_judged_by_its_scores(tmp_path):
    experiment = trained(tmp_path, ours)
    (tmp_path / "made_from.json").unlink()
    (tmp_path / "epoch-10.pt").unlink()
    assert experiment.average().count == 2
    write_json(tmp_path / "decode/test/ctc/score.json", {"checkpoints": [f"epoch-{n}.pt" for n in (10, 11, 12)]})
    with pytest.raises(RecipeError, match=r"but lacks epoch-10\.pt"):
        experiment.average()


def test_checkpoints_of_two_models_are_not_averaged(tmp_path):
    torch.save(ours(11) | {"tokenizer_fingerprint": "other"}, trained(tmp_path, ours).epochs()[11])
    with pytest.raises(RecipeError, match="hold different models"):
        Experiment(tmp_path).average().load()


def test_pruning_spares_devs_best_and_the_last_healthy_checkpoint(tmp_path):
    experiment = trained(tmp_path, ours, keep_epochs=2, dev=lambda epoch: abs(epoch - 4))
    assert list(experiment.epochs()) == [4, 11, 12]
    for step in (121, 122, 123, 124):
        save(experiment, f"checkpoint-{step}.pt", ours(12))
    healthy = [*experiment.epochs().values(), *list(experiment.steps().values())[:2]]
    for epoch in (13, 14, 15):
        save(experiment, f"epoch-{epoch}.pt", ours(epoch))
        experiment.prune(2, 1, healthy)
    assert (list(experiment.epochs()), list(experiment.steps())) == ([4, 12, 14, 15], [122, 124])


def test_the_users_checkpoints_are_neither_pruned_nor_written_over(tmp_path):
    experiment = trained(tmp_path / "exp", ours, epochs=6)
    torch.save(ours(77), mine := tmp_path / "pretrained.pt")
    for name in ("epoch-2.pt", "checkpoint-1.pt", "bad-model.pt"):
        shutil.copy(mine, experiment.root / name)
    os.symlink(mine, experiment.root / "epoch-0.pt")
    save(experiment, "checkpoint-61.pt", ours(6))
    save(experiment, "bad-model.pt", ours(6))
    copy = Experiment(shutil.copytree(experiment.root, tmp_path / "copy", symlinks=True, copy_function=shutil.copy))
    copy.prune(2, 1)
    assert (list(copy.epochs()), list(copy.steps())) == ([0, 2, 5, 6], [1, 61])
    assert (copy.root / "bad-model.pt.~1~").read_bytes() == mine.read_bytes()


def test_a_longer_run_that_was_only_begun_does_not_relabel_the_finished_one(tmp_path):
    experiment = trained(tmp_path, ours, epochs=2)
    experiment.save_provenance(Provenance(options={"seed": 42}))
    now = Provenance(options={"seed": 7})
    experiment.save_provenance(experiment.start_training(now, step=20))
    with pytest.raises(RecipeError, match="with --seed 42, not 7"):
        experiment.require_made_from(now)
    save(experiment, "epoch-3.pt", ours(3))
    experiment.require_made_from(now)
    assert experiment.provenance().changes == [{"step": 20, "before": ["with --seed 42, not 7"]}]


def test_spelling_out_what_auto_chose_is_no_change_and_dropping_a_value_is_one():
    automatic = Provenance(options={"base_lr": None}, chosen={"base_lr": 0.002})
    assert automatic.other_options({"base_lr": 0.002}) == automatic.other_options({"base_lr": None}) == []
    assert automatic.other_options({"base_lr": 0.1}) == ["with --base-lr 0.002, not 0.1"]
    given = Provenance(options={"base_lr": 0.1}, chosen={"base_lr": 0.1})
    assert given.other_options({"base_lr": None}) == ["with --base-lr 0.1, not auto"]
