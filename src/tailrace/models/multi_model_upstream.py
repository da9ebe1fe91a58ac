"""Exposes a multi-model upstream, such as llama-server's router or Ollama, as one `ModelSource` per model."""

from dataclasses import replace
from functools import partial
from urllib.parse import quote

from tailrace.engines.upstream.llama_swap import build_model_address, is_llama_swap
from tailrace.engines.upstream.model_discovery import DiscoveredModel, ModelDiscoverer, is_multi_model_server
from tailrace.engines.upstream.pass_through import UpstreamPassThrough
from tailrace.engines.upstream.server_detection import detect_server
from tailrace.engines.upstream.sync_client import SyncClient, UpstreamAddress, retry_until_ready
from tailrace.models.config import ModelSource, UpstreamRuntime
from tailrace.models.upstream import translate_upstream_errors


class MultiModelUpstream:
    """The constructor waits for the upstream to start and lists its models. Failed requests raise `SetupError`."""

    def __init__(self, source: ModelSource, upstream: UpstreamRuntime) -> None:
        self._source = source
        self._upstream = upstream
        self.address = address = UpstreamAddress.parse(upstream.url, upstream.key)
        client = SyncClient(address)
        with translate_upstream_errors(address):
            kind, model_list = retry_until_ready(
                partial(detect_server, client, upstream.kind), address.root, upstream.wait_seconds
            )
            self._adapter_class = kind
            self._is_llama_swap = is_llama_swap(model_list)
            self._reader = ModelDiscoverer(client, kind)
            self.initial_models = (
                self._reader.extract_models(model_list) if is_multi_model_server(kind, model_list) else []
            )

    def list_models(self) -> list[DiscoveredModel]:
        with translate_upstream_errors(self.address):
            return self._reader.fetch_models()

    def get_model_source(self, name: str) -> ModelSource:
        """Return the source for `name` with the operator's flags, and no startup wait, which would block a client."""
        url = f"{self.address.root}#{quote(name)}"
        return replace(self._source, runtime=replace(self._upstream, url=url, wait_seconds=0))

    def create_pass_through(self, name: str) -> UpstreamPassThrough:
        address = build_model_address(self.address, name) if self._is_llama_swap else self.address
        adapter_class = self._adapter_class
        return UpstreamPassThrough(
            address,
            {"model": name},
            supports_echo=adapter_class.supports_echo,
            has_properties=adapter_class.has_properties,
        )
