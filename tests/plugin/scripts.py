"""Running the toy recipe, or icefall's, with the guards and without."""

import runpy
import sys
from pathlib import Path

import builders
import torch
from commands import Process, rank_environments, run

from recipe_guard.plugin.script.patching import prepare_process

TOY = Path(__file__).parent / "checkout/egs/words/ASR/toy"
NAN = builders.features_filled_with(float("nan"))

# What stock scripts assert on, or train a model of NaNs from, and the code that each gets.
FAULTS = {
    builders.two_supervisions: "several_supervisions",
    builders.no_supervision: "no_supervision",
    builders.tiny_cut: "too_short",
    NAN: "non_finite_features",
    builders.too_much_text: "infeasible",
    builders.features_gone: "unreadable",
}


def plant_faults(data):
    """In train and in dev. Returns the code of each id."""
    planted = {}
    for split in ("train", "dev"):
        builders.spoil(data, split, **{f"n{number}": fault for number, fault in enumerate(FAULTS)})
        planted |= {f"{split}-{number:03d}": code for number, code in enumerate(FAULTS.values())}
    return planted


def own_data(data):
    return "--train-cuts", data / "fbank/cuts_train.jsonl.gz", "--dev-cuts", data / "fbank/cuts_dev.jsonl.gz"


def two_ranks():
    return "--world-size", 2, "--master-port", rank_environments(2)[0]["MASTER_PORT"]


def train_toy(data, exp, *flags, guards=(), recipe=TOY, **options):
    places = "--exp-dir", exp, "--bpe-model", data / "lang_bpe/bpe.model"
    return run("exec", *own_data(data), "--max-rejected", 1, *guards, recipe / "train.py", *places, *flags, **options)


def _stock(script, arguments):
    prepare_process(script, "auto")
    sys.argv = [str(script), *arguments]
    runpy.run_path(str(script), run_name="__main__")


def run_stock(script, *arguments):
    return Process(_stock, script, [str(argument) for argument in arguments]).wait(1500)


def checkpoint(path):
    return torch.load(path, map_location="cpu", weights_only=False)


def is_finite(path):
    return all(tensor.isfinite().all() for tensor in checkpoint(path)["model"].values())


def publish_repository(folder, weights, bpe_model):
    """In the layout that icefall's docs show, with some of the other files that such a repository has."""
    for name in ("exp/jit_script.pt", "exp/cpu_jit.pt", "data/lang_bpe_500/HLG.pt", "data/lm/G_4_gram.pt", "README.md"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    torch.save({"model": weights}, folder / "exp/pretrained.pt")
    (folder / "data/lang_bpe_500/bpe.model").write_bytes(bpe_model.read_bytes())
    return folder
