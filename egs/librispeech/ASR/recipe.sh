# shellcheck shell=bash disable=SC2034,SC2154
# LibriSpeech, with settings for a GPU. --corpus-dir names the folder that holds train-clean-100 and the rest.
# Parts that are not there are downloaded: 60 GB, or 7 GB with --full-libri false.
corpus=librispeech
train=$data_dir/corpus/librispeech/train.jsonl.gz
dev=$data_dir/corpus/librispeech/dev.jsonl.gz
test=("$data_dir"/corpus/librispeech/test-{clean,other}.jsonl.gz)

perturb_speed=true
size=large
num_epochs=30
use_fp16=true
decoding_method=(greedy_search modified_beam_search ctc-greedy-search)
