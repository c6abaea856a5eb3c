"""A decoding script with the functions, and the habits, of icefall's."""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path

import k2
import sentencepiece as spm
import torch
from asr_datamodule import WordsDataModule
from icefall import Lexicon, one_best_decoding, setup_logger
from model import Model
from train import add_model_arguments, get_params


def greedy_search(model, frames):
    tokens = [0]
    for frame in frames:
        if token := model.joiner((frame + model.embedding.weight[tokens[-1]]).tanh()).argmax().item():
            tokens.append(token)
    return tokens[1:]


def ctc_greedy_search(model, frames):
    return [token for token, _ in itertools.groupby(model.ctc_output(frames).argmax(-1).tolist()) if token]


def ctc_decoding(model, frames, H):
    # Entering a token's own state costs a little here, so the modified topology prefers to spell it twice.
    log_probs = model.ctc_output(frames).log_softmax(-1)
    log_probs = torch.nn.functional.pad(log_probs, (0, H.labels.max().item() + 1 - log_probs.size(1)), value=-50)
    H.scores = -1e-3 * (H.arcs.values()[:, 1] != 0) * (H.num_arcs < 5 * H.shape[0])
    dense = k2.DenseFsaVec(log_probs[None], torch.tensor([[0, 0, len(frames)]], dtype=torch.int32))
    path = one_best_decoding(lattice=k2.intersect_dense_pruned(H, dense, 20, 8, 30, 1000))
    return [token for token in path.aux_labels.tolist() if token > 0]


def decode_one_batch(params, model, sp, batch, H):
    assert not any(cut.id in params.fail_on for cut in batch["supervisions"]["cut"])
    encoded, lengths = model.forward_encoder(batch["inputs"], batch["supervisions"]["num_frames"])
    searches = {"greedy_search": greedy_search, "ctc-greedy-search": ctc_greedy_search}
    search = searches.get(params.decoding_method, lambda model, frames: ctc_decoding(model, frames, H))
    found = [search(model, frames[:length]) for frames, length in zip(encoded, lengths, strict=True)]
    return {f"{params.decoding_method}_beam-4": [sp.decode(tokens).split() for tokens in found]}


def decode_dataset(dl, params, model, sp, H):
    results = defaultdict(list)
    for batch in dl:
        for key, hyps in decode_one_batch(params=params, model=model, sp=sp, batch=batch, H=H).items():
            for cut, hyp in zip(batch["supervisions"]["cut"], hyps, strict=True):
                copies = 2 if cut.id == params.repeat else 0 if cut.id == params.forget else 1
                results[key] += [(cut.id, cut.supervisions[0].text.split(), hyp)] * copies
    return results


def post_processing(results):
    return [(name, *([word for word in words if word != "UH"] for words in texts)) for name, *texts in results]


def save_results(params, test_set_name, results_dict):
    lines = [f"{name} {ref} {hyp}\n" for rows in results_dict.values() for name, ref, hyp in rows]
    (params.exp_dir / f"recogs-{test_set_name}.txt").write_text("".join(lines))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--exp-dir", type=Path)
    parser.add_argument("--lang-dir", type=Path)
    parser.add_argument("--epoch", type=int)
    parser.add_argument(
        "--decoding-method", default="ctc-greedy-search", choices=["greedy_search", "ctc-greedy-search", "ctc-decoding"]
    )
    parser.add_argument("--max-token", type=int, help="To decode as if with a larger vocabulary")
    parser.add_argument("--fail-on", default="")
    parser.add_argument("--repeat")
    parser.add_argument("--forget")
    add_model_arguments(parser)
    WordsDataModule.add_arguments(parser)
    args = parser.parse_args()
    params = get_params()
    params.update(vars(args))
    setup_logger(f"{params.exp_dir}/log/log-decode")
    sp = spm.SentencePieceProcessor(str(params.lang_dir / "bpe.model"))
    params.vocab_size = sum(not token.startswith("#") for token in Lexicon(params.lang_dir).token_table.symbols)
    model = Model(params).eval()
    model.load_state_dict(torch.load(params.exp_dir / f"epoch-{params.epoch}.pt", "cpu", weights_only=False)["model"])
    H = None
    if params.decoding_method == "ctc-decoding":
        H = k2.ctc_topo(max_token=params.max_token or params.vocab_size - 1, modified=False)

    words = WordsDataModule(args)
    sets = {"test-clean": words.test_clean_cuts(), **words.test_other_cuts()}
    loaders = {name: words.test_dataloaders(cuts) for name, cuts in sets.items()}
    for name, dl in loaders.items():
        results = decode_dataset(dl=dl, params=params, model=model, sp=sp, H=H)
        save_results(params=params, test_set_name=name, results_dict=results)


if __name__ == "__main__":
    main()
