"""A recipe's schedules, fitted to the corpus."""

import os
import re
import shutil
from functools import partial

import pytest
from builders import score, wav
from commands import run, start
from lhotse.dataset import SpecAugment
from scripts import TOY, checkpoint, own_data, publish_repository, train_toy, two_ranks
from test_both_trainers import icefall_train
from test_icefall import BATCHES, RECIPES

from recipe_guard.common.files import read_json, read_jsonl, write_jsonl
from recipe_guard.common.history import History, read_history
from recipe_guard.common.options import Folders
from recipe_guard.experiment.finetuning import Finetuning
from recipe_guard.experiment.plan import TrainingPlan
from recipe_guard.guards.options import RunOptions
from recipe_guard.loading.augmentation.augmenter import Augmenter
from recipe_guard.loading.augmentation.options import LIGHT_MASKS, AugmentOptions
from recipe_guard.plugin.plan import PlannedFlags, max_duration
from recipe_guard.plugin.recipe import Recipe
from recipe_guard.plugin.shapes import SIZES
from recipe_guard.plugin.train.warm_up import augmented_share

EDEN = {"--base-lr": 0.045, "--lr-batches": 7500, "--lr-epochs": 3.5, "--ref-duration": 600, "--num-epochs": 30}
DEFAULTS = EDEN | dict.fromkeys(SIZES["tiny"], "1,1,1,1,1,1") | {"--num-buckets": 30, "--drop-last": True}
needs_icefall = pytest.mark.skipif(not os.environ.get("ICEFALL_ROOT"), reason="needs ICEFALL_ROOT")
icefall_plan = partial(TrainingPlan, is_icefalls=True)


def fit_schedule(plan, seconds, defaults):
    (planned := PlannedFlags()).add_schedule(plan, seconds, defaults)
    return planned.script_flags, planned.exec_flags


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_librispeech_sized_corpus_gets_the_recipes_own_settings(device):
    work = icefall_plan(960 * 3600, device, world_size=8)
    assert fit_schedule(work, 2000, DEFAULTS) == ({}, {})
    assert PlannedFlags.of_size(None, work, DEFAULTS, []).script_flags == {}


@pytest.mark.parametrize("hours", [0.1, 1, 10, 100])
def test_every_warm_up_ends_early_in_a_smaller_corpus_run(hours):
    work, seconds = icefall_plan(hours * 3600, "cuda", world_size=1), min(hours * 72, 400)
    its, ours = fit_schedule(work, seconds, DEFAULTS)
    chosen = DEFAULTS | its
    steps = chosen["--num-epochs"] * work.seconds / seconds
    assert ours.get("--warm-step", 2000) < steps / 10
    assert 20_000 * chosen["--ref-duration"] / seconds < steps / 4
    assert chosen["--lr-batches"] < steps / 2
    assert ours.get("--spec-aug-start-epoch", 1) < chosen["--num-epochs"] / 4
    assert ours.get("--spec-aug-start-epoch", 1) + ours.get("--spec-aug-wait-epochs", 0) < chosen["--num-epochs"] / 2


@pytest.mark.parametrize(
    ("hours", "flags", "is_finetuning", "gets_ctc"),
    [(1, [], False, True), (960, [], False, False), (1, [], True, False), (1, ["--joiner-dim", "64"], False, False)],
)
def test_only_a_short_run_of_a_zipformer_that_we_shape_gets_a_ctc_head(hours, flags, is_finetuning, gets_ctc):
    work, defaults = icefall_plan(hours * 3600, "cuda", is_finetuning=is_finetuning), DEFAULTS | {"--use-ctc": False}
    (planned := PlannedFlags.of_size(None, work, defaults, flags)).add_schedule(work, 100, defaults)
    assert planned.script_flags.get("--use-ctc", False) == gets_ctc


def test_augmentation_reaches_a_recipes_utterances_little_by_little():
    assert [augmented_share(epoch, plain_epochs=2) for epoch in (3, 4, 6, 30)] == [0.25, 0.5, 1, 1]
    assert augmented_share(1, plain_epochs=0) == 1


def _telling_of_augmentation():
    augment, mask = Augmenter.__call__, SpecAugment.forward

    def augment_aloud(self, batch, seed, *more):
        print(f"epoch {seed[1]} augments {self.share}", flush=True)
        return augment(self, batch, seed, *more)

    def mask_aloud(self, *arguments, **options):
        print(f"masks {self.features_mask_size} bins", flush=True)
        return mask(self, *arguments, **options)

    Augmenter.__call__, SpecAugment.forward = augment_aloud, mask_aloud


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dev_percents", "shares"),
    [((40, 60), {2: 0.5, 3: 1.0, 4: 1.0}), ((90, 40), {3: 0.25, 4: 0.5}), ((90, 90), {4: 1 / 6})],
)
def test_that_share_grows_from_where_dev_lets_it_start_and_the_masks_are_light(
    prepared, tmp_path, dev_percents, shares
):
    flags = "--max-duration", 100, "--enable-spec-aug", 1
    guards = "--augment", "auto", "--spec-aug-start-epoch", 2, "--spec-aug-wait-epochs", 2
    train_toy(prepared, tmp_path, *flags, "--num-epochs", 1, guards=guards)
    for epoch, percent in enumerate(dev_percents, 1):
        History(tmp_path).dev_errors(step=epoch, epoch=epoch, metric="wer", percent={"ctc": percent})
    flags += "--start-epoch", 2, "--num-epochs", 4
    said = train_toy(prepared, tmp_path, *flags, guards=guards, setup=_telling_of_augmentation).out
    assert {int(epoch): float(share) for epoch, share in re.findall(r"epoch (.) augments (.+)", said)} == shares
    assert set(re.findall(r"augments .+\nmasks (\d+)", said)) == {str(LIGHT_MASKS["features_mask_size"])}


@pytest.mark.parametrize(("hours", "epochs"), [(0.4, 36), (0.7, 21), (4.55, 11), (100, 10)])
def test_on_a_cpu_only_a_small_corpus_gets_all_of_our_conformers_epochs(hours, epochs):
    assert icefall_plan(hours * 3600, "cpu").epochs == epochs


def test_a_recipe_without_eden_keeps_its_schedule():
    assert fit_schedule(icefall_plan(3600, "cuda", 1), 100, {"--lr-factor": 5.0}) == ({}, {})


def test_a_size_gives_way_to_flags_for_another_number_of_stacks():
    work = icefall_plan(3600, "cpu", 1)
    assert PlannedFlags.of_size(None, work, DEFAULTS, []).size == "tiny"
    assert PlannedFlags.of_size("tiny", work, DEFAULTS, ["--encoder-dim", "96,96,96"]).script_flags == SIZES["tiny"]
    assert PlannedFlags.of_size("tiny", work, DEFAULTS, ["--encoder-dim=96,96"]).script_flags == {}
    assert PlannedFlags.of_size(None, work, DEFAULTS, ["--joiner-dim", "64"]).script_flags == {}


def test_a_large_batch_leaves_enough_updates():
    plan = TrainingPlan(40 * 3600, "cuda")
    assert plan.epochs * plan.seconds / plan.batch_seconds == pytest.approx(10_000)
    assert max_duration(icefall_plan(40 * 3600, "cuda", world_size=8), [10.0]) == 200
    assert max_duration(icefall_plan(1000 * 3600, "cuda", world_size=8), [10.0]) == 1350


@pytest.mark.parametrize("world_size", [1, 4])
@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("hours", [2, 10, 100])
def test_both_trainers_get_the_same_batches_on_a_gpu_and_the_same_wait_for_masks(hours, device, world_size):
    ours, icefalls = (make(hours * 3600, device, world_size) for make in (TrainingPlan, icefall_plan))
    assert max_duration(icefalls, [10.0]) == pytest.approx(
        ours.batch_seconds if device == "cuda" else min(ours.batch_seconds, 40), abs=1
    )
    assert icefalls.schedule(400).most_unmasked_steps == 1500
    assert ours.schedule(400).most_unmasked_steps == (0 if ours.size == "mini" else 1500)


@pytest.mark.slow
def test_spec_augment_waits_for_its_epoch(prepared, tmp_path):
    losses = {}
    for name, masks in (("late", 1), ("never", 0)):
        flags = "--num-epochs", 2, "--max-duration", 100, "--enable-spec-aug", masks
        train_toy(prepared, tmp_path / name, *flags, guards=("--spec-aug-start-epoch", 2))
        losses[name] = [point.loss for point in read_history(tmp_path / name).train]
    assert losses["late"][0] == losses["never"][0]
    assert losses["late"][-1] != losses["never"][-1]


@pytest.mark.slow
def test_spec_augment_waits_a_while_for_dev_on_every_rank(prepared, tmp_path):
    train_toy(prepared, tmp_path / "begun", "--num-epochs", 1, "--max-duration", 100, "--enable-spec-aug", 0)

    def next_two_epochs(dev_percent, *guards):
        exp = shutil.copytree(tmp_path / "begun", tmp_path / f"{dev_percent}-{len(guards)}")
        History(exp).dev_errors(step=1, epoch=1, metric="wer", percent={"transducer": 100.0, "ctc": dev_percent})
        flags = "--start-epoch", 2, "--num-epochs", 3, "--max-duration", 100, "--enable-spec-aug", 1
        train_toy(prepared, exp, *flags, *two_ranks(), guards=guards)
        return [checkpoint(exp / f"epoch-{epoch}.pt")["model"]["joiner.bias"].tolist() for epoch in (2, 3)]

    waiting = "--spec-aug-start-epoch", 2, "--spec-aug-wait-epochs", 1
    from_the_third = next_two_epochs(90.0, "--spec-aug-start-epoch", 3)
    assert next_two_epochs(90.0, *waiting) == from_the_third
    assert next_two_epochs(40.0, *waiting)[0] != from_the_third[0]


def _with_a_short_wait():
    from recipe_guard.experiment import plan

    plan._FEWEST_UNMASKED_STEPS, plan._MOST_UNMASKED_STEPS = 1, 100


@pytest.mark.slow
def test_our_conformers_masks_wait_for_dev_too(prepared, tmp_path):
    def train(exp, epochs, *flags):
        usual = "--model", "ctc", "--max-duration", 30, "--warm-step", 1, "--augment", "false"
        usual += "--tensorboard", "false", "--num-epochs", epochs
        return run("train", "--data-dir", prepared, "--exp-dir", exp, *usual, *flags, setup=_with_a_short_wait).err

    def second_epoch(name, dev_percent, *flags):
        exp = shutil.copytree(tmp_path / "begun", tmp_path / name)
        History(exp).dev_errors(step=1, epoch=1, metric="wer", percent={"ctc": dev_percent})
        said = train(exp, 2, *flags)
        return "puts SpecAugment off" in said, checkpoint(exp / "epoch-2.pt")["model"]["ctc.bias"].tolist()

    train(tmp_path / "begun", 1)
    unmasked = second_epoch("never", 40.0, "--enable-spec-aug", "false")[1]
    assert second_epoch("waits", 90.0) == (True, unmasked)
    has_waited, masked = second_epoch("aligned", 40.0)
    assert (has_waited, masked == unmasked) == (False, False)


@pytest.mark.slow
def test_only_the_output_layers_start_out_expecting_blank(prepared, tmp_path):
    flags = "--num-epochs", 1, "--max-duration", 100, "--lr", 1e-9
    train_toy(prepared, tmp_path, *flags, guards=("--expect-blank", "true"))
    weights = checkpoint(tmp_path / "epoch-1.pt")["model"]
    biased = {name for name, bias in weights.items() if name.endswith(".bias") and bias[0] > 3}
    assert biased == {"simple_am_proj.bias", "joiner.bias", "ctc_output.bias"}


@pytest.mark.slow
def test_the_modified_loss_is_that_of_a_script_that_asks_for_it(prepared, tmp_path):
    asking = shutil.copytree(TOY.parents[3], tmp_path / "checkout") / TOY.relative_to(TOY.parents[3])
    source = (asking / "model.py").read_text()
    (asking / "model.py").write_text(
        source.replace('boundary, reduction="sum"', 'boundary, rnnt_type="modified", reduction="sum"')
    )
    flags = "--num-epochs", 1, "--max-duration", 100
    train_toy(prepared, tmp_path / "regular", *flags)
    train_toy(prepared, tmp_path / "modified", *flags, guards=("--modified-loss", "true"))
    train_toy(prepared, tmp_path / "asking", *flags, recipe=asking)
    regular, modified, asked = (
        read_history(tmp_path / name).train[-1].loss for name in ("regular", "modified", "asking")
    )
    assert regular != modified == asked


def test_a_short_fine_tuning_ends_before_spec_augment():
    work = icefall_plan(60, "cpu", is_finetuning=True)
    its, ours = fit_schedule(work, 2, DEFAULTS)
    assert ours["--spec-aug-start-epoch"] > its["--num-epochs"]
    assert TrainingPlan(60, "cpu", is_finetuning=True).schedule(25).first_masked_step > 25 * 40
    assert TrainingPlan(60, "cpu", is_finetuning=True).schedule(250).first_masked_step < 250 * 40 / 4


@pytest.mark.slow
def test_a_resumed_run_keeps_its_plan_and_the_users_flags_win(prepared, tmp_path):
    recipe = shutil.copytree(TOY.parents[3], tmp_path / "checkout") / TOY.relative_to(TOY.parents[3])
    eden = "".join(f'    parser.add_argument("{flag}", type=float, default=7500)\n' for flag in list(EDEN)[1:4])
    source = (
        (recipe / "train.py")
        .read_text()
        .replace("    add_model_arguments(parser)\n", f"{eden}    add_model_arguments(parser)\n")
    )
    (recipe / "train.py").write_text(source.replace("batch_idx_train=0,", "batch_idx_train=0, warm_step=2000,"))
    command = recipe, "--data-dir", prepared, "--exp-dir", tmp_path
    said = icefall_train(*command, "--num-epochs", 1, "--max-duration", 30, "--", "--ref-duration", 7).err
    first = checkpoint(tmp_path / "epoch-1.pt")
    assert f"--warm-step {first['warm_step']} " in said
    assert (first["ref_duration"], first["lr_batches"] < 100, first["warm_step"] < 100) == (7, True, True)
    icefall_train(*command, "--num-epochs", 2, "--", "--warm-step", 321)
    second = checkpoint(tmp_path / "epoch-2.pt")
    assert (second["lr_batches"], second["max_duration"], second["warm_step"]) == (first["lr_batches"], 30, 321)


@pytest.fixture(scope="module")
def zipformer(once, prepared):
    """`data` with few cuts, and the `exp` of a causal Zipformer on it."""

    def build(folder):
        data = shutil.copytree(prepared, folder / "data", symlinks=True)
        path = data / "fbank/cuts_train.jsonl.gz"
        write_jsonl(path, sorted(read_jsonl(path), key=lambda cut: -cut["duration"])[:12])
        train_zipformer(data, folder / "exp", "--size", "tiny", "--", "--use-ctc", 1, "--causal", 1)

    return once("tiny-zipformer", build)


def train_zipformer(data, exp, *flags):
    folders = "--data-dir", data, "--exp-dir", exp
    return start("icefall-train", RECIPES / "zipformer", *folders, "--num-epochs", 1, *flags).wait(900).expecting(0)


@pytest.mark.slow
@needs_icefall
def test_a_finished_zipformer_is_accelerated_and_does_not_pass_for_one_with_another_warm_up(zipformer, tmp_path):
    exp = shutil.copytree(zipformer / "exp", tmp_path / "exp")
    assert "attached: a faster" in "".join(path.read_text() for path in exp.glob("log/*"))
    command = RECIPES / "zipformer", "--data-dir", zipformer / "data", "--exp-dir", exp, "--num-epochs", 1
    flags = "--", "--use-ctc", 1, "--causal", 1
    icefall_train(*command, *flags)
    assert "not 321" in icefall_train(*command, *flags, "--warm-step", 321, code=1).err


@pytest.mark.slow
@needs_icefall
def test_a_run_that_was_stopped_after_its_last_epoch_still_lets_dev_choose(zipformer, tmp_path):
    exp = shutil.copytree(zipformer / "exp", tmp_path / "exp", ignore=shutil.ignore_patterns("averaging.json"))
    train_zipformer(zipformer / "data", exp, "--", "--use-ctc", 1, "--causal", 1)
    assert read_json(exp / "averaging.json") == read_json(zipformer / "exp/averaging.json")


@pytest.mark.slow
@needs_icefall
def test_a_zipformer_is_fine_tuned_from_a_published_repository(zipformer, tmp_path):
    base = checkpoint(zipformer / "exp/epoch-1.pt")
    assert read_history(zipformer / "exp").dev[0].percent.keys() == {"transducer", "ctc"}
    repository = publish_repository(tmp_path / "repository", base["model"], zipformer / "data/lang_bpe/bpe.model")
    done = train_zipformer(zipformer / "data", tmp_path / "exp", "--finetune-from", repository)
    assert "Before fine-tuning: dev WER" in done.err
    assert "random weights" not in done.err
    tuned = checkpoint(tmp_path / "exp/epoch-1.pt")
    assert tuned["base_lr"] == 0.0045
    for name in ("causal", "use_ctc", "encoder_unmasked_dim", "downsampling_factor", "num_heads"):
        assert tuned[name] == base[name]
    run("icefall-decode", RECIPES / "zipformer", "--data-dir", zipformer / "data", "--exp-dir", tmp_path / "exp")
    assert score(tmp_path / "exp")["decoded"] == 12


@pytest.mark.slow
@needs_icefall
def test_icefalls_own_finetune_script_mixes_in_its_corpus_and_names_what_stays_random(zipformer, tmp_path):
    data, shape = zipformer / "data", [part for pair in SIZES["tiny"].items() for part in pair]
    flags = "--exp-dir", tmp_path, "--bpe-model", data / "lang_bpe/bpe.model", "--manifest-dir", tmp_path, *BATCHES
    flags += "--finetune-ckpt", zipformer / "exp/epoch-1.pt", "--init-modules", "encoder", "--causal", 1, *shape
    command = "exec", *own_data(data), RECIPES / "zipformer/finetune.py", *flags, "--num-epochs", 1, "--use-mux", 1
    assert "with --use-mux 0" in run(*command, code=1).err
    (tmp_path / "librispeech_cuts_train-all-shuf.jsonl.gz").symlink_to(data / "fbank/cuts_test.jsonl.gz")
    done = run(*command)
    assert "random weights: decoder, encoder_embed, joiner" in done.err
    assert checkpoint(tmp_path / "epoch-1.pt")["batch_idx_train"] > 1
    assert "Left out of train: 11 utterances" in done.err


@pytest.mark.slow
def test_a_recipe_is_augmented_by_default_and_goes_on_as_it_began(prepared, tmp_path):
    def train(name, epochs, *flags):
        usual = TOY, "--data-dir", prepared, "--exp-dir", tmp_path / name, "--max-duration", 60, "--num-epochs", epochs
        log = icefall_train(*usual, *flags, "--", "--enable-spec-aug", 1).err
        return checkpoint(tmp_path / name / f"epoch-{epochs}.pt")["model"]["joiner.bias"].tolist(), log

    assert train("default", 1)[0] != train("plain", 1, "--augment", "false")[0]
    assert "--augment=False" in train("plain", 1)[1]


@pytest.mark.parametrize(("epochs", "kept"), [(2, True), (1, False)])
def test_a_changed_augment_is_kept_unless_the_run_has_ended(prepared, tmp_path, monkeypatch, epochs, kept):
    def command(augment):
        options = RunOptions(num_epochs=epochs), Finetuning(), AugmentOptions(augment=augment)
        return Recipe(TOY, Folders(prepared, tmp_path)).training(*options, [], list)

    command(False)
    monkeypatch.setattr(Recipe, "_resumption", lambda *_: ({"--start-epoch": 2}, {}))
    assert "--augment=True" in command(True)
    assert f"--augment={kept}" in command(None)


@pytest.mark.slow
def test_a_short_run_hears_the_users_noise(prepared, tmp_path):
    def train(name, *flags):
        usual = TOY, "--data-dir", prepared, "--exp-dir", tmp_path / name, "--max-duration", 60, "--num-epochs", 1
        icefall_train(*usual, *flags, "--", "--spec-aug-start-epoch", 2)
        return checkpoint(tmp_path / name / "epoch-1.pt")["model"]["joiner.bias"].tolist()

    assert train("noisy", "--noise", wav(tmp_path / "noises/a.wav").parent) != train("plain")
