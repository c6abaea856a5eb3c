"""From a name to a folder. The hub is a stand-in that fills a real cache."""

import pytest

from recipe_guard.common.errors import UsageError
from recipe_guard.experiment.published import hub_id, locate, model_type, require_wav2vec2

hub = pytest.importorskip("huggingface_hub")

SETTINGS = ["config.json", "preprocessor_config.json", "vocab.json"]
UNWANTED = ["modeling_own.py", "tf_model.h5", "adapter.fra.safetensors", "training_args.bin", "runs/config.json"]


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The list of the files of acme/ears. While it is empty, the hub is out of reach."""
    files, cache = [], tmp_path / "cache/models--acme--ears"

    def listed(name):
        if not files or name != "acme/ears":
            raise ConnectionError("No route to host")
        return files

    def download(name, file):
        for path, content in [("refs/main", "0" * 40), (f"snapshots/{'0' * 40}/{file}", '{"model_type": "hubert"}')]:
            (cache / path).parent.mkdir(parents=True, exist_ok=True)
            (cache / path).write_text(content)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr(hub, "list_repo_files", listed)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    return files


@pytest.mark.parametrize(
    ("weights", "others"), [("model.safetensors", ["pytorch_model.bin"]), ("pytorch_model.bin", [])]
)
def test_an_id_is_downloaded_once_and_without_code(repository, weights, others):
    repository += [*SETTINGS, *UNWANTED, *others, weights]
    folder = locate("acme/ears")
    assert {path.name for path in folder.iterdir()} == {*SETTINGS, weights}
    assert (hub_id(folder), model_type(folder)) == ("acme/ears", "hubert")
    repository.clear()
    assert locate("acme/ears") == locate(folder) == folder


def test_an_export_is_downloaded_without_what_only_sherpa_onnx_reads(repository):
    needed = {"export.json", "ctc.onnx", "weights.safetensors", "bpe.model", "text.json", "lm_weights.json"}
    repository += [*needed, "ctc.int8.onnx", "tokens.txt", "README.md"]
    assert {path.name for path in locate("acme/ears").iterdir()} == needed


def test_a_download_that_broke_off_is_finished(repository):
    hub.hf_hub_download("acme/ears", "config.json")
    repository += [*SETTINGS, "model.safetensors"]
    assert (locate("acme/ears") / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("config", "absent"),
    [
        ('{"architectures": ["HubertForCTC"]}', "vocab.json"),
        ('{"model_type": "whisper"}', "tokenizer.json"),
        ('{"model_type": "hubert"}', "model-2-of-2.safetensors"),
    ],
)
def test_a_cache_that_another_program_filled_is_completed(repository, tmp_path, config, absent):
    repository += [*{*SETTINGS[:2], "model-1-of-2.safetensors", "model-2-of-2.safetensors", absent}]
    for name in set(repository) - {absent}:
        hub.hf_hub_download("acme/ears", name)
    next(tmp_path.rglob("config.json")).write_text(config)
    assert (locate("acme/ears") / absent).exists()


def test_a_bare_encoder_is_found_again_without_the_hub(repository):
    repository += ["config.json", "model.safetensors"]
    folder = locate("acme/ears")
    repository.clear()
    assert locate("acme/ears") == folder


def test_another_type_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "data2vec-audio"}')
    with pytest.raises(UsageError, match="is of the type data2vec-audio"):
        require_wav2vec2(tmp_path)


def test_a_wrong_name_is_refused(repository, tmp_path):
    repository += ["README.md"]
    (tmp_path / "exp").mkdir()
    for name, message in [
        ("acme/ears", "holds neither"),
        ("acme/eras", r"Hugging Face did not give it \(No route to host\)"),
        ("exp/typo", r"exp/typo does not exist\.$"),
        ("typo", r"typo does not exist\.$"),
    ]:
        with pytest.raises(UsageError, match=message):
            locate(name)
