#!/usr/bin/env bash
# Installs forge and tool-eval-bench, each into its own environment under .tools, and downloads BFCL's wheel there.
set -euo pipefail
source "$(dirname "$0")/../../scripts/python-env.sh"
TOOLS=$PROJECT_ROOT/.tools

create_venv "$TOOLS/forge"
install_packages "$TOOLS/forge" forge-guardrails==0.10.0
create_venv "$TOOLS/tool-eval-bench"
install_packages "$TOOLS/tool-eval-bench" tool-eval-bench==3.0.0
"$TOOLS/forge/bin/pip" download --quiet --disable-pip-version-check --no-deps --dest "$TOOLS/bfcl" bfcl-eval==2026.3.23
