"""A backend that always requests a stream from a chat upstream, even for a non-streaming client, and repairs it."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp
import msgspec
from cachetools import LRUCache

from tailrace.backends.chat.adaptation import ModelProfile, RequestAdapter
from tailrace.backends.chat.client import ChatClient, ChatPassThrough
from tailrace.backends.chat.generation import ChatGeneration
from tailrace.backends.chat.request_builder import build_chat_body, estimate_token_count
from tailrace.backends.generation_state import PromptMeasurement
from tailrace.backends.media_urls import find_media_urls
from tailrace.backends.protocol import Generation, Observer
from tailrace.backends.recovery.generation import generate_with_recovery
from tailrace.backends.request import Request
from tailrace.dialects.registry import get_dialect
from tailrace.engines.protocol import Sampling
from tailrace.engines.upstream.async_client import TRANSPORT_ERRORS, Timeouts
from tailrace.engines.upstream.errors import UpstreamResponseError
from tailrace.models.model import Defaults
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.parser import CallMode, UnknownTools
from tailrace.repair.aggregation import Json, filter_objects
from tailrace.repair.choices import RepairOptions
from tailrace.repair.content_parser import UNKNOWN_DIALECT_NAME

PLACEHOLDER_DIALECT = replace(get_dialect("hermes"), name=UNKNOWN_DIALECT_NAME)  # for callers that display a dialect
_STREAM_FIELDS = {"stream": True, "stream_options": {"include_usage": True}}
_MAX_PROFILES = 256
_MAX_MODEL_NAME_LENGTH = 256  # bounds the size of a profile's key


@dataclass
class ChatBackend:
    client: ChatClient
    name: str
    model: str = ""  # upstream name of the default model; if empty, the upstream chooses
    is_pinned: bool = False  # every request uses `model`
    context_lengths: Mapping[str, int] = field(default_factory=dict)  # by listed model; 0 if unknown
    known_dialect: Dialect | None = None
    in_reasoning: bool = False
    defaults: Defaults = field(default_factory=Defaults)
    device: str = ""
    is_public_host: bool = False  # the upstream is outside the operator's network, so it may fetch any URL
    _profiles: LRUCache[str, ModelProfile] = field(default_factory=lambda: LRUCache(_MAX_PROFILES))  # by model

    @property
    def adapters(self) -> Sequence[str]:
        """The names of the upstream's other models."""
        return [name for name in self.context_lengths if name != self.name]

    @property
    def context_length(self) -> int:
        return self.get_context_length(self.name)

    @property
    def dialect(self) -> Dialect:
        return self.known_dialect or PLACEHOLDER_DIALECT

    @property
    def calls(self) -> CallMode:
        return self.defaults.calls

    @property
    def unknown_tools(self) -> UnknownTools:
        return self.defaults.unknown_tools

    @property
    def pass_through(self) -> ChatPassThrough:
        return ChatPassThrough(self.client, self.resolve_upstream_model)

    @property
    def accepts_chat_body(self) -> bool:
        return True

    def accepts_model_name(self, name: str) -> bool:
        return self.resolve_upstream_model(name) == name != "" or name in self.adapters

    def get_context_length(self, name: str) -> int:
        return self.context_lengths.get(name, 0)

    def resolve_upstream_model(self, requested_model: str) -> str:
        is_an_alias = requested_model == self.name and requested_model != self.model and bool(self.model)
        return self.model if self.is_pinned or is_an_alias or not requested_model else requested_model

    def generate(self, request: Request, observer: Observer | None = None) -> AbstractAsyncContextManager[Generation]:
        limit, body = self.defaults.max_tokens, request.chat_body
        if limit and not body:
            request = replace(request, max_tokens=request.max_tokens or limit)
        elif limit and body and body.get("max_tokens") is None and body.get("max_completion_tokens") is None:
            request = replace(request, chat_body={**body, "max_tokens": limit})
        return generate_with_recovery(self._generate_attempt, request, observer, self.defaults, self.dialect)

    @asynccontextmanager
    async def _generate_attempt(self, request: Request, observer: Observer | None) -> AsyncIterator[ChatGeneration]:
        notices = list(request.notices)
        model = self.resolve_upstream_model(request.model)
        profile = self._profiles.setdefault(model[:_MAX_MODEL_NAME_LENGTH], ModelProfile())
        body = build_chat_body(request, self.defaults, profile.reasoning_form, notices)
        if model:
            body["model"] = model
        self._validate_media_urls(body)
        is_client_stream = request.chat_body and body.get("stream")  # which keeps the client's `stream_options`
        adapter = RequestAdapter(request, body if is_client_stream else body | _STREAM_FIELDS, profile)
        options = self._build_repair_options(request, body)
        generation = ChatGeneration(request, options, notices, observer, self.dialect, adapter)
        sampling = Sampling().merge_values(request.merge_sampling(self.defaults.sampling))
        generation.state.metadata.sampling = sampling.get_reported_values()
        if not request.chat_body:  # the other APIs always report usage, Messages in its first event
            generation.state.usage.prompt_tokens = estimate_token_count(body)
        async with generation.start_reading(self._open_stream(adapter)):
            yield generation

    async def count_tokens(self, request: Request) -> PromptMeasurement:
        body = build_chat_body(request, self.defaults, "", [])
        return PromptMeasurement(estimate_token_count(body), is_estimate=True)

    async def is_ready(self) -> bool:
        """Probe `/v1/models`. The route is optional, so only a server or authentication error means not ready."""
        with suppress(TimeoutError, *TRANSPORT_ERRORS):
            async with asyncio.timeout(Timeouts().model_check):
                status = (await self.client.list_models()).status
                return status not in (401, 407) and (status < 500 or status == 501)
        return False

    async def aclose(self) -> None:
        await self.client.aclose()

    def _validate_media_urls(self, body: Json) -> None:
        """Apply `--image-host` to the URLs that the upstream would fetch from inside the operator's network."""
        if self.is_public_host:
            return
        content_parts = (
            (f"messages[{index}].content", message["content"])
            for index, message in enumerate(body["messages"])
            if isinstance(message, dict) and isinstance(message.get("content"), list | dict)
        )
        fields = {path: msgspec.Raw(msgspec.json.encode(parts)) for path, parts in content_parts}
        self.defaults.images.validate_urls(list(find_media_urls(fields)))

    def _build_repair_options(self, request: Request, body: Json) -> RepairOptions:
        """Build the repair options. Malformed tools or `tool_choice` disable call extraction, but are forwarded."""
        options: dict[str, Any] = {
            "dialect": self.known_dialect,
            "in_reasoning": self.in_reasoning,
            "parallel_tool_calls": body.get("parallel_tool_calls", request.parallel_tool_calls) is not False,
            "unknown_tools": self.unknown_tools,
            "calls": request.calls or self.calls,
        }
        tools = body.get("tools")
        choice = body.get("tool_choice") if request.chat_body else request.tool_choice
        try:
            repair_options = RepairOptions.from_parser_options(tools, tool_choice=choice, **options)
        except ValueError:
            repair_options = RepairOptions.from_parser_options(None, **options)
        limit = body.get("max_completion_tokens") or body.get("max_tokens")
        return replace(
            repair_options,
            prior_call_count=sum(
                len(filter_objects(message.get("tool_calls"))) for message in filter_objects(body.get("messages"))
            ),
            token_limit=limit if isinstance(limit, int) and limit > 0 else None,
            choice_count=n if type(n := body.get("n")) is int and n > 1 else 1,
            reasoning_fields=request.reasoning_fields,
        )

    @asynccontextmanager
    async def _open_stream(self, adapter: RequestAdapter) -> AsyncIterator[aiohttp.ClientResponse]:
        """Post `adapter.body`, and retry for as long as `adapter` can rewrite it to avoid the upstream's error."""
        with self.client.translate_errors():
            async with AsyncExitStack() as stack:
                while True:
                    try:
                        response = await stack.enter_async_context(self.client.post_chat(adapter.body))
                        break
                    except UpstreamResponseError as error:
                        if not adapter.adapt_to_error(error):
                            raise
                adapter.remember_adaptations()
                yield response
