# shellcheck shell=bash disable=SC2034
# A template for your own data. Copy this folder to egs/NAME, fill it in, and run ./run.sh --recipe NAME.
# Any option of `./run.sh --help` can be set here, with _ for -. The command line still wins.

# Each is a Kaldi data directory (wav.scp and text at least), a lhotse cuts manifest or a Shar folder.
train=(my_corpus/train) # one or more
dev=my_corpus/dev       # delete this line to have a small part of train held out
test=(my_corpus/test)   # one or more

# train_weight=(1 3)             # for each of several corpora, its share of the utterances drawn
# audio_root=/corpora/mine       # if wav.scp's relative paths start somewhere unusual
# normalize_text=upper           # if the transcripts mix case and punctuation
# perturb_speed=true             # helps below a few hundred hours, and triples the work
# shar=true                      # stream train from shards, if it is larger than memory
# size=medium
# use_bf16=true
# decoding_method=(modified_beam_search ctc-decoding)
# train_flags=(--base-lr 0.001)  # any flag of `recipe-guard train --help`
