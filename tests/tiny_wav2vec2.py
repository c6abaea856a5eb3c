"""Models of wav2vec2's kind with random weights, in folders as transformers publishes them."""

import json
import string

import pytest
import torch

# The blank is not first, and the order is not ours.
VOCABULARY = ["|", *reversed(string.ascii_uppercase), "'", "[UNK]", "[PAD]"]
SIZES = {
    "conv_dim": [16] * 3,
    "conv_kernel": [40, 7, 4],
    "conv_stride": [20, 4, 4],
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}


def publish(folder, model_type="wav2vec2", has_head=True, **settings):
    """Returns the model."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    tokens = {"vocab_size": len(VOCABULARY), "pad_token_id": len(VOCABULARY) - 1}
    config = transformers.AutoConfig.for_model(model_type, **SIZES | tokens | settings)
    model = (transformers.AutoModelForCTC if has_head else transformers.AutoModel).from_config(config).eval()
    model.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({token: row for row, token in enumerate(VOCABULARY)}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "[PAD]", "unk_token": "[UNK]"}))
    return model
