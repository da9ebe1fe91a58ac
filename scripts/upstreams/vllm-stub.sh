#!/usr/bin/env bash
# The API server of the latest vLLM release, with this checkout as its plugin. That release needs a GPU, so
# tests/hosts/vllm_stub_server.py replaces its engine core with a stub. Arguments after PORT are passed on to vLLM.
source "$(dirname "$0")/common.sh"

install() {
    create_venv "$PREFIX" 3.14 # vLLM requires Python < 3.15
    install_packages "$PREFIX" vllm==0.36.0
}

start() {
    # Without VLLM_HOST_IP, vLLM finds its own address by pointing a socket at a public DNS server.
    export VLLM_HOST_IP=127.0.0.1 VLLM_NO_USAGE_STATS=1 VLLM_TARGET_DEVICE=cpu HF_HUB_OFFLINE=1
    export VLLM_PLUGINS=${VLLM_PLUGINS-tailrace} PYTHONPATH=$PREFIX/plugin
    unset PYTHONDONTWRITEBYTECODE # or every start compiles thousands of files
    install_packages "$PREFIX" alembic "sqlalchemy>=2.1" # the store needs them, and vLLM does not
    install_packages "$PREFIX" --no-deps --reinstall --target "$PREFIX/plugin" "$ROOT"
    exec "$PREFIX/bin/python" -P "$ROOT/tests/hosts/vllm_stub_server.py" --host 127.0.0.1 --port "$@"
}

main "$@"
