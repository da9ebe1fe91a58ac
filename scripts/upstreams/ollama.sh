#!/usr/bin/env bash
# Ollama, with the test model imported as `granite`.
source "$(dirname "$0")/common.sh"

install() {
    install_from_conda_forge 'ollama=0.24.0=cpu*'
}

import_model() {
    until "$PREFIX/bin/ollama" list >/dev/null 2>&1; do
        kill -0 $$ || return
        sleep 0.2
    done
    printf 'FROM "%s"\nPARAMETER num_thread 1\n' "$1" >"$PREFIX/Modelfile"
    "$PREFIX/bin/ollama" show granite >/dev/null 2>&1 || "$PREFIX/bin/ollama" create granite --file "$PREFIX/Modelfile"
}

start() {
    gguf=$(get_gguf_file)
    # Ollama keeps its models and its key pair under HOME.
    export HOME=$PREFIX OLLAMA_HOST=127.0.0.1:$1 OLLAMA_NO_CLOUD=1 OLLAMA_CONTEXT_LENGTH=$CONTEXT
    import_model "$gguf" &
    exec "$PREFIX/bin/ollama" serve
}

main "$@"
