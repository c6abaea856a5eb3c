# shellcheck shell=bash disable=SC2154  # local/options.sh sets $offered
# Logging, and finding Python. The script that sources this file has set $root to the checkout.

# `recipe-guard run` and `recipe-guard prepare` name their own Python.
python=${RECIPE_GUARD_PYTHON:-}
program=$0
[[ -z $python ]] || program="recipe-guard $(basename "$0" .sh)"

log() { printf '%(%F %T)T (%s) %s\n' -1 "${program##*/}" "$*" >&2; }

die() {
  echo "Error: $*" >&2
  exit 1
}

die_of_usage() {
  echo "Error: $* (see $program --help)" >&2
  exit 2
}

print_opening_comment() {
  local comment
  comment=$(sed -n '2,/^$/s/^# \{0,1\}//p' "$0")
  echo "${comment//"./${0##*/}"/"$program"}"
}

# What an environment is built from. When this changes, the environment is out of date.
setup_checksum() { cat "${root:?}"/requirements/*.txt "$root/pyproject.toml" <(echo "$root") | cksum; }

is_set_up() { [[ -x $1/bin/python && -f $1/built-from && $(<"$1/built-from") == "$(setup_checksum)" ]]; }

# Sets $python to the active Python if it has recipe_guard, else to that of .venv, which is built if need be.
find_python() {
  [[ -z $python ]] || return 0
  # -P keeps the working directory off the path: standing in the checkout is not having it installed.
  local probe='import importlib.util as u; exit(not (u.find_spec("recipe_guard") and u.find_spec("lhotse")))'
  for python in python python3; do
    if "$python" -P -c "$probe" 2>/dev/null; then return; fi
  done
  is_set_up "$root/.venv" || "$root/local/setup.sh"
  python=$root/.venv/bin/python
}

# A signal sent to this script alone, as schedulers do, must reach the command, which saves its work.
passing_on_signals() {
  (trap - INT && exec "$@") & # bash would have a background job ignore Ctrl-C
  local child=$! status=0
  # shellcheck disable=SC2034  # for the caller
  signalled=
  trap 'signalled=TERM; kill -TERM "$child" 2>/dev/null' TERM
  trap signalled=INT INT
  while kill -0 "$child" 2>/dev/null; do wait "$child" || true; done
  wait "$child" || status=$?
  trap - TERM INT
  return "$status"
}

# Runs a command, which takes those of the script's options that it has.
recipe_guard() {
  find_python
  passing_on_signals "$python" -P -m recipe_guard "${offered[@]}" "$@"
}

# The demo has the same default folders as a real run. These two keep either from harming the other.

protect_from_demo() {
  local ledger=$1/ledger/train.jsonl
  if [[ -f $ledger ]] && ! grep -q -m 1 corpus/demo/train "$ledger"; then
    die_of_usage "$1 holds other data, which the demo would replace. Name that data again, use --stage 1, or give the demo its own --data-dir and --exp-dir"
  fi
}

set_demo_aside() {
  local data_dir=$1 exp_dir=${2%/}
  if grep -qs -m 1 corpus/demo/train "$data_dir/ledger/train.jsonl"; then
    [[ -e $exp_dir/bpe.model ]] || { mkdir -p "$exp_dir" && touch "$exp_dir/.demo"; }
  elif [[ -f $exp_dir/.demo && -f $data_dir/limits.json ]]; then
    log "Moving the demo's results from $exp_dir to $exp_dir.demo"
    mv --backup=numbered --no-target-directory "$exp_dir" "$exp_dir.demo"
  fi
}
