"""llama-swap, a proxy that starts one server per model on demand.

It routes only some paths by the body's `model`, and not `/tokenize`. But `/upstream/NAME/PATH` reaches every route of
the model's own server, so that prefix is used as the root of an ordinary upstream, whose type is then detected. Any
request under the prefix loads the model and may unload another, so model lists and readiness checks do not use it.
"""

from dataclasses import replace
from urllib.parse import quote

from tailrace.engines.upstream.errors import UpstreamError
from tailrace.engines.upstream.model_list import ModelListResponse
from tailrace.engines.upstream.sync_client import MODEL_LOAD_TIMEOUT, SyncClient, UpstreamAddress


def is_llama_swap(model_list: ModelListResponse) -> bool:
    return any(entry.owned_by == "llama-swap" for entry in model_list.entries)


def build_model_address(address: UpstreamAddress, name: str) -> UpstreamAddress:
    """Return the address of the server that the llama-swap at `address` runs for the model `name`."""
    return replace(address, root=f"{address.root}/upstream/{quote(name)}", model=name, swap_root=address.root)


def load_swap_model(client: SyncClient, model_list: ModelListResponse, model_source: str | None) -> SyncClient:
    """Start the selected model's server, and return a client for it. A model named in the URL may be unlisted."""
    name = client.address.model or model_list.select_model("", model_source).id
    model_client = SyncClient(build_model_address(client.address, name))
    response = model_client.raise_if_starting(model_client.send_request("/v1/models", timeout=MODEL_LOAD_TIMEOUT))
    if response.status != 200:
        raise UpstreamError(f"llama-swap did not load {name}: {client.describe_error(response)}")
    return model_client
