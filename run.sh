#!/usr/bin/env bash
# From data to a word error rate. With no data named, it runs a demo on synthetic speech.
#
#   ./run.sh --train SRC [--dev SRC] [--test SRC]... [options] [-- flags for `recipe-guard train`]
#   ./run.sh --train SRC --test SRC --icefall-recipe DIR [options] [-- flags for DIR/train.py]
#   ./run.sh --recipe demo|an4|librispeech [--corpus-dir DIR]
#
# Stages: 0 prepare, 1 train, 2 decode, 3 report. The same command resumes an interrupted run.

# shellcheck disable=SC2034  # `forward` reads the options by name
set -euo pipefail
root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")" && pwd)

# Options
stage=0              # The first stage to run
stop_stage=3         # The last
exp_dir=exp          # Checkpoints, logs and results
icefall_recipe=      # Train this recipe of icefall's, such as $ICEFALL_ROOT/egs/librispeech/ASR/zipformer
size=auto            # tiny, small, medium or large. auto goes by the hours and the device
num_epochs=auto      # Raise it to extend a finished run
max_duration=auto    # Padded seconds in a batch. auto measures what fits
world_size=1         # Ranks to start, one for each GPU
backend=auto         # k2 or builtin. auto uses k2 if it imports
use_fp16=false       # Mixed precision with float16
use_bf16=false       # Mixed precision with bfloat16
memory_limit=        # Cap each rank's CUDA memory, in GiB
save_every_n=2000    # Steps between checkpoint-N.pt files
keep_last_k=5        # How many of those to keep
seed=42              # For the weights, the order and the augmentation
guards=true          # Check each training step
on_bad_batch=skip    # skip trains on the rest of the batch; raise stops
decoding_method=()   # A search, or all. May be repeated. By default, the greedy one of each head
beam_size=4          # For modified_beam_search
ctc_topo=auto        # For ctc-decoding: standard or modified
epoch=auto           # The last epoch to decode with
avg=auto             # How many epochs to average
allow_missing=false  # Exit 0 even if test utterances could not be decoded. They still count
suspects=true        # Rank the training transcripts by how badly the model fits them
# End of options

data_dir=data model=both max_rejected=0.05 shar=false # options of prepare.sh that the later stages need too
train_flags=()                                        # a recipe's further flags for training
source "$root/local/common.sh"
source "$root/local/options.sh"
inner_script=$root/prepare.sh
parse_options_over_recipe "$@"
[[ -z $icefall_recipe || -f $icefall_recipe/train.py ]] || die_of_usage "--icefall-recipe $icefall_recipe has no train.py"
[[ -z $icefall_recipe || $guards$shar == truefalse ]] || die_of_usage "--icefall-recipe takes neither --guards nor --shar"

report() {
  local failed_stage=$running
  forward data_dir exp_dir max_rejected allow_missing failed_stage
  recipe_guard report "${flags[@]}"
}
running= # the stage under way: one that fails gets a report too
trap '[[ $? == [02] || -z $running ]] || ((stop_stage < 3)) || report || true' EXIT

decode() {
  local any_model=(data_dir exp_dir max_duration backend decoding_method beam_size epoch avg allow_missing)
  if [[ -n $icefall_recipe ]]; then
    forward "${any_model[@]}"
    recipe_guard icefall-decode "$icefall_recipe" "${flags[@]}" "$@"
  else
    forward "${any_model[@]}" world_size ctc_topo
    recipe_guard decode "${flags[@]}" "$@"
  fi
}
find_python
((stage >= 2)) || ! runs_stage 2 || decode --check-options # now, and not after hours of training

if runs_stage 0; then
  running=prepare
  log "Stage 0: prepare"
  passing_on_signals "$root/prepare.sh" "${inner_args[@]}"
fi

if runs_stage 1; then
  running=train
  log "Stage 1: train"
  set_demo_aside "$data_dir" "$exp_dir"
  any_model=(data_dir exp_dir max_rejected num_epochs max_duration world_size backend use_fp16 use_bf16 memory_limit
    save_every_n keep_last_k seed on_bad_batch)
  if [[ -n $icefall_recipe ]]; then
    forward "${any_model[@]}"
    recipe_guard icefall-train "$icefall_recipe" "${flags[@]}" -- "${extra_args[@]}"
  else
    forward "${any_model[@]}" model size guards shar
    recipe_guard train "${flags[@]}" "${train_flags[@]}" "${extra_args[@]}"
  fi
fi

if runs_stage 2; then
  running=decode
  log "Stage 2: decode"
  decode
fi

running=
if runs_stage 3; then
  log "Stage 3: report"
  if [[ $suspects == true && -z $icefall_recipe && -f $exp_dir/run.json ]]; then
    forward data_dir exp_dir max_duration backend
    recipe_guard suspects "${flags[@]}" || [[ -z $signalled ]] # the report can do without them
  fi
  report
fi
