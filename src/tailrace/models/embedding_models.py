"""Embedding and reranking models. They have no chat template, so only a pass-through is loaded."""

from contextlib import suppress
from typing import TYPE_CHECKING

from tailrace.errors import EngineError, SetupError
from tailrace.models.config import InProcessRuntime, UpstreamRuntime
from tailrace.models.in_process import select_engine
from tailrace.models.resolvers.gguf import is_gguf_model, resolve_gguf_path
from tailrace.models.resolvers.gguf_header import read_header

if TYPE_CHECKING:
    from tailrace.engines.upstream.pass_through import UpstreamPassThrough

_RANK_POOLING_TYPE = 4  # llama.cpp's pooling type that outputs one score
_MAX_DEFAULT_CONTEXT_LENGTH = 8192  # an input is one batch, whose memory is quadratic in its length
_PROBE_REQUESTS: dict[str, dict[str, object]] = {
    "/v1/embeddings": {"input": "a"},
    "/v1/rerank": {"query": "a", "documents": ["a"]},
}


def start_gguf_embedder(name: str, flags: InProcessRuntime, context_length: int | None) -> "UpstreamPassThrough | None":
    """Start a GGUF embedding or reranking model. Return None unless `name` is a GGUF file with a pooling type."""
    if not (is_gguf_model(name) or flags.engine == "gguf"):
        return None
    if select_engine(name, flags.engine, device=flags.device, dtype=flags.dtype) != "gguf":
        return None
    path = resolve_gguf_path(name)
    header = read_header(path)
    metadata = {key.removeprefix(f"{header.get('general.architecture')}."): value for key, value in header.items()}
    is_reranker = metadata.get("pooling_type") == _RANK_POOLING_TYPE or "classifier.output_labels" in metadata
    if not (is_reranker or metadata.get("pooling_type")):
        return None

    from tailrace.engines.gguf.pass_through import EmbeddingPassThrough
    from tailrace.engines.gguf.server import LlamaServer

    server = LlamaServer(
        path,
        context_length=context_length
        or min(metadata.get("context_length", _MAX_DEFAULT_CONTEXT_LENGTH), _MAX_DEFAULT_CONTEXT_LENGTH),
        parallel=flags.parallel or 1,
        on_cpu=flags.device == "cpu",
        cache_bytes=0,
        layer_count=metadata.get("block_count", 0),
        task="rerank" if is_reranker else "embed",
    )
    return EmbeddingPassThrough(server, is_reranker=is_reranker)


def find_upstream_embedder(upstream: UpstreamRuntime) -> "tuple[str, UpstreamPassThrough] | None":
    """Return the model's name and pass-through if an embedding or rerank probe succeeds. Few upstreams declare it."""
    from tailrace.engines.upstream.pass_through import UpstreamPassThrough
    from tailrace.engines.upstream.server_detection import detect_server
    from tailrace.engines.upstream.sync_client import SyncClient, UpstreamAddress

    with suppress(SetupError, EngineError):
        client = SyncClient(UpstreamAddress.parse(upstream.url, upstream.key))
        _, model_list = detect_server(client, upstream.kind)
        name = model_list.select_model(client.address.model, None).id
        if any(
            client.send_request(route, {"model": name, **body}).status == 200 for route, body in _PROBE_REQUESTS.items()
        ):
            return name, UpstreamPassThrough(client.address, {"model": name})
    return None
