#!/usr/bin/env bash
# vLLM's router: vllm-router.sh start PORT METRICS_PORT WORKER_URL...
source "$(dirname "$0")/common.sh"

install() {
    create_venv "$PREFIX" 3.14  # its orjson has no build for 3.15
    install_packages "$PREFIX" vllm-router==0.2.0
}

start() {
    exec "$PREFIX/bin/vllm-router" --host 127.0.0.1 --port "$1" --prometheus-host 127.0.0.1 --prometheus-port "$2" \
        --policy consistent_hash --worker-urls "${@:3}"
}

main "$@"
