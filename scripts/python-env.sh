#!/usr/bin/env bash
# Creates virtual environments with uv. Source it for its functions, or run one of them:
#
#   python-env.sh create_venv DIRECTORY [PYTHON_VERSION]    the default version is that of .python-version
#   python-env.sh install_packages DIRECTORY ARGUMENT...    the arguments are those of `uv pip install`
#   python-env.sh run_uv ARGUMENT...
PROJECT_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Runs the uv on PATH. If there is none, installs it into .tools/uv first.
run_uv() {
    local uv=$PROJECT_ROOT/.tools/uv/bin/uv
    if command -v uv >/dev/null; then
        uv=uv
    elif [[ ! -x $uv ]]; then
        # From the root directory, because pyenv fails if .python-version names a version that it lacks.
        (cd / && python3 -m venv "$PROJECT_ROOT/.tools/uv") >&2
        "$PROJECT_ROOT/.tools/uv/bin/pip" install --quiet --disable-pip-version-check uv >&2
    fi
    UV_SYSTEM_CERTS=1 "$uv" "$@"
}

# Prints the path of an interpreter: an installed one, else conda-forge's if micromamba is present, else uv's download.
find_interpreter() {
    local prefix=$PROJECT_ROOT/.tools/python-$1
    if run_uv python find --system --no-project "$1" 2>/dev/null; then
        return
    elif command -v micromamba >/dev/null; then
        [[ -x $prefix/bin/python ]] ||
            micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "python=$1" >&2
        echo "$prefix/bin/python"
    else
        run_uv python install --no-bin "$1" >&2
        run_uv python find --system --no-project "$1"
    fi
}

create_venv() {
    local interpreter
    interpreter=$(find_interpreter "${2:-$(<"$PROJECT_ROOT/.python-version")}")
    run_uv venv --quiet --clear --force --seed --no-project --python "$interpreter" "$1"
}

install_packages() {
    run_uv pip install --quiet --python "$1/bin/python" "${@:2}"
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
    set -euo pipefail
    "$@"
fi
