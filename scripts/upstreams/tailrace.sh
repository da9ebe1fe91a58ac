#!/usr/bin/env bash
# tailrace itself, from .venv, so that it starts as the others do. Arguments after PORT are passed on to it.
source "$(dirname "$0")/common.sh"

install() {
    mkdir -p "$PREFIX"
}

start() {
    exec "$ROOT/.venv/bin/tailrace" serve --port "$1" --context-length "$CONTEXT" "${@:2}"
}

main "$@"
