# shellcheck shell=bash disable=SC2034,SC2154
# Carnegie Mellon University's AN4: 50 minutes of spelled names, addresses and numbers.
# --corpus-dir names a checkout of github.com/cmusphinx/an4. Without it, one is cloned into download/an4.
corpus=an4
train=$data_dir/corpus/an4/train
dev=$data_dir/corpus/an4/dev
test=("$data_dir/corpus/an4/test")
