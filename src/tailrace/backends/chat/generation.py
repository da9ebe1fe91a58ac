"""One in-progress response from a chat upstream: its events, repaired chunks and token usage."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from typing import Any

import aiohttp

from tailrace.backends.chat.adaptation import RequestAdapter
from tailrace.backends.chat.chunk_reader import ChunkReader
from tailrace.backends.chat.history_rewrites import THINK_TAGS, THINKING_PARTS
from tailrace.backends.chat.request_builder import estimate_token_count
from tailrace.backends.generation_state import GenerationState
from tailrace.backends.metadata import ResponseMetadata
from tailrace.backends.protocol import Observer
from tailrace.backends.request import Request
from tailrace.backends.usage import Usage
from tailrace.dialects.writer import IssuedId, write_calls
from tailrace.engines.early_error_detection import wait_for_first_step
from tailrace.engines.upstream.stream_state import UpstreamStream
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import CallArguments, CallEnd, CallStart, Event, Finish, Notice, Reasoning, Text
from tailrace.repair.aggregation import Json, filter_objects
from tailrace.repair.choices import REASONING_FIELDS, RepairOptions
from tailrace.repair.signed_reasoning import SignedFieldsEncoder
from tailrace.repair.stream import RepairedChunk, StreamRepairer

_POST_FINISH_TIMEOUT_SECONDS = 10  # wait for the usage chunk or another call
_POST_DONE_TIMEOUT_SECONDS = 0.2  # wait for the end of the body, so that the connection can be reused
_THINK_TAG = "<think>"
_STANDARD_FINISH_REASONS = ("stop", "length", "tool_calls")

type _PendingResponse = AbstractAsyncContextManager[aiohttp.ClientResponse]


class ChatGeneration:
    resumer = None  # the upstream keeps the sampled tokens

    def __init__(
        self,
        request: Request,
        options: RepairOptions,
        notices: list[Notice],
        observer: Observer | None,
        dialect: Dialect,
        adapter: RequestAdapter,
    ) -> None:
        self._signed_fields = SignedFieldsEncoder()
        self.state = GenerationState(
            Usage(0), metadata=ResponseMetadata(drain_signature=self._signed_fields.encode_signed_fields)
        )
        self.first_token_at: float | None = None
        self._adapter = adapter
        self._content_prefix = ""  # the first characters of the content, to detect `<think>`
        self._prefill = ""  # the prefill, until it is known whether the upstream repeats it
        self._repeated_length = 0  # of `_prefill`
        self._request = request
        self._notices = notices
        self._observer = observer
        self._dialect = dialect
        self._repairer = StreamRepairer(options, notices)
        self._finish_reason = ""  # the repaired finish reason, which `Finish` may not support
        self._events: list[Event] = []
        self._output_texts: list[str] = []  # for estimating usage if the upstream reports none
        if observer:
            observer.on_prompt("", in_reasoning=options.in_reasoning)

    @asynccontextmanager
    async def start_reading(self, response: _PendingResponse) -> AsyncIterator[None]:
        """Start reading `response`. Awaits the first event, which may be an error, before the HTTP status is sent."""
        async with wait_for_first_step(self._iter_event_batches(response)) as event_batches:
            self._event_batches = event_batches
            yield

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        yield [*self._notices]
        async for events in self._event_batches:
            yield events

    async def _iter_event_batches(self, pending_response: _PendingResponse) -> AsyncGenerator[list[Event], None]:
        async with pending_response as response:
            self._repairer.add_notices(self._adapter.notices)
            self._prefill = self._adapter.get_marked_prefix()
            reader = ChunkReader(response.content_type, self._repairer, self._handle_chunk)
            stream = UpstreamStream(reader)
            while stream.is_open:
                timeout = _POST_DONE_TIMEOUT_SECONDS if reader.received_done else _POST_FINISH_TIMEOUT_SECONDS
                await stream.read_packet(response.content, timeout)
                is_step = self._request.yields_every_step and self._repairer.has_started
                if self._events or self.state.chat_chunks or is_step:
                    yield self._drain_events()
            stream.raise_if_failed()
        self._buffer_chunks(self._repairer.finish(received_done=reader.received_done))
        yield self._build_final_events()

    def _handle_chunk(self, chunk: Json) -> None:
        for choice in filter_objects(chunk.get("choices"))[:1]:
            if isinstance(delta := choice.get("delta"), dict):
                self._inspect_delta(delta)
        self._buffer_chunks(self._repairer.feed(chunk))

    def _inspect_delta(self, delta: Json) -> None:
        if reasoning_form := self._detect_reasoning_form(delta):
            self._adapter.profile.reasoning_form = reasoning_form
        if isinstance(parts := delta.get("content"), list) and not self._request.chat_body:  # Mistral's format
            reasoning_parts = [
                reasoning_part
                for part in filter_objects(parts)
                for reasoning_part in filter_objects(part.get("thinking"))
            ]
            delta |= {"content": _join_text_parts(parts), "reasoning_content": _join_text_parts(reasoning_parts)}
        if self._prefill and isinstance(content := delta.get("content"), str):
            delta["content"] = self._remove_repeated_prefill(content)
        if self._observer and isinstance(content := delta.get("content"), str):
            self._observer.on_output(content, None)

    def _detect_reasoning_form(self, delta: Json) -> str:
        """Return the form of the reasoning in `delta`, or an empty string if it shows none."""
        content = delta.get("content")
        if isinstance(content, list) and any("thinking" in part for part in filter_objects(content)):
            return THINKING_PARTS
        if isinstance(content, str) and len(self._content_prefix) < len(_THINK_TAG):
            self._content_prefix = (self._content_prefix + content).lstrip()[: len(_THINK_TAG)]
            if self._content_prefix == _THINK_TAG:
                return THINK_TAGS
        return next(filter(delta.get, REASONING_FIELDS), "")

    def _remove_repeated_prefill(self, content: str) -> str:
        """Return `content` without the prefill, which Mistral repeats at the start of its reply."""
        prefill, offset = self._prefill, self._repeated_length
        if prefill.startswith(content, offset) and offset + len(content) < len(prefill):
            self._repeated_length += len(content)
            return ""
        self._prefill = ""
        return (prefill[:offset] + content).removeprefix(prefill)

    def _buffer_chunks(self, repaired_chunks: list[RepairedChunk]) -> None:
        for chunk, events in repaired_chunks:
            if self._request.chat_body:
                self.state.chat_chunks.append(chunk)
            else:
                self._buffer_for_non_chat_api(chunk, events)
            self._events += map(_mark_call_id_issued, events)
        if self._events and self.first_token_at is None:
            self.first_token_at = time.monotonic()

    def _buffer_for_non_chat_api(self, chunk: Json, events: list[Event]) -> None:
        for choice in chunk["choices"][:1]:
            delta = choice["delta"]
            self._signed_fields.record_signed_fields(delta)
            if (refusal := delta.get("refusal")) and isinstance(refusal, str):
                self._events.append(Text(refusal))
            self._events += [
                Notice("not_forwarded", name) for name in ("annotations", "audio", "images") if delta.get(name)
            ]
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            self.state.metadata.is_filtered = self._finish_reason == "content_filter"
            if choice.get("stop_reason") in self._request.stop:  # vLLM's field for the matched stop string
                self.state.metadata.stop_string = choice["stop_reason"]
        self._output_texts += [event.text for event in events if isinstance(event, Text | Reasoning | CallArguments)]

    def _drain_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _build_final_events(self) -> list[Event]:
        drained_events = self._drain_events()
        finish = next(event for event in drained_events if isinstance(event, Finish))
        events = [event for event in drained_events if event is not finish]
        events += self._adapter.notices
        self._update_usage(self._repairer.usage)
        if not (self._repairer.usage or self._request.chat_body):
            events.append(Notice("estimated", "usage"))
        if (reason := self._finish_reason) and reason not in _STANDARD_FINISH_REASONS:
            events += (
                [] if self.state.metadata.is_filtered else [Notice("not_forwarded", f"the finish reason {reason}")]
            )
            finish = Finish("length")
        if self._observer:
            if (calls := self._repairer.get_upstream_calls()) is not None:
                can_write = calls and self._dialect.calls
                self._observer.on_parsed_calls(write_calls(self._dialect, calls) if can_write else "")
            self._observer.on_output("", "length" if finish == Finish("length") else "stop")
        return [*events, finish]

    def _update_usage(self, upstream_usage: Json) -> None:
        usage = self.state.usage
        usage.prompt_tokens = _get_token_count(upstream_usage, "prompt_tokens") or usage.prompt_tokens
        usage.completion_tokens = _get_token_count(upstream_usage, "completion_tokens") or estimate_token_count(
            "".join(self._output_texts)
        )
        cached = _get_token_count(upstream_usage, "prompt_tokens_details", "cached_tokens")
        usage.cached_tokens = min(
            cached or _get_token_count(upstream_usage, "prompt_cache_hit_tokens"), usage.prompt_tokens
        )
        usage.reasoning_tokens = _get_token_count(upstream_usage, "completion_tokens_details", "reasoning_tokens")


def _mark_call_id_issued(event: Event) -> Event:
    """Mark a call's id so that writers keep it, since the upstream expects the same id in the next request."""
    return replace(event, id=IssuedId(event.id)) if isinstance(event, CallStart | CallEnd) and event.id else event


def _join_text_parts(parts: list[Any]) -> str:
    return "".join(part["text"] for part in filter_objects(parts) if isinstance(part.get("text"), str))


def _get_token_count(value: Any, *path: str) -> int:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if type(value) is int and 0 < value < 2**31 else 0
