#!/usr/bin/env bash
# ./run.sh                    set up, then run the main job (python -m harness.demo)
# ./run.sh setup              make the environment and build Horovod
# ./run.sh test [ARGS]        set up, then run pytest
# ./run.sh lint               set up, then run ruff, import-linter, mypy and actionlint
#
# PYTHON picks the interpreter, VENV the environment's directory (.venv), EXTRAS what to
# install (see docs/guide/installing.md), and TENSORFLOW a requirement such as 'tensorflow==2.15.*'.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"
venv=${VENV:-.venv}
extras=
[[ ! ${1:-} =~ ^(test|lint)$ ]] || extras=dev,legacy,onnx,tflite,mlflow,wandb,platform-tests,gpu-tests
[[ $(nvidia-smi --list-gpus 2>/dev/null) != GPU* ]] || extras+=${extras:+,}gpu
extras=${EXTRAS:-$extras}

fail() {
  echo "error: $*" >&2
  exit 2
}

find_python() {
  local candidate candidates=(python3 python3.13 python3.12 python3.11 python3.10)
  [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    if "$candidate" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 14))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  fail "Python 3.10 to 3.13 is needed (tried ${candidates[*]}). Install it, for example with" \
    "'apt-get install python3 python3-venv', or name it in the PYTHON variable."
}

require_compiler() {
  local compiler=${CXX:-c++}
  command -v "${compiler%% *}" >/dev/null || command -v g++ >/dev/null || command -v clang++ >/dev/null ||
    fail "Horovod needs a C++ compiler. Install one: 'apt-get install g++' or 'dnf install gcc-c++'."
}

setup() {
  local recipe wanted python
  recipe="$PWD ${TENSORFLOW:-any} $(cat pyproject.toml harness/cluster/horovod_build/{*,*/*}.py | cksum)"
  wanted="[$extras] $recipe"
  # One line for each set of extras, so that tests and training do not undo each other's set-up.
  ! { [[ -x $venv/bin/python ]] && grep -qsxF "$wanted" "$venv/.ready"; } || return 0
  python=$(find_python)
  require_compiler
  if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    echo "Making $venv"
    rm -f "$venv/.ready"
    "$python" -m venv "$venv" ||
      fail "cannot make $venv. On Debian and Ubuntu, run 'apt-get install python3-venv'."
  fi
  echo "Installing harness and TensorFlow"
  "$venv/bin/python" -m pip install --disable-pip-version-check --editable ".${extras:+[$extras]}" ${TENSORFLOW:+"$TENSORFLOW"} |
    { grep --line-buffered -E '^ *(Downloading .* MB|Installing collected)' || true; } | cut -c 1-100
  "$venv/bin/python" -m harness.install_horovod
  { grep -sF " $recipe" "$venv/.ready" || true; echo "$wanted"; } >"$venv/.ready.new"
  mv "$venv/.ready.new" "$venv/.ready"
}

prepare() {
  setup
  PATH="$(cd "$venv" && pwd)/bin:$PATH"
}

# actionlint is no Python package, so the set-up cannot install it. CI must have it.
lint_workflows() {
  local PATH=$PATH:$PWD/.venv-tools/bin
  local missing="actionlint is not installed, so .github/workflows was not checked."
  missing+=" To install it, run 'micromamba create -p ./.venv-tools -c conda-forge actionlint'."
  if command -v actionlint >/dev/null; then
    actionlint .github/workflows/*.yml
  elif [[ -n ${CI:-} ]]; then
    fail "$missing"
  else
    echo "warning: $missing" >&2
  fi
}

case ${1:-} in
  setup)
    setup
    echo "Ready. Run 'source $venv/bin/activate', then 'harness --help'."
    ;;
  test)
    prepare
    exec python -m pytest --numprocesses=2 "${@:2}"
    ;;
  lint)
    prepare
    ruff check .
    ruff format --check .
    lint-imports --no-cache
    mypy
    lint_workflows
    ;;
  -h | --help | help) sed -n '2,8s/^# \?//p' run.sh ;;
  '' | --*)
    prepare
    exec python -m harness.demo --num_train_steps=1500 "$@"
    ;;
  *) fail "unknown command '$1'. Use setup, test or lint, or no command to run the demo." ;;
esac
