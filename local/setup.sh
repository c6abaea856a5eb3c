#!/usr/bin/env bash
# Builds the Python environment from pinned versions.
#
#   local/setup.sh                     .venv, with the built-in transducer loss
#   local/setup.sh --k2-wheel URL|PATH .venv, with that k2 and the build of torch that it was made for
#   local/setup.sh --k2                .venv-k2, with PyPI's k2 1.23.4 on torch 1.13.1 (x86-64 Linux)
#   --tests                            add what the tests and the benchmarks need
#
# PYTHON names the interpreter. pip's own settings choose the index: for a k2 wheel whose CUDA version is not
# that of PyPI's torch, name PyTorch's index for that version in PIP_EXTRA_INDEX_URL.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$root/local/common.sh"

default_torch=2.13.0
default_triton=triton==3.6.0
pypi_k2=1.23.4
pypi_k2_torch=1.13.1

venv=$root/.venv k2_from_pypi=false k2_wheel='' extras=icefall versions=(3.11 3.12 3.13)
while (($#)); do
  case $1 in
    --k2) venv=$root/.venv-k2 k2_from_pypi=true versions=(3.11) ;;
    --k2-wheel) (($# > 1)) || die_of_usage "--k2-wheel needs a URL or a path" && k2_wheel=$2 && shift ;;
    --tests) extras+=,test,benchmarks,dask,export,parquet ;;
    -h | --help) print_opening_comment && exit 0 ;;
    *) die_of_usage "unknown option $1" ;;
  esac
  shift
done
if $k2_from_pypi; then
  [[ -z $k2_wheel ]] || die_of_usage "give --k2 or --k2-wheel, not both"
  [[ $(uname -sm) == "Linux x86_64" ]] || die "PyPI has no k2 for $(uname -sm). Use --k2-wheel, or go without k2."
elif [[ $extras == *test* ]]; then
  extras+=,pretrained # transformers does not run on that k2's torch
fi
[[ -z $k2_wheel || $k2_wheel == *://* || -f $k2_wheel ]] || die_of_usage "--k2-wheel: there is no file $k2_wheel"
if [[ ${k2_wheel##*/} =~ -cp3([0-9]+)- ]]; then
  k2_python=3.${BASH_REMATCH[1]}
  [[ " ${versions[*]} " == *" $k2_python "* ]] ||
    die_of_usage "--k2-wheel: that wheel is for Python $k2_python. Take one for any of ${versions[*]}"
  versions=("$k2_python")
fi

pip() { "$venv/bin/python" -m pip --disable-pip-version-check "$@"; }
installed() { "$venv/bin/python" -c "import importlib.metadata as m; print(m.version('$1'))" 2>/dev/null; }
python_version() { "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null; }

create_venv() {
  local candidate version
  for candidate in ${PYTHON:-python3 "${versions[@]/#/python}" python}; do
    version=$(python_version "$candidate") || continue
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

# Sets $pins for a version of torch. Each requirements/torchX.Y.txt holds from that version until the next file's.
choose_pins() {
  local file
  file=$(cd "$root/requirements" && printf '%s\n' torch*.txt "torch$1.wanted" | sort -V | grep -B 1 wanted | head -n 1)
  [[ $file == *.txt ]] || die "torch $1 is too old: recipe_guard needs 1.13 or later."
  pins=(--constraint "$root/requirements/common.txt" --constraint "$root/requirements/$file")
}

# Prints a variable of one of a wheel's modules, without installing the wheel.
read_from_wheel() {
  "$venv/bin/python" -c 'import sys, zipfile
wheel, module, name = sys.argv[1:]
exec(zipfile.ZipFile(wheel).read(module), variables := {})
print(variables[name] or "")' "$@" 2>/dev/null
}

# Whether the installed torch has that version and that CUDA version, which is empty for a k2 that suits any.
has_torch() {
  local version
  version=$(installed torch) && [[ ${version%%+*} == "$1" ]] || return
  [[ -z $2 || $("$venv/bin/python" -c 'import torch; print(torch.version.cuda)' 2>/dev/null) == "$2" ]]
}

# PyTorch's own indexes label each build, as in 2.6.0+cu126. PyPI has one build of a version, without a label.
download_torch() {
  local version=$1 cuda=$2 label=cpu requirement=torch==$1 found=none
  [[ -z $cuda ]] || label=cu${cuda/./} requirement=torch===$version # == would admit any label
  if [[ "$(pip index versions torch 2>/dev/null | tr '\n' ,)" == *" $version+$label,"* ]]; then
    requirement=torch==$version+$label
  fi
  if pip download --quiet --no-deps --dest "$downloads" "$requirement"; then
    found=$(read_from_wheel "$downloads"/torch-*.whl torch/version.py cuda)
    [[ -n $cuda && $found != "$cuda" ]] || return 0
    found="one for $(describe_build "$found")"
  fi
  die "this k2 needs torch $version for $(describe_build "$cuda"), but pip finds $found. Nothing was installed." \
    "Name PyTorch's index for $label in PIP_EXTRA_INDEX_URL, or take another k2 wheel."
}

describe_build() { if [[ -n $1 ]]; then echo "CUDA $1"; else echo "the CPU"; fi; }

# A k2 wheel requires only a version of torch, yet imports only beside the build for its own version of CUDA.
download_k2_and_its_torch() {
  local version cuda
  [[ " ${versions[*]} " == *" $(python_version "$venv/bin/python") "* ]] ||
    die "$venv has another Python than this wheel needs (${versions[*]}). Remove that folder and run again."
  pip download --quiet --no-deps --dest "$downloads" "$k2_wheel"
  version=$(read_from_wheel "$downloads"/* k2/torch_version.py k2_torch_version) || die "$k2_wheel is not a k2 wheel."
  cuda=$(read_from_wheel "$downloads"/* k2/torch_version.py k2_torch_cuda_version)
  version=${version%%+*}
  choose_pins "$version"
  has_torch "$version" "$cuda" || download_torch "$version" "$cuda"
}

log "Setting up $venv. The first time, this takes a few minutes."
pip --version >/dev/null 2>&1 || create_venv
if [[ -n $k2_wheel ]]; then
  downloads=$(mktemp -d)
  trap 'rm -rf "$downloads"' EXIT
  download_k2_and_its_torch
fi
rm -f "$venv/built-from"

if $k2_from_pypi; then
  k2_link=$(find_k2_link)
  choose_pins "$pypi_k2_torch"
  pip install --quiet "${pins[@]}" "torch==$pypi_k2_torch" graphviz
  installed k2 >/dev/null || pip install --quiet --no-deps "$k2_link"
elif [[ -n $k2_wheel ]]; then
  pip install --quiet "${pins[@]}" "$downloads"/*.whl
elif ! installed k2 >/dev/null; then # a k2 from an earlier --k2-wheel keeps its torch
  choose_pins "$default_torch"
  pip install --quiet "${pins[@]}" "torch==$default_torch"
fi

torch_version=$(installed torch) || die "$venv has k2 but no torch. Remove that folder and run again."
choose_pins "$torch_version"
(cd "$root" && pip install --quiet "${pins[@]}" --editable ".[$extras]")
if [[ $extras == *test* && $torch_version == 2.* ]]; then
  pip install --quiet "${pins[@]}" transformers # the tests guard one of its models, and it needs torch 2
  # A CUDA build of torch brings its own Triton. The tests interpret the kernels with it.
  installed triton >/dev/null || pip install --quiet "$default_triton"
fi
if installed k2 >/dev/null; then
  "$venv/bin/python" -c 'import k2' || die "k2 is installed but does not import beside torch $torch_version."
fi

setup_checksum >"$venv/built-from"
log "Ready: torch $torch_version, lhotse $(installed lhotse), k2 $(installed k2 || echo none)."
