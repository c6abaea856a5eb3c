"""Fine-tuning from a folder in the layout of a published icefall model."""

import os
from collections import Counter

import pytest
import torch
from builders import WORDS_MODEL
from commands import run
from scripts import TOY, publish_repository
from test_icefall import RECIPES, STREAMING

from recipe_guard.common.errors import UsageError
from recipe_guard.data.text.alphabet import normalization_for
from recipe_guard.data.text.vocabulary import train_characters
from recipe_guard.experiment import checkpoints
from recipe_guard.experiment.finetuning import Finetuning
from recipe_guard.experiment.icefall_repository import needed_files
from recipe_guard.models.tokenizer import Tokenizer
from recipe_guard.plugin.plan import PlannedFlags
from recipe_guard.plugin.script.flags import flags_of
from recipe_guard.plugin.shapes import shape_of

BPE_MODEL = WORDS_MODEL / "exp/bpe.model"
OTHERS = ["README.md", "exp/cpu_jit.pt", "exp/encoder-epoch-99-avg-1.onnx", "data/lang_bpe_500/HLG.pt", "log/log-train"]


@pytest.fixture
def repository(tmp_path):
    weights = {"decoder.embedding.weight": torch.zeros(len(Tokenizer.load(BPE_MODEL)), 2)}
    return publish_repository(tmp_path / "repository", weights, BPE_MODEL)


@pytest.mark.parametrize(
    "names",  # as in icefall's docs and CI. The first is the one to take
    [
        ["exp/pretrained.pt", "exp/epoch-30.pt", "exp/pretrained-epoch-30-avg-9.pt"],
        ["exp/pretrained-iter-1224000-avg-14.pt", "exp/epoch-30.pt"],
        ["exp/pretrained_epoch_10_avg_2.pt"],
        ["exp/pretraind.pt"],
        ["pretrained.pt"],
        ["exp/epoch-20.pt", "exp/epoch-9.pt"],
    ],
)
def test_only_one_checkpoint_and_the_tokenizer_are_downloaded(names):
    tokenizer = "data/lang_bpe_500/bpe.model"
    assert needed_files([*OTHERS, *names, tokenizer]) == [names[0], tokenizer]
    assert needed_files([*OTHERS, tokenizer]) == []


def test_a_repository_gives_its_weights_its_tokenizer_and_its_case(repository):
    other = repository / "data/lang_bpe_2000/bpe.model"
    other.parent.mkdir()
    other.write_bytes(train_characters(Counter("ab")).model)
    for base in (repository, repository / "exp", repository / "exp/pretrained.pt"):
        assert Finetuning(base).average().paths == [repository / "exp/pretrained.pt"]
        assert Finetuning(base).bpe_model == repository / "data/lang_bpe_500/bpe.model"
    assert normalization_for(Finetuning(repository)) == "upper"
    with pytest.raises(UsageError, match="another tokenizer"):
        PlannedFlags.of_base(Finetuning(repository), None, TOY / "train.py", other)


def test_the_tokenizer_of_prepared_data_is_not_taken_for_the_bases(repository):
    (repository / "data/.stages").mkdir()
    assert not Finetuning(repository / "exp/pretrained.pt").bpe_model.exists()


def test_a_clone_without_its_large_files_or_with_several_models_says_so(repository):
    (repository / "exp/pretrained.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UsageError, match=r"git lfs pull --include pretrained\.pt"):
        Finetuning(repository).average()
    (repository / "exp/pretrained.pt").rename(repository / "exp/pretrained-epoch-9-avg-2.pt")
    (repository / "exp/pretrained-epoch-30-avg-5.pt").touch()
    with pytest.raises(UsageError, match="several models"):
        Finetuning(repository).average()


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("ICEFALL_ROOT"), reason="needs ICEFALL_ROOT")
def test_the_first_zipformers_shape_comes_from_its_weights(tmp_path):
    script, saver = RECIPES / "pruned_transducer_stateless7_streaming/train.py", tmp_path / "save.py"
    saver.write_text(f"""import sys, torch
sys.path.insert(0, "{script.parent}")
import train
params = train.get_params()
params.update(vars(train.get_parser().parse_args()), blank_id=0, vocab_size=9)
torch.save({{"model": train.get_transducer_model(params).state_dict()}}, "{tmp_path}/pretrained.pt")""")
    flags = dict(zip(STREAMING.split()[::2], STREAMING.split()[1::2], strict=True))
    flags |= {"--num-encoder-layers": "2,1", "--nhead": "2,4", "--joiner-dim": "24", "--context-size": "3"}
    run("exec", saver, *(part for pair in flags.items() for part in pair))
    weights = checkpoints.peek(tmp_path / "pretrained.pt")["model"]
    assert {flag: str(value) for flag, value in shape_of(weights, script, flags_of(script)).items()} == flags
    with pytest.raises(UsageError, match="like pruned_transducer_stateless7"):
        shape_of(weights, other := RECIPES / "zipformer/train.py", flags_of(other))
