#!/usr/bin/env bash
# Builds the Python environment from pinned versions.
#
#   local/setup.sh                     .venv, with the built-in transducer loss
#   local/setup.sh --k2-wheel URL|PATH .venv, with that k2 build and the torch that it requires
#   local/setup.sh --k2                .venv-k2, with PyPI's k2 1.23.4 on torch 1.13.1 (x86-64 Linux)
#   --tests                            add what the tests and the benchmarks need
#
# PYTHON names the interpreter. pip's own settings choose the index.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$root/local/common.sh"

default_torch=torch==2.13.0
default_triton=triton==3.6.0
pypi_k2=1.23.4
pypi_k2_torch=torch==1.13.1

venv=$root/.venv k2_from_pypi=false k2_wheel='' extras=icefall versions=(3.11 3.12 3.13)
while (($#)); do
  case $1 in
    --k2) venv=$root/.venv-k2 k2_from_pypi=true versions=(3.11) ;;
    --k2-wheel) (($# > 1)) || die_of_usage "--k2-wheel needs a URL or a path" && k2_wheel=$2 && shift ;;
    --tests) extras+=,test,benchmarks,dask ;;
    -h | --help) print_opening_comment && exit 0 ;;
    *) die_of_usage "unknown option $1" ;;
  esac
  shift
done
if $k2_from_pypi; then
  [[ -z $k2_wheel ]] || die_of_usage "give --k2 or --k2-wheel, not both"
  [[ $(uname -sm) == "Linux x86_64" ]] || die "PyPI has no k2 for $(uname -sm). Use --k2-wheel, or go without k2."
fi
[[ -z $k2_wheel || $k2_wheel == *://* || -f $k2_wheel ]] || die_of_usage "--k2-wheel: there is no file $k2_wheel"

pip() { "$venv/bin/python" -m pip --disable-pip-version-check "$@"; }
installed() { "$venv/bin/python" -c "import importlib.metadata as m; print(m.version('$1'))" 2>/dev/null; }

create_venv() {
  local candidate version
  for candidate in ${PYTHON:-python3 "${versions[@]/#/python}" python}; do
    version=$("$candidate" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null) || continue
    if [[ " ${versions[*]} " == *" $version "* ]]; then
      "$candidate" -m venv "$venv"
      return
    fi
  done
  die "found no Python of version ${versions[*]}. Install one, or name it: PYTHON=/path/to/python $0"
}

# k2's wheels on PyPI have malformed tags, so pip would pick one for another Python. Ask it for the links.
find_k2_link() {
  local listing
  listing=$(pip index versions -vv k2 2>&1) || true
  grep -m 1 -oE "[a-z]+://[^ ]*/k2-$pypi_k2-py3\.11-none-any\.whl[^ ]*" <<<"$listing" ||
    die "the package index lists no k2 $pypi_k2 for Python 3.11."
}

log "Setting up $venv. The first time, this takes a few minutes."
pip --version >/dev/null 2>&1 || create_venv
rm -f "$venv/built-from"
pins=(--constraint "$root/requirements/common.txt")

if $k2_from_pypi; then
  k2_link=$(find_k2_link)
  pip install --quiet "${pins[@]}" "$pypi_k2_torch" graphviz
  installed k2 >/dev/null || pip install --quiet --no-deps "$k2_link"
elif [[ -n $k2_wheel ]]; then
  pip install --quiet "${pins[@]}" "$k2_wheel"
elif ! installed k2 >/dev/null; then # a k2 from an earlier --k2-wheel keeps its torch
  pip install --quiet "${pins[@]}" "$default_torch"
fi

torch_version=$(installed torch) || die "$k2_wheel did not bring a torch with it. Is it a k2 wheel?"
pins+=(--constraint "$root/requirements/torch${torch_version%%.*}.txt")
(cd "$root" && pip install --quiet "${pins[@]}" --editable ".[$extras]")
if [[ $extras == *test* && $torch_version == 2.* ]] && ! installed triton >/dev/null; then
  pip install --quiet "$default_triton" # a CUDA build of torch brings its own; the tests interpret the kernels with it
fi
if installed k2 >/dev/null; then
  "$venv/bin/python" -c 'import k2' || die "k2 is installed but does not import beside torch $torch_version."
fi

setup_checksum >"$venv/built-from"
log "Ready: torch $torch_version, lhotse $(installed lhotse), k2 $(installed k2 || echo none)."
