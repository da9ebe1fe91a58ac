#!/usr/bin/env bash
# llama-server. Arguments after PORT are passed on to it.
source "$(dirname "$0")/common.sh"

install() {
    install_from_conda_forge 'llama.cpp=9222=cpu*'
}

start() {
    exec "$PREFIX/bin/llama-server" --model "$(get_gguf_file)" --host 127.0.0.1 --port "$1" \
        --ctx-size "$CONTEXT" --parallel 1 --threads 1 --offline --no-ui "${@:2}"
}

main "$@"
