#!/usr/bin/env bash
# llama-server as a router. After PORT comes a file of presets, with a section for each model.
source "$(dirname "$0")/common.sh"

install() {
    "$ROOT/scripts/upstreams/llamacpp.sh" install
    mkdir -p "$PREFIX"
}

start() {
    # It would also list whatever is in the user's own cache.
    LLAMA_CACHE=$PREFIX exec "$ROOT/.tools/llamacpp/bin/llama-server" --models-preset "$2" --host 127.0.0.1 --port "$1" \
        --ctx-size "$CONTEXT" --parallel 1 --threads 1 --offline --no-ui
}

main "$@"
