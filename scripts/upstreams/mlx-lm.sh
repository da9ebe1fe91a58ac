#!/usr/bin/env bash
# mlx_lm.server, which `make .venv/dev` installs. It can be only a chat upstream.
source "$(dirname "$0")/common.sh"

install() {
    mkdir -p "$PREFIX"
}

start() {
    exec "$ROOT/.venv/bin/mlx_lm.server" --model "$MODEL" --host 127.0.0.1 --port "$1" "${@:2}"
}

main "$@"
