#!/usr/bin/env bash
# vllm-mlx, with only what it needs for text: its full list of requirements brings torchvision and gradio.
source "$(dirname "$0")/common.sh"

install() {
    create_venv "$PREFIX"
    install_packages "$PREFIX" 'mlx[cpu]' mlx-lm fastapi uvicorn psutil jsonschema prometheus-client mcp pillow requests tabulate \
        lm-format-enforcer llguidance pytz python-multipart
    install_packages "$PREFIX" --no-deps vllm-mlx==0.6.0
}

start() {
    exec "$PREFIX/bin/vllm-mlx" serve "$MODEL" --host 127.0.0.1 --port "$1" "${@:2}"
}

main "$@"
