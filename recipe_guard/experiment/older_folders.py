"""All that is needed only to read an experiment of an earlier release."""

from pathlib import Path

from recipe_guard.common.files import Json, read_json
from recipe_guard.experiment import checkpoints
from recipe_guard.experiment.checkpoints import Average, Checkpoint


def provenance(root: Path, stored: Json, latest: Path | None) -> Json:
    """Completes `stored`, the content of made_from.json, from the other files. The earliest runs have no such file."""
    if not stored and latest and checkpoints.is_ours(checkpoint := checkpoints.peek(latest)):
        run = _read(root / "run.json")
        options = checkpoint["scheduler"] | {name: run[name] for name in ("seed", "precision") if name in run}
        stored = {"utterances": checkpoint["plan"].get("cuts", [0])[0], "options": options}
    elif not stored:
        stored = {"utterances": _read(root / "guard/state.json").get("train_cuts", 0)}
    options, chosen = stored.get("options", {}), {}
    if precision := options.pop("precision", None):  # our Conformer's record, which does not say what was given
        chosen = {name: options.pop(name) for name in ("base_lr", "warm_step", "lr_epochs") if name in options}
        chosen |= {"use_fp16": precision == "fp16", "use_bf16": precision == "bf16"}
    return stored | {"chosen": chosen, "base": _read(root / "finetune.json") or None}


def before_augmentation(stored: Json) -> Json:
    """A record that does not name `--augment` is of a run without it."""
    if "augment" in (options := stored.get("options", {})):
        return stored
    chosen = stored.get("chosen", {}) | {"augment": False}
    return stored | {"options": options | {"augment": None, "noise": "", "rir": ""}, "chosen": chosen}


def chose_running_average(choice: Json, last: Checkpoint) -> bool:
    """For an averaging.json that does not say. The epoch before those averaged was there, unless they were capped."""
    was_capped = choice["avg"] == max(each["avg"] for each in choice["dev"]) < choice["epoch"] // 2
    return bool(checkpoints.running_updates(last)) and choice["epoch"] > choice["avg"] and not was_capped


def has_decoded_with(root: Path, average: Average) -> bool:
    """Without averaging.json, only its scores tell an epoch that was pruned in training from one lost since."""
    names = [path.name for path in average.paths]
    return any(read_json(path).get("checkpoints") == names for path in root.glob("decode/*/*/score.json"))


def guard_state(checkpoint: Checkpoint, manifests: list[str]) -> Json:
    """Without `versions`, the guard cannot tell by itself that its rejections are out of date."""
    state: Json = checkpoint["guard"]
    is_outdated = "versions" not in state and checkpoint["plan"]["manifests"] != manifests
    return state | {"rejected": {}} if is_outdated else state


def _read(path: Path) -> Json:
    return read_json(path) if path.exists() else {}
