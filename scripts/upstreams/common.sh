# Shared by the scripts beside it. Each defines `install` and `start`, and ends with `main "$@"`.
#
#   NAME.sh install        install into .tools/NAME, unless that is done
#   NAME.sh start PORT     install, then serve the test model on 127.0.0.1:PORT until killed
set -euo pipefail

ROOT=$(cd "$(dirname "$0")/../.." && pwd)
PREFIX=$ROOT/.tools/$(basename "$0" .sh)
source "$ROOT/scripts/python-env.sh"
MODEL=ibm-granite/granite-4.0-350m
CONTEXT=${CONTEXT:-1024}
export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_ETAG_TIMEOUT=600

get_gguf_file() {
    "$ROOT/scripts/engines/get-gguf.sh" granite
}

install_from_conda_forge() {
    if ! command -v micromamba >/dev/null; then
        echo "$0 installs from conda-forge with micromamba, which is not on the PATH" >&2
        exit 1
    fi
    micromamba create --quiet --yes --prefix "$PREFIX" --override-channels --channel conda-forge "$@"
}

main() {
    case "${1:-} $#" in
        "install 1" | "start "[2-9] | "start "[1-9][0-9]) ;;
        *) echo "usage: $0 install | start PORT" >&2 && exit 2 ;;
    esac
    if [ ! -e "$PREFIX/.installed" ]; then
        rm -rf "$PREFIX"
        install
        touch "$PREFIX/.installed"
    fi
    if [ "$1" = start ]; then
        shift
        start "$@"
    fi
}
