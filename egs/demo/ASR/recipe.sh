# shellcheck shell=bash disable=SC2034,SC2154
# Synthetic speech, joined from words that ship with the package, with faults planted in train and dev.
corpus=demo
train=$data_dir/corpus/demo/train
dev=$data_dir/corpus/demo/dev
test=("$data_dir/corpus/demo/test")

num_epochs=12
