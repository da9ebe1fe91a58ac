"""Response metadata that events cannot represent. The public writers import it, so it needs no third-party package."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class ResponseMetadata:
    """Independent of the API and the backend. A backend sets what it knows, and a writer reads what its API supports.

    Attributes:
        stop_string: The stop string that ended the response.
        is_filtered: Whether a content filter ended the response. Its `Finish` then has the reason `length`.
        is_context_full: Whether a `Finish` with the reason `length` is due to the context length, not to `max_tokens`.
        sampling: The `temperature`, `top_p` and penalties that were used. Those left to the engine are absent.
        timings: llama-server's `timings` for the last request to it.
        placeholder_index: The index of the call that is a placeholder for one that the token limit truncated.
        drain_signature: Returns an opaque string that the client must send back with this turn, or an empty string if
            it has not changed since the previous call.
    """

    stop_string: str | None = None
    is_filtered: bool = False
    drain_signature: Callable[[], str] = lambda: ""
    is_context_full: bool = False
    placeholder_index: int | None = None
    sampling: Mapping[str, float] = field(default_factory=dict)
    timings: Mapping[str, Any] | None = None
