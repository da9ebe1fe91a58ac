"""`--record`: captures each request with its prompt and output, and writes a record when the request ends.

While a request runs, its `RequestRecording` wraps the backend and only appends to lists. The rest happens afterwards on
one thread: the body is decoded, the record is redacted, and the file is written. No error on that thread can reach a
client.
"""

import asyncio
import json
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tailrace.apis.request_limits import has_too_many_values
from tailrace.backends.generation_state import GenerationState
from tailrace.backends.protocol import AttemptResult, Backend, Generation, Observer, SupportsGenerate
from tailrace.backends.recovery.policy import RECOVERY_NOTICE_KINDS
from tailrace.backends.request import Request
from tailrace.dialect_detection.affixes import find_common_prefix
from tailrace.dialects.serialization import serialize_dialect
from tailrace.errors import ReplyError
from tailrace.parsing.events import CallArguments, EndReason, Event, Finish, Notice, Reasoning, Text
from tailrace.parsing.tools import ToolChoice, convert_to_chat_tools
from tailrace.records.redaction import redact_record
from tailrace.records.replay import build_recorded_notices, build_recorded_reply
from tailrace.records.schema import (
    Omission,
    Record,
    RecordedAttempt,
    RecordedChoice,
    RecordedError,
    RecordedParserConfig,
    encode_record,
)
from tailrace.records.store import RecordStore
from tailrace.server.request_body import RequestBody
from tailrace.server.request_log import RequestLogEntry

logger = logging.getLogger(__name__)

MAX_OUTPUT_CHARACTERS = 4_000_000  # characters of chunks and events, over all choices
MAX_QUEUED_BYTES = 2**28  # of records queued for writing
WARNING_INTERVAL_SECONDS = 60

_ITEM_OVERHEAD = 8  # charged per chunk or event, so that empty ones are bounded too
_RECORDED_HEADERS = (
    "user-agent",
    "tailrace-calls",
    "tailrace-max-retries",
    "anthropic-version",
    "anthropic-beta",
)  # others may contain a key
_CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key")


@dataclass(frozen=True, slots=True)
class RecordSettings:
    path: Path
    max_mib: float = 512
    secrets: tuple[str, ...] = field(default=(), repr=False)  # the server's and the upstreams'

    def create_store(self) -> RecordStore:
        return RecordStore(self.path, int(self.max_mib * 2**20))


class Recorder:
    def __init__(self, settings: RecordSettings) -> None:
        self.store = settings.create_store()
        self.store.prepare_directory()
        self._secrets = settings.secrets
        self._version = version("tailrace")
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="tailrace-record")
        self._lock = threading.Lock()
        self._queued_bytes = 0
        self._warned_at = -math.inf

    def add_secrets(self, secrets: Iterable[str]) -> None:
        """Also redact `secrets`. Earlier ones stay redacted, since running requests may contain them."""
        self._secrets = tuple(dict.fromkeys((*self._secrets, *secrets)))

    def submit_recording(self, recording: "RequestRecording", error: ReplyError | None, owner: str = "") -> None:
        """Queue a finished request's record for writing, without blocking. Drops it if the queue is full."""
        recording.mark_finished(error)
        with self._lock:
            is_queue_full = self._queued_bytes > MAX_QUEUED_BYTES
            self._queued_bytes += 0 if is_queue_full else recording.estimated_bytes
        if is_queue_full:
            self._log_warning("a record was lost, because the disk is too slow")
        else:
            self._executor.submit(self._write_record, recording, owner)

    async def flush(self) -> None:
        await asyncio.wrap_future(self._executor.submit(lambda: None))

    def _write_record(self, recording: "RequestRecording", owner: str) -> None:
        try:
            record = recording.build_record(self._version)
            redact_record(record, self._secrets, recording.credentials)
            if self.store.ensure_directory():
                self._log_warning("the directory was removed, and has been recreated")
            self.store.write_record(encode_record(record), owner)
        except Exception as error:  # its message may quote the request
            self._log_warning(
                f"a record was lost: {error.strerror if isinstance(error, OSError) else type(error).__name__}"
            )
        finally:
            with self._lock:
                self._queued_bytes -= recording.estimated_bytes

    def _log_warning(self, message: str) -> None:
        if (now := time.monotonic()) - self._warned_at >= WARNING_INTERVAL_SECONDS:
            self._warned_at = now
            logger.warning("--record %s: %s (logged at most once a minute)", self.store.path, message)


class RequestRecording:
    """The data captured for one request while it is served."""

    def __init__(self, route: str, entry: RequestLogEntry, headers: Mapping[str, str]) -> None:
        self.was_passed_through = False
        self.credentials = [headers.get(name, "").rpartition(" ")[2] for name in _CREDENTIAL_HEADERS]
        self._body: bytes | None = None
        self._route = route
        self._log_entry = entry
        self._headers = {name: headers[name] for name in _RECORDED_HEADERS if name in headers}
        self._started_at = datetime.now(UTC)
        self._duration_seconds = 0.0
        self._failure: RecordedError | None = None
        self._budget = _OutputBudget()
        self._choices: list[_ChoiceRecording] = []

    @property
    def estimated_bytes(self) -> int:
        """Approximate memory use in bytes. The body counts three times: as bytes, conversation and prompt."""
        return 2**12 + 3 * len(self._body or b"") + 8 * (MAX_OUTPUT_CHARACTERS - self._budget.remaining)

    def capture_body(self, text: bytes) -> RequestBody:
        """Store `text` and return it as a new `RequestBody`, because decoding clears the original."""
        self._body = text
        return RequestBody.from_bytes(text)

    def wrap_backend(self, backend: Backend) -> SupportsGenerate:
        return _RecordingBackend(backend, self._choices, self._budget)

    def mark_finished(self, error: ReplyError | None) -> None:
        self._duration_seconds = time.monotonic() - self._log_entry.arrived_at
        self._failure = RecordedError(str(error), error.code, error.param) if error else None

    def build_record(self, tailrace_version: str) -> Record:
        entry, request = self._log_entry, _parse_json_object(self._body)
        record = Record(
            written_by=tailrace_version,
            id=entry.id,
            time=self._started_at.isoformat(timespec="milliseconds"),
            seconds=round(self._duration_seconds, 3),
            route=self._route,
            model=entry.model,
            key_name=entry.key_name or None,
            status=entry.status or 500,
            error=self._failure,
            headers=self._headers,
            request=request,
            request_text=self._body.decode(errors="replace") if self._body and request is None else None,
            choices=[choice.build_choice(entry.arrived_at) for choice in self._choices if choice.was_accepted],
        )
        if self._body is None:
            record.omitted.append(Omission("request", "The request was rejected or aborted before it was read."))
        if self.was_passed_through:
            record.omitted.append(
                Omission("reply", "The request was passed through unchanged, and its reply is not kept.")
            )
        if self._budget.remaining < 0:
            record.omitted.append(Omission("choices", "The output was too long, so only its start was kept."))
        if first_choice := next(iter(self._choices), None):  # all choices of a request share these
            record.parser, record.notices = (
                first_choice.build_parser_settings(),
                build_recorded_notices(first_choice.notices),
            )
            record.prompt, record.mended = (
                first_choice.prompt or None,
                first_choice.backend.accepts_chat_body,
            )
        return record


def _parse_json_object(body: bytes | None) -> dict[str, Any] | None:
    if body and not has_too_many_values(body):
        with suppress(ValueError):
            value = json.loads(
                body, parse_constant=int, parse_float=_parse_finite_float
            )  # `int` rejects NaN and Infinity
            return value if isinstance(value, dict) else None
    return None


def _parse_finite_float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError("the number overflows to infinity, which JSON cannot represent")
    return number


@dataclass(slots=True)
class _OutputBudget:
    remaining: int = field(default_factory=lambda: MAX_OUTPUT_CHARACTERS)

    def try_consume(self, text: str) -> bool:
        """Charge `text` to the budget and return whether it fits. After one failure, every call returns False."""
        if self.remaining >= 0:
            self.remaining = max(self.remaining - _ITEM_OVERHEAD - len(text), -1)
        return self.remaining >= 0


@dataclass(frozen=True, slots=True)
class _RecordingBackend:
    backend: Backend
    choices: list["_ChoiceRecording"]
    budget: _OutputBudget

    @asynccontextmanager
    async def generate(self, request: Request, observer: Observer | None = None) -> AsyncIterator[Generation]:
        assert observer is None  # only the inspector has one, and its requests are not recorded
        self.choices.append(choice := _ChoiceRecording(self.backend, request, self.budget))
        async with self.backend.generate(request, choice) as generation:
            yield choice.wrap_generation(generation)


@dataclass(slots=True)
class _AttemptRecording:
    prompt: str
    in_reasoning: bool
    chunks: list[str] = field(default_factory=list)
    end: EndReason | None = None
    result: AttemptResult | None = None

    def build_attempt(self, first_prompt: str, budget: _OutputBudget) -> RecordedAttempt:
        shared_length = len(find_common_prefix(first_prompt, self.prompt, split_anywhere=True))
        suffix = self.prompt[shared_length:]
        events, token_count, failure, action, finish = self.result or AttemptResult((), 0, None, None)
        fits_budget = budget.remaining >= 0 and len(suffix) <= MAX_OUTPUT_CHARACTERS
        return RecordedAttempt(
            shared_length,
            suffix if fits_budget else "",
            self.in_reasoning,
            self.chunks,
            self.end,
            build_recorded_reply([*events, *filter(None, [finish])] if fits_budget else ()),
            token_count,
            failure,
            action,
            has_result=self.result is not None,
        )


class _ChoiceRecording:
    """Captures one choice. It is the backend's `Observer` and the endpoint's `Generation`."""

    state: GenerationState

    def __init__(self, backend: Backend, request: Request, budget: _OutputBudget) -> None:
        self.backend = backend
        self.prompt: str | None = None
        self.notices: list[Notice] = []  # about the request
        self.first_token_at: float | None = None
        self._request = request
        self._budget = budget
        self._in_reasoning = False
        self._has_all_text = True  # if False, reparsing the chunks would give another result
        self._accepted_at: float | None = None
        self._attempts: list[_AttemptRecording] = []
        self._events: list[Event] = []

    @property
    def was_accepted(self) -> bool:
        return self._accepted_at is not None

    def on_prompt(self, text: str, *, in_reasoning: bool) -> None:
        if self.prompt is None:
            self.prompt, self._in_reasoning = text, in_reasoning
        self._attempts.append(_AttemptRecording(text, in_reasoning))

    def on_output(self, text: str, end: EndReason | None) -> None:
        attempt = self._attempts[-1]
        if (text or end) and self._budget.try_consume(text):
            attempt.chunks.append(text)
        attempt.end = end

    def on_parsed_calls(self, text: str) -> None:
        self._has_all_text = False

    def on_attempt(self, result: AttemptResult) -> None:
        if len(self._attempts) > 1 and self._attempts[-2].result and self._attempts[-2].result.events is result.events:
            self._attempts.pop()  # the retry could not start
        self._attempts[-1].result = result

    def wrap_generation(self, generation: Generation) -> Generation:
        self._generation, self.state, self._accepted_at = generation, generation.state, time.monotonic()
        return self

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        is_first = True
        async for events in self._generation:
            self.first_token_at = self._generation.first_token_at
            for event in events:
                if is_first and isinstance(event, Notice):
                    self.notices.append(event)
                elif isinstance(event, Finish) or self._budget.try_consume(_get_event_text(event)):
                    self._events.append(event)
            is_first = False
            yield events

    def build_parser_settings(self) -> RecordedParserConfig | None:
        if self.prompt is None or not self._has_all_text:
            return None
        backend, request = self.backend, self._request
        raw_body = request.chat_body or {}  # a forwarded body is unvalidated
        tool_choice, tools = raw_body.get("tool_choice"), []
        with suppress(ValueError):
            tools = convert_to_chat_tools(request.conversation.tools, only_functions=False)
        return RecordedParserConfig(
            serialize_dialect(backend.dialect),
            tools,
            self._in_reasoning,
            tool_choice if isinstance(tool_choice, str | dict) else _serialize_tool_choice(request.tool_choice),
            raw_body.get("parallel_tool_calls", request.parallel_tool_calls) is not False,
            backend.unknown_tools if tools else "content",
            request.calls or backend.calls,
            list(request.stop),
        )

    def build_choice(self, arrived_at: float) -> RecordedChoice:
        usage = self.state.usage
        token_counts = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
        accepted_seconds, first_token_seconds = (
            timestamp and round(timestamp - arrived_at, 3) for timestamp in (self._accepted_at, self.first_token_at)
        )
        first_attempt = self._attempts[0] if self._attempts else _AttemptRecording("", False)
        was_changed = len(self._attempts) > 1 or any(
            isinstance(event, Notice) and event.kind in RECOVERY_NOTICE_KINDS for event in self._events
        )
        return RecordedChoice(
            first_attempt.chunks,
            first_attempt.end,
            build_recorded_reply(self._events),
            *token_counts,
            accepted_seconds,
            first_token_seconds,
            [attempt.build_attempt(self.prompt or "", self._budget) for attempt in self._attempts if was_changed],
        )


def _get_event_text(event: Event) -> str:
    if isinstance(event, Notice):
        return event.raw + event.message
    return event.text if isinstance(event, Text | Reasoning | CallArguments) else ""


def _serialize_tool_choice(choice: ToolChoice) -> str | dict[str, Any]:
    if choice.allowed is None or choice.mode == "none":
        return choice.mode
    tools = [{"type": "function", "name": name} for name in choice.allowed]
    return {"type": "allowed_tools", "mode": choice.mode, "tools": tools}
