"""Runs llama.cpp's server inside this process."""

import json
import logging
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from http.client import HTTPConnection, HTTPResponse
from itertools import groupby
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from tailrace.engines.llamacpp_tokens import LlamaTokenizerClient
from tailrace.engines.llamacpp_vision import ROUTE, LlamaVision, convert_to_completion_chunk
from tailrace.engines.protocol import Sampling
from tailrace.errors import EngineError, SetupError
from tailrace.input_files import decode_os_string

# By default OpenMP's threads busy-wait, which is many times slower if other programs share the CPU. The library reads
# this variable when it is loaded.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import xllamacpp

logger = logging.getLogger(__name__)

PREFILL_CHUNK = 512  # a job is cancelled only between chunks
FORCING_BIAS = 1e4  # a logit bias that forces a token
SEED_MODULUS = 2**32 - 1  # llama.cpp treats this value as "random seed"
_SHARED_CONTEXT_SLOTS = 4
_MAX_TOKENS = 2**31 - 1
_ERROR_VERBOSITY = 1
_ALL_LAYERS = -1
_SEPARATOR_ID = -1  # `/tokenize` returns a number unchanged


class LlamaServer:
    """An in-process llama.cpp server. It must listen on a port, so it binds to loopback with a random API key."""

    def __init__(
        self,
        path: Path,
        *,
        context_length: int | None,
        parallel: int | None,
        on_cpu: bool,
        cache_bytes: int,
        layer_count: int = 0,
        task: Literal["write", "embed", "rerank"] = "write",
        projector: Path | None = None,
    ):
        """Load the model. Each of `parallel` slots has its own context; with None, four slots share one."""
        context_count = parallel or 1
        if (context_length or 1) * context_count > _MAX_TOKENS:
            raise SetupError(f"--context-length times --parallel is more than llama.cpp's {_MAX_TOKENS:,} tokens")
        self.key = secrets.token_urlsafe(32)
        params = xllamacpp.CommonParams()
        params.model.path = decode_os_string(str(path))
        if projector:
            params.mmproj.path, params.mmproj_use_gpu = decode_os_string(str(projector)), not on_cpu
        params.n_parallel = self.parallel = parallel or _SHARED_CONTEXT_SLOTS
        params.kv_unified = self.shares_context = parallel is None
        params.n_ctx = (context_length or 0) * context_count  # split among slots; 0 is the model's, or what fits
        params.n_batch = PREFILL_CHUNK
        if task != "write":
            params.embedding = True
            params.n_batch = params.n_ubatch = context_length  # such a model needs each input in one batch
        if task == "rerank":
            params.pooling_type = xllamacpp.llama_pooling_type.LLAMA_POOLING_TYPE_RANK
        params.cache_ram_mib = cache_bytes // 2**20
        params.special = True  # otherwise control tokens decode to empty text
        params.chat_template = "chatml"  # unused, but startup fails on a template that it cannot parse
        params.hostnames, params.port, params.api_keys = ["127.0.0.1"], 0, [self.key]
        params.ui = params.endpoint_slots = False
        params.offline = True
        params.verbosity = _ERROR_VERBOSITY
        try:
            self._server, self.device = _start_server(params, layer_count, on_cpu=on_cpu)
        except RuntimeError as error:
            files = f"{path} with {projector}" if projector else path
            raise SetupError(
                f"llama.cpp cannot load {files}; see its log above. If it ran out of memory, lower --context-length"
            ) from error
        # The server deadlocks if it is freed before its loop starts. A response proves that the loop has started.
        if task == "write":
            self.stream_completion({"prompt": [0], "max_tokens": 1}, lambda _: False)
        else:
            self._server.handle_embeddings({"input": [0]})
        self.address: str = urlsplit(self._server.listening_address).netloc
        settings = self._request_json_or_raise("/props")["default_generation_settings"]
        self.context_length: int = settings["n_ctx"]  # per slot
        temperature, top_p = (round(settings["params"][name], 6) for name in ("temperature", "top_p"))  # from float32
        self.default_sampling = Sampling(temperature, top_p)
        metadata = self._request_json_or_raise("/v1/models")["data"][0]["meta"]
        self.vocabulary_size: int = metadata["n_vocab"]
        self.embedding_size: int = metadata["n_embd"]
        self.vision = LlamaVision.detect_support(self._request_json) if projector else None

    def stream_completion(self, body: dict[str, Any], on_chunk: Callable[[dict[str, Any]], bool]) -> None:
        """Pass each chunk of a `/v1/completions` stream to `on_chunk`, until it returns True."""
        self._server.handle_completions({**body, "stream": True}, on_chunk)

    def stream_multimodal_completion(self, body: dict[str, Any], on_chunk: Callable[[dict[str, Any]], bool]) -> None:
        """Stream like `stream_completion`, for a `body` built by `vision`."""
        self.stream_native_completion(body, lambda chunk: on_chunk(convert_to_completion_chunk(chunk)))

    def stream_native_completion(self, body: dict[str, Any], on_chunk: Callable[[dict[str, Any]], bool]) -> None:
        """Stream like `stream_completion`, in the format of `/completion`. Closing the connection cancels it."""
        with self._open_response(ROUTE, {**body, "stream": True}) as response:
            for line in response:
                event = line.removeprefix(b"data: ")
                if event.startswith(b"{") and on_chunk(json.loads(event)):
                    return

    def complete(self, body: dict[str, Any]) -> Any:
        """Return the non-streaming response of `/completion`."""
        return self._request_json_or_raise(ROUTE, body)

    def probe_infill_prompt(self) -> str | None:
        """Return the prompt of an empty `/infill` request, or None if the model has no fill-in-the-middle tokens."""
        body = {"input_prefix": "", "input_suffix": "", "n_predict": 1, "response_fields": ["prompt"]}
        prompt: str | None = self._request_json("/infill", body).get("prompt")
        return prompt

    def encode_plain(self, text: str) -> list[int]:
        """Return the token ids of `text`, with control tokens treated as ordinary characters."""
        ids: list[int] = self._request_json_or_raise("/tokenize", {"content": text, "parse_special": False})["tokens"]
        return ids

    def encode_apart(self, pieces: Sequence[str]) -> list[int]:
        """Return the token ids of the concatenated `pieces`, such that no token spans two pieces."""
        first, *rest = pieces
        prefix, prefix_ids = self._piece_prefix
        content = [first, *(item for piece in rest for item in (_SEPARATOR_ID, prefix + piece))]
        ids: list[int] = []
        skip_count = 0
        for is_separator, run in groupby(self._tokenize_content(content), _SEPARATOR_ID.__eq__):
            if is_separator:
                skip_count = len(prefix_ids)
            else:
                ids += list(run)[skip_count:]
        return ids

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self._tokenize_content([text], add_special=add_special_tokens)

    @property
    def vocabulary(self) -> LlamaTokenizerClient:
        return LlamaTokenizerClient(self._request_json_or_raise)

    @property
    def adds_space(self) -> bool:
        """Whether the tokenizer adds a leading space to its input, as most SentencePiece tokenizers do."""
        return bool(self._piece_prefix[0])

    def close(self) -> None:
        """Free the model and the port. Must not be called while a completion is running."""
        vars(self).pop("_server", None)

    @cached_property
    def _piece_prefix(self) -> tuple[str, list[int]]:
        """The prefix for later pieces and its ids: a newline that absorbs the leading space, if one is added."""
        ids = self._tokenize_content(["\n"])
        return ("\n", ids) if len(ids) > 1 else ("", [])

    def _tokenize_content(self, content: Sequence[str | int], *, add_special: bool = False) -> list[int]:
        body = {"content": content, "add_special": add_special, "parse_special": True}
        ids: list[int] = self._request_json_or_raise("/tokenize", body)["tokens"]
        return ids

    def _request_json_or_raise(self, path: str, body: dict[str, Any] | None = None) -> Any:
        response_json = self._request_json(path, body)
        if "error" in response_json:
            raise EngineError(f"llama.cpp failed on {path}: {response_json['error']['message']}")
        return response_json

    def _request_json(self, path: str, body: dict[str, Any] | None) -> Any:
        with self._open_response(path, body) as response:
            return json.load(response)

    @contextmanager
    def _open_response(self, path: str, body: dict[str, Any] | None) -> Iterator[HTTPResponse]:
        """Send an HTTP request and yield the response. xllamacpp has no binding for these routes."""
        method, payload = ("POST", json.dumps(body)) if body else ("GET", None)
        with closing(HTTPConnection(self.address)) as connection:
            connection.request(method, path, payload, {"Authorization": f"Bearer {self.key}"})
            with connection.getresponse() as response:
                yield response


def _start_server(params: Any, layer_count: int, *, on_cpu: bool) -> tuple[Any, str]:
    """Start the server, and return it with a device description. Each failed load moves 1/8 of the layers to the CPU.

    llama.cpp can compute what fits, but needs a padded `tensor_buft_overrides`, which xllamacpp does not accept.
    """
    gpus = "" if on_cpu else _describe_gpus()
    if not gpus:
        params.n_gpu_layers = 0
        return xllamacpp.Server(params), "cpu" if on_cpu else "cpu (this build of xllamacpp finds no GPU)"
    fallback_counts = sorted({layer_count * eighths // 8 for eighths in range(8)}, reverse=True)
    params.n_gpu_layers, device = _ALL_LAYERS, gpus
    for count in fallback_counts:
        try:
            return xllamacpp.Server(params), device
        except RuntimeError:  # does not distinguish out-of-memory from other causes
            logger.warning("The model did not load on %s. Trying with %d layers on the GPU", device, count)
            params.n_gpu_layers, device = count, f"{gpus} for {count} of {layer_count} layers, and cpu for the rest"
    return xllamacpp.Server(params), device


def _describe_gpus() -> str:
    devices = xllamacpp.get_device_info()
    return ", ".join(
        f"{device['name']} ({device['description']})" for device in devices if "GPU" in device["type"].name
    )
