"""From a model's name, which is a path or a Hugging Face id, to a folder on this machine. Imports no torch."""

import importlib
import importlib.util
import logging
import math
import re
import shlex
import sys
import warnings
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import click

from recipe_guard.common.console import some
from recipe_guard.common.errors import RecipeError, UsageError, first_line
from recipe_guard.common.feasibility import WAV2VEC2_SUBSAMPLING
from recipe_guard.common.features import FRAME_SAMPLES, SAMPLE_RATE
from recipe_guard.common.files import Json, read_json
from recipe_guard.experiment import icefall_repository
from recipe_guard.experiment.folder import EXPORT_RECORD, Experiment

log = logging.getLogger(__name__)

_CONFIG = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_IN_THE_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+$")
# The first form that a model comes in is used. A large model is cut into shards.
_WEIGHTS = (re.compile(r"model(-\d+-of-\d+)?\.safetensors"), re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin"))
_SETTINGS = re.compile(r"[^/]+\.json|merges\.txt")
_OF_AN_EXPORT = re.compile(r"\w+\.(onnx|weights|safetensors|json|model|vocab)")
_VOCABULARIES = ("vocab.json", "tokenizer.json")

# As transformers calls them. XLS-R and MMS are of the type wav2vec2.
_WAV2VEC2_KIN = ("wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat")
_SPECIAL_TOKEN = re.compile(r"<.+>|\[.+\]")
_BLANK, _SPACE = "<blk>", "\u2581"  # as our tokenizers write them


class ModelName(click.ParamType):  # type: ignore[type-arg]  # generic only in recent click
    """For an option that takes a path or a Hugging Face id. The command gets a path that exists."""

    name = "model"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        try:
            return locate(value)
        except UsageError as error:
            self.fail(str(error), param, ctx)


def is_hub_id(name: str | Path) -> bool:
    """Not if a folder here has the name of its owner: exp/typo is no business of the hub's."""
    return bool(_HUB_ID.fullmatch(str(name))) and not Path(name).parent.is_dir()


def locate(name: str | Path) -> Path:
    """A path is itself. An id is downloaded once, and found in Hugging Face's cache from then on."""
    if (path := Path(name)).exists():
        return path
    if not is_hub_id(name):
        raise UsageError(f"{name} does not exist.")
    hub = _imported("huggingface_hub", f"{name} does not exist. As a Hugging Face id, it")
    with suppress(OSError, ValueError):
        if _is_whole(cached := Path(hub.snapshot_download(str(name), local_files_only=True, allow_patterns=[]))):
            return cached
    try:
        if not (needed := _needed_files(hub.list_repo_files(str(name)))):
            raise UsageError(f"{name} holds neither a model of transformers' nor a checkpoint of icefall's.")
        log.info(f"Downloading {name} from Hugging Face.")
        for file in needed:
            hub.hf_hub_download(str(name), file)
        return Path(hub.snapshot_download(str(name), local_files_only=True, allow_patterns=[]))
    except UsageError:
        raise
    except Exception as error:  # each HTTP library has errors of its own
        raise UsageError(
            f"{name} does not exist here, and Hugging Face did not give it ({first_line(error).rstrip('.')}). "
            "Check the name. Without a network, name a folder that holds the model."
        ) from None


def folder_of(exp_dir: Path) -> Path:
    """For `--exp-dir`, where a folder that does not exist is left to the command to explain."""
    return locate(exp_dir) if is_hub_id(exp_dir) else exp_dir


def results_folder(exp_dir: Path) -> Path:
    """Where a command writes what it makes with a model. Not into Hugging Face's cache, nor into an export."""
    if name := str(exp_dir) if is_hub_id(exp_dir) else hub_id(exp_dir):
        return Path(f"exp-{name.replace('/', '--')}")
    is_handed_over = Experiment(exp_dir).is_export()  # and results hold transcripts and paths
    return Path(f"{exp_dir.resolve()}-results") if is_handed_over else exp_dir


def hub_id(folder: Path) -> str | None:
    """Of a folder that `locate` gave for an id."""
    return "/".join(found.groups()) if (found := _IN_THE_CACHE.search(folder.as_posix())) else None


def name_of(folder: Path) -> str:
    """For a message."""
    return hub_id(folder) or str(folder)


def config_of(folder: Path, name: str = _CONFIG) -> Json:
    """Empty if the folder has no such file."""
    return read_json(folder / name) if (folder / name).is_file() else {}


def model_type(folder: Path) -> str | None:
    """As transformers calls the model in the folder, such as `wav2vec2` or `whisper`. None if it holds none."""
    return config_of(folder).get("model_type")


def weight_files(folder: Path) -> list[Path]:
    """Of a model of transformers'."""
    return [folder / name for name in _weights_among([path.name for path in folder.iterdir()])]


def require_wav2vec2(folder: Path) -> None:
    """Of a folder that has a `model_type`."""
    name, config, usual_hop = name_of(folder), config_of(folder), WAV2VEC2_SUBSAMPLING * FRAME_SAMPLES
    if (kind := config["model_type"]) not in _WAV2VEC2_KIN:
        remedy = " Whisper can teach one, with `recipe-guard label`." if kind == "whisper" else ""
        raise UsageError(f"{name} is of the type {kind}. Name a CTC model: {', '.join(_WAV2VEC2_KIN)}.{remedy}")
    rate = config_of(folder, "preprocessor_config.json").get("sampling_rate", SAMPLE_RATE)
    if (
        rate != SAMPLE_RATE
        or config.get("add_adapter")
        or math.prod(config.get("conv_stride", [usual_hop])) != usual_hop
    ):
        raise UsageError(f"{name} does not make 50 frames a second of 16 kHz audio, as others of its type do.")
    if not weight_files(folder):
        raise UsageError(f"{name} has neither model.safetensors nor pytorch_model.bin.")
    require_extra("transformers", name)


def alphabet_of(folder: Path) -> dict[str, int]:
    """The row of the CTC head for each character, the space and the blank, spelled as our tokenizers' pieces.

    Empty if the model has no head, or one that writes something else, such as phonemes.
    """
    config, rows, settings = (config_of(folder, name) for name in (_CONFIG, "vocab.json", "tokenizer_config.json"))
    if any(isinstance(each, dict) for each in rows.values()):  # MMS has an alphabet for each language
        rows = rows.get(settings.get("target_lang", ""), {})
    characters = {token: row for token, row in rows.items() if not _SPECIAL_TOKEN.fullmatch(token)}
    if not _has_ctc_head(config) or {len(token) for token in characters} != {1}:
        return {}
    if max(characters.values()) >= config.get("vocab_size", math.inf):
        raise UsageError(f"{folder / 'vocab.json'} has more tokens than the model's {config['vocab_size']} outputs.")

    def token(role: str, usual: str) -> str:
        named = settings.get(role) or usual
        return str(named["content"] if isinstance(named, dict) else named)

    spaces = (token("word_delimiter_token", "|"), " ")
    blank = rows.get(token("pad_token", "<pad>"), config.get("pad_token_id", 0))
    return {_SPACE if each in spaces else each: row for each, row in characters.items()} | {_BLANK: cast(int, blank)}


def characters_of(alphabet: Collection[str]) -> list[str]:
    return [piece for piece in alphabet if piece not in (_BLANK, _SPACE)]


def import_transformers(what: str) -> Any:
    """Without its advice and progress bars. `what` needs it, and starts the message if it is absent."""
    transformers = _imported("transformers", what)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "Support for mismatched key_padding_mask")  # in its WavLM
    return transformers


def shape_of(config: Json) -> Json:
    """The settings that belong to its type of model. The rest of a config.json can name code, kernels and paths."""
    transformers = import_transformers(config["model_type"])
    of_the_type = transformers.AutoConfig.for_model(config["model_type"]).to_dict().keys()
    own = of_the_type - transformers.PreTrainedConfig().to_dict().keys() | {"model_type"}
    return {name: value for name, value in config.items() if name in own and value is not None}


def load_pretrained(auto_class: str, folder: Path, config: Any, may_lack: Collection[str] = ()) -> tuple[Any, set[str]]:
    """Also returns the weights that it left random. Each must have one of `may_lack` in its name."""
    models = getattr(import_transformers(name_of(folder)), auto_class)
    try:
        model, found = models.from_pretrained(
            folder,
            config=config,
            dtype="float32",
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # to be named below
            local_files_only=True,
            trust_remote_code=False,
            weights_only=True,
        )
    except Exception as error:  # each form of weights has errors of its own
        raise RecipeError(f"The weights in {folder} do not open ({first_line(error)}). Download them again.") from None
    unset = {*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])}
    if lacking := sorted(name for name in unset if not any(part in name for part in may_lack)):
        raise RecipeError(f"The weights in {folder} do not fit its config.json, and leave unset {some(lacking)}.")
    return model, unset


def require_extra(package: str, what: str) -> None:
    if not importlib.util.find_spec(package):
        command = f'{shlex.quote(sys.executable)} -m pip install ".[pretrained]"'  # run.sh activates no venv
        raise UsageError(f"{what} needs {package}. In recipe_guard's checkout, run: {command}")


def _imported(package: str, what: str) -> Any:
    require_extra(package, what)
    return importlib.import_module(package)


def _has_ctc_head(config: Json) -> bool:
    return any(name.endswith("ForCTC") for name in config.get("architectures") or ())


def _weights_among(names: Collection[str]) -> list[str]:
    return next(filter(None, (sorted(filter(form.fullmatch, names)) for form in _WEIGHTS)), [])


def _needed_files(names: Collection[str]) -> list[str]:
    """No code, and the weights in one form only. The files that `_is_whole` looks for come last."""
    if EXPORT_RECORD in names:
        return [*filter(_OF_AN_EXPORT.fullmatch, set(names) - {EXPORT_RECORD}), EXPORT_RECORD]
    if _CONFIG not in names or not (weights := _weights_among(names)):
        return icefall_repository.needed_files(names)
    return sorted([*filter(_SETTINGS.fullmatch, names), *weights], key=lambda name: name in _VOCABULARIES)


def _is_whole(cached: Path) -> bool:
    """A download may have broken off, and another program may have wanted only some of the files."""
    if (cached / EXPORT_RECORD).exists():
        return True
    if (config := config_of(cached)) and (weights := weight_files(cached)):
        if (shard := re.search(r"-of-(\d+)", weights[0].name)) and len(weights) < int(shard[1]):
            return False
        if config.get("model_type") == "whisper":
            return any((cached / name).exists() for name in _VOCABULARIES)
        return (cached / "vocab.json").exists() or not _has_ctc_head(config)
    checkpoint = icefall_repository.checkpoint_in(cached)
    return bool(checkpoint and icefall_repository.tokenizer_of(checkpoint))
