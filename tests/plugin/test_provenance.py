"""A finished run of either trainer never passes for one with other options, data or starting weights."""

import shutil
from dataclasses import fields, is_dataclass

import click
import pytest
import torch
from builders import speech_dir, spoil
from commands import prepare, run
from scripts import TOY, checkpoint, own_data
from test_both_trainers import icefall_train

from recipe_guard.cli import cli
from recipe_guard.common.options import OrAuto, flag_of
from recipe_guard.experiment.folder import Experiment
from recipe_guard.loading.augmentation.options import AugmentOptions
from recipe_guard.plugin.options import ExecOptions, PluginOptions
from recipe_guard.plugin.script.flags import flags_of
from recipe_guard.plugin.train.run_state import HARMLESS_FLAGS
from recipe_guard.train.options import TrainOptions

pytestmark = pytest.mark.slow

OWN = "train", "--num-epochs", 1, "--tensorboard", "false"
BASE = "base/epoch-1.pt"
TOY_FLAGS = "--exp-dir", "toy", "--bpe-model", "data/lang_bpe/bpe.model"
# Where `changed` would come up with one that cannot work.
OTHER_VALUES = {"--size": "small", "--backend": "builtin", "--loaders": (1, 2), "--hide": "x", "--fail-on": "x"}
OTHER_VALUES |= {"--new-tokenizer": ("true", "--finetune-from", BASE), "--dropout": 0.2, "--max-rejected": 0.5}
OTHER_VALUES |= {"--half-type": "bfloat16"}
OTHER_VALUES |= dict.fromkeys(("--noise", "--rir"), ("dev", "--augment", "true"))


@pytest.fixture(scope="module")
def finished(once):
    """`exp` is our Conformer's, and `toy` an icefall recipe's."""

    def build(folder):
        sources = "--train", speech_dir(folder / "train", 8), "--dev", speech_dir(folder / "dev", 2)
        prepare(folder / "data", *sources, stages=("fbank", "bpe", "limits", "shar"))
        run(*OWN, cwd=folder)
        run("exec", *own_data(folder / "data"), TOY / "train.py", *TOY_FLAGS, cwd=folder)
        shutil.copytree(folder / "exp", folder / "base")

    return once("finished-runs", build)


@pytest.fixture
def project(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "project", symlinks=True)


def toy(project, *options, flags=(), **expected):
    script = TOY / "train.py", *TOY_FLAGS, "--start-epoch", 2, *flags
    return run("exec", *own_data(project / "data"), *options, *script, cwd=project, **expected)


def declared(options, is_harmless=False):
    """Whether each flag is harmless."""
    found = {}
    for each in fields(options):
        harmless = is_harmless or bool(each.metadata.get("harmless"))
        if is_dataclass(each.type):
            found |= declared(each.type, harmless)
        else:
            found[each.metadata["click"].get("flag", flag_of(each.name))] = harmless
    return found


def changed(command, flag):
    """The flag, with another value than its default."""
    (option,) = (each for each in cli.commands[command].params if flag in each.opts)
    kind = option.type._inner if isinstance(option.type, OrAuto) else option.type
    if option.is_flag:
        return [flag]
    if flag in OTHER_VALUES:
        return [flag, *value] if isinstance(value := OTHER_VALUES[flag], tuple) else [flag, value]
    if isinstance(kind, click.Choice):
        return [flag, next(choice for choice in kind.choices if choice != option.default)]
    if isinstance(kind, type(click.BOOL)):
        return [flag, "false" if option.default == "true" else "true"]
    return [flag, option.default + 1 if isinstance(option.default, int | float) else 77]


def flags_that(options, are_harmless):
    return [flag for flag, is_harmless in declared(options).items() if is_harmless == are_harmless]


@pytest.mark.parametrize("flag", flags_that(TrainOptions, are_harmless=False))
def test_our_trainer_notices_each_option_that_is_not_declared_harmless(project, flag):
    if flag in ("--use-fp16", "--use-bf16") and not hasattr(torch.amp, "GradScaler"):
        pytest.skip("needs torch 2.3")
    done = run(*OWN, *changed("train", flag), cwd=project, code=None, traceback=flag == "--world-size")
    refusals = {
        "--size": "holds a tiny model",
        "--model": "holds a tiny model",
        "--new-tokenizer": "did not start from",
        "--causal": "holds a model that is not causal",
        "--frozen-layers": "All of the Conformer is trained",
    }
    assert done.code
    assert refusals.get(flag, f"with {flag} ") in done.err


@pytest.mark.parametrize("flag", flags_that(ExecOptions, are_harmless=False))
def test_exec_notices_each_option_that_is_not_declared_harmless(project, flag):
    refusal, code = ("did not start from", 2) if flag == "--new-tokenizer" else (f"with {flag} ", 1)
    assert refusal in toy(project, *changed("exec", flag), code=code).err


def script_flags():
    return {
        flag: each
        for flag, each in flags_of(TOY / "train.py").items()
        if flag[2:].replace("-", "_") not in HARMLESS_FLAGS
    }


def test_exec_notices_each_flag_of_the_script_that_is_not_declared_harmless(project):
    flags = []
    for flag, default in script_flags().items():
        value = OTHER_VALUES.get(flag) or (int(not default) if isinstance(default, bool) else default + 1)
        flags += [flag, *(value if isinstance(value, tuple) else [value])]
    said = toy(project, flags=flags, code=1).err
    assert len(script_flags()) > 15
    assert [flag for flag in script_flags() if f"with {flag} " not in said] == []


def test_harmless_options_leave_a_finished_run_as_it_is(project):
    """Those that name files count by the content, as the tests below show. --scan-only trains nothing."""

    def all_changed(command, options):
        paths = [each.opts[0] for each in cli.commands[command].params if isinstance(each.type, click.Path)]
        flags = set(flags_that(options, are_harmless=True)) - {*paths, "--finetune-from", "--num-epochs", "--scan-only"}
        return [word for flag in sorted(flags) for word in changed(command, flag)]

    before = {path: path.read_bytes() for path in project.glob("*/*.pt")}
    assert "All 1 epochs are trained" in run(*OWN, *all_changed("train", TrainOptions), cwd=project).err
    toy(project, *all_changed("exec", ExecOptions), flags=("--save-every-n", 3, "--num-workers", 1))
    assert before == {path: path.read_bytes() for path in project.glob("*/*.pt")}


def test_icefall_train_hands_on_each_option_that_counts():
    """To `exec` or to the script, where the tests above take over. --size becomes the script's flags."""
    of_the_script = {"--max-duration", "--world-size", "--use-fp16", "--use-bf16", "--seed", "--size"}
    known = declared(TrainOptions) | declared(ExecOptions)
    counted = {flag for each in cli.commands["icefall-train"].params if not known.get(flag := each.opts[0], True)}
    assert counted - of_the_script <= {*declared(PluginOptions), *declared(AugmentOptions), "--new-tokenizer"}


def own(project, *flags, **expected):
    return run(*OWN, *flags, cwd=project, **expected)


def icefall(project, *flags, **expected):
    return icefall_train(TOY, "--num-epochs", 1, *flags, cwd=project, **expected)


@pytest.mark.parametrize(("train", "base"), [(own, "exp"), (icefall, "toy")])
def test_a_fine_tuned_run_is_tied_to_the_weights_of_its_base(project, train, base):
    shutil.copy(project / base / "epoch-1.pt", best := project / "best.pt")
    tuned = "--exp-dir", "tuned"
    train(project, *tuned, "--finetune-from", best)
    train(project, *tuned, "--finetune-from", best.rename(project / "renamed.pt"))
    assert "now there is no --finetune-from" in train(project, *tuned, code=1).err
    other = checkpoint(project / "renamed.pt")
    next(iter(other["model"].values())).add_(1)
    torch.save(other, best)
    assert "did not start from" in train(project, *tuned, "--finetune-from", best, code=2).err
    assert (
        "another --finetune-from"
        in run("check-skipped", "train", *tuned, "--given", "--finetune-from", best, cwd=project, code=2).err
    )


@pytest.mark.parametrize(("train", "exp"), [(own, "exp"), (toy, "toy")])
def test_a_finished_run_does_not_pass_for_one_on_other_transcripts(project, train, exp):
    before = {path: path.read_bytes() for pattern in ("*.json", "*.pt") for path in (project / exp).glob(pattern)}
    spoil(project / "data", "dev", n1=lambda cut, _: cut["supervisions"][0].update(text="GO GO"))
    assert "with another --dev" in train(project, code=1).err
    spoil(project / "data", "train", n1=lambda cut, _: cut["supervisions"][0].update(text="GO GO"))
    assert "on other transcripts" in train(project, code=1).err
    assert before == {path: path.read_bytes() for path in before}
    (project / exp / "made_from.json").unlink()  # as a run of the first release has none
    train(project)


@pytest.mark.parametrize("exp", ["exp", "toy"])
def test_the_record_says_where_the_data_lies(finished, exp):
    assert Experiment(finished / exp).provenance().data_dir == "../data"


def test_a_scripts_tokenizer_counts_by_its_content(project):
    model = project / "data/lang_bpe/bpe.model"
    toy(project, flags=("--bpe-model", shutil.copy(model, project / "copy.model")))
    model.write_bytes(model.read_bytes().replace(b"<sos/eos>", b"<sos/EOS>"))
    assert "with another --bpe-model" in toy(project, code=1).err


def test_a_script_that_starts_anew_loses_no_checkpoint_and_leaves_none_to_pass_for_its_own(project):
    toy(project, flags=("--num-epochs", 2))
    before = {path.name: path.read_bytes() for path in project.glob("toy/*.pt")}
    anew = "--start-epoch", 1, "--seed", 7
    assert "Use a new --exp-dir" in toy(project, "--finetune-from", "toy/epoch-2.pt", flags=anew, code=2).err
    toy(project, flags=anew)
    assert [path.name for path in project.glob("toy/*.pt")] == ["epoch-1.pt"]
    assert {path.name: path.read_bytes() for path in project.glob("toy/earlier-*/*.pt")} == before
