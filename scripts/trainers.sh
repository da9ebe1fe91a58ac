#!/usr/bin/env bash
# Installs the peers of `Renderer` into .tools/trainers, with no torch, and prints the path of its Python.
set -euo pipefail
source "$(dirname "$0")/python-env.sh"
PREFIX=$PROJECT_ROOT/.tools/trainers

# The marker is a copy of this script, so that changing a version reinstalls.
if ! cmp -s "$0" "$PREFIX/installed"; then
    create_venv "$PREFIX" 3.14 # renderers requires Python < 3.15
    install_packages "$PREFIX" renderers==0.5.0 transformers==5.27.1 cachetools msgspec jinja2 httpx pytest >&2
    install_packages "$PREFIX" --no-deps trl==1.21.1 >&2 # only its templates are read
    cp "$0" "$PREFIX/installed"
fi
echo "$PREFIX/bin/python"
