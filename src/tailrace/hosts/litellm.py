"""Repairs the Chat Completions responses of a LiteLLM proxy. Enable it in the proxy's config:

litellm_settings: {callbacks: [tailrace.hosts.litellm.hook]}
"""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any

from litellm.integrations.custom_logger import CustomLogger  # type: ignore[import-not-found]
from litellm.types.utils import ModelResponse, ModelResponseStream  # type: ignore[import-not-found]

from tailrace.dialects.registry import coerce_dialect
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.parser import CallMode
from tailrace.repair.api import mend
from tailrace.repair.dialect_markers import get_marker_index


class MendingHook(CustomLogger):  # type: ignore[misc]
    """A LiteLLM callback that passes its options to `mend`. Responses of other APIs are left unchanged."""

    def __init__(
        self, *, dialect: Dialect | str | None = None, in_reasoning: bool = False, calls: CallMode = "live"
    ) -> None:
        super().__init__()
        self._options = {"dialect": dialect and coerce_dialect(dialect), "in_reasoning": in_reasoning, "calls": calls}
        get_marker_index().precompile_patterns()

    async def async_post_call_success_hook(self, data: Mapping[str, Any], user_api_key_dict: Any, response: Any) -> Any:
        return self._repair_response(response, data) if isinstance(response, ModelResponse) else response

    async def async_post_call_streaming_iterator_hook(
        self, user_api_key_dict: Any, response: Any, request_data: Mapping[str, Any]
    ) -> AsyncGenerator[Any, None]:
        chunks = aiter(response)
        first_chunk = await anext(chunks, None)
        if first_chunk is None:
            return
        stream = _prepend_chunk(first_chunk, chunks)
        async with aclosing(
            self._repair_response(stream, request_data) if isinstance(first_chunk, ModelResponseStream) else stream
        ) as output_stream:
            async for chunk in output_stream:
                yield chunk

    def _repair_response(self, reply: Any, request: Mapping[str, Any]) -> Any:
        """Repair `reply`. If the request's tools are invalid, repair it without them: the provider accepted them."""
        options: dict[str, Any] = self._options | {
            "parallel_tool_calls": request.get("parallel_tool_calls") is not False
        }
        try:
            return mend(reply, request.get("tools"), tool_choice=request.get("tool_choice"), **options)
        except ValueError:
            return mend(reply, None, **options)


async def _prepend_chunk(first_chunk: Any, remaining_chunks: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
    try:
        yield first_chunk
        async for chunk in remaining_chunks:
            yield chunk
    finally:
        if close := getattr(remaining_chunks, "aclose", None):
            await close()


hook = MendingHook()
