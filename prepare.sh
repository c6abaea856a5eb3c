#!/usr/bin/env bash
# Prepares data for training: manifests, features, a tokenizer and limits. With no data named, the demo's.
#
#   ./prepare.sh --train SRC... [--dev SRC] [--test SRC]...   SRC: a corpus in any form of docs/sources.md
#   ./prepare.sh --recipe demo|an4|mini_librispeech|librispeech [--corpus-dir DIR]
#
# Stages: -1 get the corpus, 0 import, 1 fbank, 2 BPE, 3 limits, 4 Shar. One whose inputs are unchanged is skipped.

# shellcheck disable=SC2034  # `recipe_guard` reads the options by name
set -euo pipefail
root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")" && pwd)

# Options
recipe=                     # A folder under egs/, or the path of a recipe.sh
corpus=                     # The corpus that stage -1 gets. A recipe sets this
corpus_dir=                 # Where that corpus is, or is to be downloaded
full_libri=true             # LibriSpeech: all 960 hours, not only the clean 100
train=()                    # Your training data. May be repeated
train_weight=()             # For each --train, its share of the utterances drawn. By default, each counts once
dev=                        # Your validation data. By default, a small part of train
test=()                     # Your test data. May be repeated
data_dir=data               # Where the results go
stage=-1                    # The first stage to run
stop_stage=4                # The last
nj=                         # Processes. By default, one for each core
executor=                   # The address of a Dask scheduler, whose workers then stand in for those
stall_timeout=auto          # End a process that is stuck for so many seconds
max_rejected=0.05           # Stop when a split loses more than this share. 1 never stops
audio_root=                 # Where relative audio paths start
channel=                    # The channel to use, from 0. By default, all mixed down
max_overrun=0.1             # Clamp a segment that overruns its audio by up to so many seconds
allow_pipes=auto            # Run the commands in wav.scp and in manifests. auto runs only decoders of audio
pipe_timeout=600            # Seconds that one command may take
max_recording_hours=12      # Refuse a longer recording
allow_empty_text=false      # Keep train and dev utterances without words
normalize_text=auto         # upper (or true) or lower: fold case and drop punctuation. auto suits a wav2vec2 base
allow_overlap=false         # Keep in train the audio that dev or a test set has too
perturb_speed=false         # Also train on copies at 0.9 and 1.1 times the speed
tokens=auto                 # bpe or char. auto is char for text without spaces
vocab_size=auto             # BPE pieces. auto goes by the amount of text
bpe_model=                  # Use this sentencepiece model instead of training one
finetune_from=              # Start from an experiment, a checkpoint, an export, a model's folder or its Hugging Face id
new_tokenizer=false         # Keep only its encoder, under a tokenizer and heads made for this data
model=both                  # The heads that the data must suit: transducer, ctc or both
min_duration=auto           # Leave out shorter train and dev utterances
max_cut_duration=auto       # Leave out longer ones
min_tokens_per_second=auto  # Leave out sparser transcripts
max_tokens_per_second=auto  # Leave out denser transcripts
exclude=()                  # Leave out the ids that start the lines of this file. May be repeated
shar=false                  # Stream train from lhotse Shar shards, for a corpus larger than memory
shard_size=auto             # Cuts in a shard
# End of options

source "$root/local/common.sh"
source "$root/local/options.sh"
parse_options_over_recipe "$@"
((${#extra_args[@]} == 0)) || die_of_usage "prepare.sh takes nothing after --"
[[ $recipe != demo ]] || protect_from_demo "$data_dir"
stages=(import fbank bpe limits shar)
((stage <= 0)) || check_skipped "${stages[@]:0:stage}"

if [[ -n $corpus ]] && runs_stage -1; then
  log "Stage -1: get the corpus $corpus"
  recipe_guard corpus "$corpus" "$data_dir/corpus/$corpus"
fi

if runs_stage 0; then
  log "Stage 0: import"
  recipe_guard import
fi

if runs_stage 1; then
  log "Stage 1: fbank"
  recipe_guard fbank
fi

if runs_stage 2; then
  log "Stage 2: BPE"
  recipe_guard bpe
fi

if runs_stage 3; then
  log "Stage 3: limits"
  recipe_guard limits
fi

if [[ $shar == true ]] && runs_stage 4; then
  log "Stage 4: Shar"
  recipe_guard shar
fi
