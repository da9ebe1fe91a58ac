#!/usr/bin/env bash
# Installs the clients that tests/agent_config runs, and prints the directory of their programs.
#   cli         Claude Code, codex, opencode, pi, qwen and the Vercel AI SDK, from npm, into .tools/agents
#   frameworks  the Python SDKs and frameworks, into the virtual environment .tools/frameworks
#   llama-index LlamaIndex and llm, into .tools/llama-index
#   lm-eval     lm-eval-harness, into .tools/lm-eval
#   ollama      Ollama's clients for Python and JavaScript, and langchain-ollama, into .tools/ollama-clients
set -eu
cd "$(dirname "$0")/../.."
source scripts/python-env.sh

has_new_node() {
  node -e 'process.exit(parseInt(process.versions.node) < 26 ? 1 : 0)' 2>/dev/null
}

# Installs the npm packages in $1 into $target, and links Node.js into the directory of programs.
install_npm_packages() {
  if ! has_new_node; then
    [ -x .tools/node/bin/node ] || micromamba create -y -q -p "$PWD/.tools/node" -c conda-forge nodejs=26 ||
      { echo "$0 needs Node.js 26 or later, or micromamba to fetch it." >&2; exit 1; }
    PATH="$(cd .tools/node/bin && pwd -P):$PATH"
  fi
  npm install --prefix "$target" --save-exact --ignore-scripts --no-audit --no-fund --no-update-notifier $1
  ln -sf "$(node -p process.execPath)" "$target/$programs/node"  # the agents run with this directory first in PATH
}

install_cli() {
  install_npm_packages "$pins"
  # These two scripts select the binary for this machine.
  (cd "$target/node_modules/opencode-ai" && node postinstall.mjs)
  (cd "$target/node_modules/@anthropic-ai/claude-code" && node install.cjs)
}

install_python() {
  create_venv "$target"
  install_packages "$target" $pins
}

install_python_and_npm() {
  create_venv "$target"
  install_packages "$target" ${pins% npm:*}
  install_npm_packages "${pins#* npm:}"
}

set -f  # the pins are split into words, and their brackets are no patterns
install=install_python
case "${1-}" in
  cli)
    target="$PWD/.tools/agents" install=install_cli programs=node_modules/.bin
    pins="@openai/codex@0.182.0 opencode-ai@1.19.6 @earendil-works/pi-coding-agent@1.12.0 @qwen-code/qwen-code@0.35.1"
    pins="$pins @anthropic-ai/claude-code@2.1.361 ai@7.1.27 @ai-sdk/openai@4.0.145 zod@4.7.4" ;;
  frameworks)
    target="$PWD/.tools/frameworks" programs=bin
    pins="openai==3.80.0 anthropic==2.25.0 openai-agents==0.30.0 langchain-openai==1.8.11 pydantic-ai-slim[openai]==2.85.0"
    pins="$pins langchain==1.7.2 langgraph==1.3.7" ;;
  llama-index)
    target="$PWD/.tools/llama-index" programs=bin
    pins="llama-index-core==0.14.26 llama-index-llms-openai-like==0.9.0 llama-index-embeddings-openai-like==0.5.0 llm==0.38" ;;
  lm-eval)
    target="$PWD/.tools/lm-eval" programs=bin
    pins="lm-eval[api]==0.4.13 transformers==5.27.1" ;;
  ollama)
    target="$PWD/.tools/ollama-clients" install=install_python_and_npm programs=bin
    pins="ollama==0.6.5 langchain-ollama==1.2.0 langchain==1.7.2 npm:ollama@0.6.4" ;;
  *) echo "usage: $0 cli|frameworks|llama-index|lm-eval|ollama" >&2; exit 2 ;;
esac

if [ "$(cat "$target/pins" 2>/dev/null)" != "$pins" ]; then
  mkdir -p "$target"
  "$install" >&2
  echo "$pins" > "$target/pins"
fi
echo "$target/$programs"
