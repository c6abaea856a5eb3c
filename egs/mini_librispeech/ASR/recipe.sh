# shellcheck shell=bash disable=SC2034,SC2154
# Mini LibriSpeech: 5 hours of read English. Dev and test are seven speakers of train-clean-5, who are not trained on.
# --corpus-dir names the folder that holds train-clean-5. If it is not there, it is downloaded with dev-clean-2.
corpus=mini_librispeech
train=$data_dir/corpus/mini_librispeech/train.jsonl.gz
dev=$data_dir/corpus/mini_librispeech/dev.jsonl.gz
test=("$data_dir"/corpus/mini_librispeech/{test,dev-clean-2}.jsonl.gz)

for folder in "${corpus_dir:-download}"{,/LibriSpeech}; do
  if [[ -d $folder/train-clean-5 && ! -d $folder/dev-clean-2 ]]; then test=("${test[0]}"); fi
done
