#!/usr/bin/env bash
# From data to a word error rate. With no data named, it runs a demo on synthetic speech.
#
#   ./run.sh --train SRC... [--dev SRC] [--test SRC]... [options] [-- flags for `recipe-guard train`]
#   ./run.sh --train SRC --test SRC --icefall-recipe DIR [options] [-- flags for DIR/train.py]
#   ./run.sh --recipe demo|an4|mini_librispeech|librispeech [--corpus-dir DIR]
#
# Stages: 0 prepare, 1 train, 2 decode, 3 export and report. The same command resumes an interrupted run.

# shellcheck disable=SC2034,SC2154  # `recipe_guard` reads the options by name, and prepare.sh declares some
set -euo pipefail
root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")" && pwd)

# Options
stage=0              # The first stage to run
stop_stage=3         # The last
exp_dir=exp          # Checkpoints, logs and results
icefall_recipe=      # Train this recipe of icefall's, such as $ICEFALL_ROOT/egs/librispeech/ASR/zipformer
size=auto            # tiny, mini, small, medium or large. auto goes by the hours and the device
num_epochs=auto      # Raise it to extend a finished run
max_duration=auto    # Padded seconds in a batch. auto measures what fits
world_size=1         # Ranks to start, one for each GPU
backend=auto         # k2 or builtin. auto uses k2 if it imports
accelerate=auto      # Replace an icefall recipe's costly parts with faster equals. auto is true
use_fp16=auto        # Mixed precision with float16. With both on auto, a GPU trains in half precision
use_bf16=auto        # Mixed precision with bfloat16
memory_limit=        # Cap each rank's CUDA memory, in GiB
save_every_n=2000    # Steps between checkpoint-N.pt files
keep_last_k=5        # How many of those to keep
keep_epochs=         # How many epoch-N.pt files to keep. By default, all
seed=42              # For the weights, the order and the augmentation
augment=auto         # Vary speed, level, room, noise and band. auto starts with SpecAugment, true at once
noise=()             # A folder of recorded noises to augment with too, such as MUSAN. May be repeated
rir=()               # A folder of rooms' impulse responses, likewise
guards=true          # Check each training step
on_bad_batch=skip    # skip trains on the rest of the batch; raise stops
max_failed_steps=10  # In a row, before stopping
max_rollbacks=3      # Times to go back to a healthy state when the model diverges
stall_timeout=auto   # Seconds after which a stuck process is ended. auto follows the run's pace
max_restarts=3       # Times to go on from the last checkpoint after a stall or a crash
max_saved_mb=500     # Disk for saved batches
decoding_method=()   # A search, or all. May be repeated. By default the greedy ones, and for a large set a beam search
beam_size=auto       # For modified_beam_search: 4, or 64 with --lm
ctc_topo=auto        # For ctc-decoding: standard or modified
lm=                  # Also decode with an n-gram model: train, a text file or an ARPA file
lm_order=3           # Of a model that is estimated from text
ngram_lm_scale=auto  # Its weight. auto is tuned on dev
word_bonus=auto      # For each word, with --lm. auto is tuned on dev
blank_penalty=auto   # For each blank, with --lm. auto is tuned on dev for CTC
ilme_scale=auto      # How much of a transducer's own language model --lm replaces. auto is tuned on dev
hotwords=            # Also decode with this file of words and phrases to favour
context_score=1.5    # For each token of a hotword
epoch=auto           # The last epoch to decode with
avg=auto             # How many epochs to average. auto is what dev chose
allow_missing=false  # Exit 0 even if test utterances could not be decoded. They still count
suspects=true        # Rank the training transcripts by how badly the model fits them
export=false         # Write files for sherpa-onnx in stage 3, and prove them on the test sets
int8=false           # Also export with 8-bit weights
tolerance=1          # The percentage of words that the export may change
# End of options

train_flags=() # a recipe's further flags for training
source "$root/local/common.sh"
source "$root/local/options.sh"
inner_script=$root/prepare.sh
parse_options_over_recipe "$@"
drop_overridden_train_flags
RECIPE_GUARD_COMMAND=$program$(printf ' %q' "$@") && export RECIPE_GUARD_COMMAND # for the report
[[ -z $icefall_recipe || -f $icefall_recipe/train.py ]] || die_of_usage "--icefall-recipe $icefall_recipe has no train.py"
[[ -z $icefall_recipe || ($guards == true && $shar == false) ]] || die_of_usage "--icefall-recipe takes neither --guards nor --shar"
[[ $int8 == false || $export == true ]] || die_of_usage "--int8 true needs --export true"

train() {
  if [[ -n $icefall_recipe ]]; then
    recipe_guard icefall-train "$icefall_recipe" "$@" -- "${extra_args[@]}"
  else
    recipe_guard train "$@" "${train_flags[@]}" "${extra_args[@]}"
  fi
}

# Now, and not after hours of preparing or training.
((stage >= 1)) || ! runs_stage 1 || train --check-options
((stage >= 2)) || ! runs_stage 2 || recipe_guard decode --check-options
[[ $export == false ]] || ! runs_stage 3 || recipe_guard export --check-options
((stage < 1)) || check_skipped import fbank bpe limits shar
((stage < 2)) || check_skipped train

running= # the stage under way: one that fails gets a report too
trap '[[ $? == [02] || -z $running ]] || ((stop_stage < 3)) || recipe_guard report --failed-stage "$running" || true' EXIT

if runs_stage 0; then
  running=prepare
  log "Stage 0: prepare"
  passing_on_signals "$BASH" "$root/prepare.sh" "${inner_args[@]}"
fi

if runs_stage 1; then
  running=train
  log "Stage 1: train"
  set_demo_aside "$data_dir" "$exp_dir"
  train
fi

if runs_stage 2; then
  running=decode
  log "Stage 2: decode"
  recipe_guard decode
fi

running=
if runs_stage 3; then
  log "Stage 3: report"
  if [[ $suspects == true && (-f $exp_dir/run.json || -f $exp_dir/recipe.json) ]]; then
    recipe_guard suspects || [[ -z $signalled ]] # the report can do without them
  fi
  if [[ $export == true ]]; then
    running='export'
    recipe_guard export
    running=
  fi
  recipe_guard report
fi
