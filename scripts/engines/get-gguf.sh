#!/bin/sh
# Puts a model at .tools/NAME.gguf, in Q8_0, and prints that path. Run `make .venv/dev` first.
# A vision model's projector goes beside it, at .tools/NAME-mmproj.gguf.
# The file comes from its publisher's Hub repository. If that is unavailable, the original weights are converted.
set -eu
cd "$(dirname "$0")/../.."
export HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_UPDATE_CHECK=1 HF_HUB_ETAG_TIMEOUT=600

case "${1-}" in
  granite) published=ibm-granite/granite-4.0-350m-GGUF weights=ibm-granite/granite-4.0-350m ;;
  smollm3) published=ggml-org/SmolLM3-3B-GGUF weights=HuggingFaceTB/SmolLM3-3B ;;
  smolvlm) published=ggml-org/SmolVLM-256M-Instruct-GGUF weights=HuggingFaceTB/SmolVLM-256M-Instruct has_vision=yes ;;
  minilm) published=sentence-transformers/all-MiniLM-L6-v2 weights=$published ;;  # which has no GGUF file
  *) echo "usage: $0 granite|minilm|smollm3|smolvlm" >&2; exit 2 ;;
esac

download() {
  .venv/bin/python -c 'import sys, huggingface_hub as hub
print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))' "$@"
}

convert() {
  directory=$(download "$weights" '*.json' '*.jinja' '*.txt' '*.safetensors')
  "$(scripts/engines/get-converter.sh)" -m convert_hf_to_gguf "$directory" "$@" --outtype q8_0 --outfile "$target.$$" >&2
  mv "$target.$$" "$target"
}

# get TARGET PATTERN [CONVERTER'S FLAG]: the pattern is that of the published file.
get() {
  target=$1 pattern=$2
  shift 2
  [ ! -f "$target" ] || return 0
  mkdir -p .tools
  if directory=$(download "$published" "$pattern" 2>/dev/null) && file=$(ls "$directory"/$pattern); then
    ln -sf "$file" "$target"
  else
    echo "$published is unavailable, so $weights is converted." >&2
    convert "$@"
  fi
}

[ -z "${has_vision-}" ] || get "$PWD/.tools/$1-mmproj.gguf" 'mmproj*Q8_0.gguf' --mmproj
get "$PWD/.tools/$1.gguf" '[!m]*Q8_0.gguf'
echo "$target"
