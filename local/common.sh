# shellcheck shell=bash
# Logging, and finding Python. The script that sources this file has set $root to the checkout.

log() { printf '%(%F %T)T (%s) %s\n' -1 "${0##*/}" "$*" >&2; }

die() {
  echo "Error: $*" >&2
  exit 1
}

die_of_usage() {
  echo "Error: $* (see $0 --help)" >&2
  exit 2
}

# What an environment is built from. When this changes, the environment is out of date.
setup_checksum() { cat "${root:?}"/requirements/*.txt "$root/pyproject.toml" <(echo "$root") | cksum; }

is_set_up() { [[ -x $1/bin/python && -f $1/built-from && $(<"$1/built-from") == "$(setup_checksum)" ]]; }

# Sets $python to the active Python if it has recipe_guard, else to that of .venv, which is built if need be.
find_python() {
  # -P keeps the working directory off the path: standing in the checkout is not having it installed.
  local probe='import importlib.util as u; exit(not (u.find_spec("recipe_guard") and u.find_spec("lhotse")))'
  for python in python python3; do
    if "$python" -P -c "$probe" 2>/dev/null; then return; fi
  done
  is_set_up "$root/.venv" || "$root/local/setup.sh"
  python=$root/.venv/bin/python
}

recipe_guard() {
  [[ -n ${python:-} ]] || find_python
  # A signal sent to this script alone, as schedulers do, must reach the command, which saves its work.
  # Bash would have a background job ignore Ctrl-C.
  (trap - INT && exec "$python" -P -m recipe_guard "$@") &
  local child=$! status=0
  trap 'kill -TERM "$child" 2>/dev/null' TERM
  trap : INT
  while kill -0 "$child" 2>/dev/null; do wait "$child" || true; done
  wait "$child" || status=$?
  trap - TERM INT
  return "$status"
}
