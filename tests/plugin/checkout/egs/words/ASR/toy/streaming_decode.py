"""Like icefall's streaming decoders, it takes cuts in place of a loader, and loads their audio itself."""

import argparse
from pathlib import Path

import sentencepiece as spm
import torch
from asr_datamodule import WordsDataModule
from decode import ctc_greedy_search, save_results
from lhotse import Fbank
from model import Model
from train import add_model_arguments
from train import get_params as training_params


def get_params():
    return training_params()


def decode_dataset(cuts, params, model, sp):
    results = []
    for cut in cuts:
        audio = cut.load_audio()
        assert audio.shape[0] == 1
        features = torch.from_numpy(Fbank().extract(audio, 16000))
        (frames,), _ = model.forward_encoder(features[None], torch.tensor([len(features)]))
        results.append((cut.id, cut.supervisions[0].text.split(), sp.decode(ctc_greedy_search(model, frames)).split()))
    return {params.decoding_method: results}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--exp-dir", type=Path)
    parser.add_argument("--lang-dir", type=Path)
    parser.add_argument("--epoch", type=int)
    add_model_arguments(parser)
    WordsDataModule.add_arguments(parser)
    args = parser.parse_args()
    params = get_params()
    sp = spm.SentencePieceProcessor(str(args.lang_dir / "bpe.model"))
    params.update(vars(args), decoding_method="ctc-greedy-search", vocab_size=len(sp))
    model = Model(params).eval()
    model.load_state_dict(torch.load(params.exp_dir / f"epoch-{params.epoch}.pt", "cpu", weights_only=False)["model"])
    results = decode_dataset(cuts=WordsDataModule(args).test_clean_cuts(), params=params, model=model, sp=sp)
    save_results(params=params, test_set_name="test-clean", results_dict=results)


if __name__ == "__main__":
    main()
