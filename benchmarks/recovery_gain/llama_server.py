"""Runs the llama-server that xllamacpp embeds, on one thread: `python -m recovery_gain.llama_server GGUF_FILE PORT`.

Any llama-server will do for the comparison. This one is for a CPU, where conda-forge's build uses only SSE3.
"""

import argparse
import signal

import xllamacpp

SLOT_CONTEXT_LENGTH = 4096  # not shared, so that concurrent requests cannot overflow it


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_path")
    parser.add_argument("port", type=int)
    parser.add_argument("--slots", type=int, default=6)
    parser.add_argument("--cache-mib", type=int, default=2048, help="for the prompts that no slot holds")
    options = parser.parse_args()
    params = xllamacpp.CommonParams()
    params.model.path, params.hostnames, params.port = options.model_path, ["127.0.0.1"], options.port
    params.n_parallel, params.n_ctx = options.slots, options.slots * SLOT_CONTEXT_LENGTH
    params.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED  # it is slower on a CPU
    params.slot_prompt_similarity = 0.7  # so that a new case does not evict a prompt that the next server needs
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1
    params.cache_ram_mib = options.cache_mib
    params.use_jinja = params.offline = True
    params.ui = params.kv_unified = False
    server = xllamacpp.Server(params)
    print(f"Listening on {server.listening_address}", flush=True)
    signal.pause()


if __name__ == "__main__":
    main()
