"""Rewrites the chunks of a proxied Chat stream, so that they carry exactly the events that recovery sends.

A proxied client receives the upstream's chunks instead of events. They pass unchanged while their events do. Otherwise
their text, reasoning, calls and ending are removed, and are written again from the events. Other fields stay.
"""

from tailrace.backends.generation_state import GenerationState
from tailrace.backends.recovery.turn import Turn
from tailrace.parsing.events import CallArguments, CallEnd, CallStart, Event, Finish, Notice, Text
from tailrace.parsing.reply import Call, Reply, build_notices_field
from tailrace.repair.aggregation import Json, filter_objects
from tailrace.repair.choices import REASONING_FIELDS

_ENVELOPE_FIELDS = ("id", "object", "created", "model", "system_fingerprint")
_CHARACTERS_PER_TOKEN = 4
_ANSWER_FIELDS = ("refusal", "audio", "images", "function_call")  # an answer that produces no event


class ChunkRewriter:
    def __init__(self, state: GenerationState, turn: Turn) -> None:
        self._output = state.chat_chunks
        self._usage = state.usage
        self._turn = turn
        self._is_rewriting = False  # once set, indexes and notices differ from the upstream's
        self._notices: list[Notice] = []
        self._attempt_chunks: list[Json] = []
        self._envelope: Json = {}  # of the first chunk, so that all attempts are one completion
        self._has_role = False
        self._reasoning_fields: dict[str, None] = {}
        self._call_deltas: dict[str, Json] = {}  # the first delta of each call, by id, for its vendor fields

    def start_attempt(self) -> None:
        self._attempt_chunks = []

    def has_other_answer(self, pending_chunks: list[Json]) -> bool:
        """Return whether the attempt has an answer that events do not represent, such as a refusal."""
        return any(
            any(map(choice["delta"].get, _ANSWER_FIELDS))
            or isinstance(choice["delta"].get("content"), list)
            or choice.get("finish_reason") not in (None, "stop")
            or isinstance(choice.get("stop_reason"), str)
            for chunk in (*self._attempt_chunks, *pending_chunks)
            for choice in chunk["choices"]
        )

    def write_events(self, chunks: list[Json], received: list[Event] | None, output: list[Event]) -> None:
        """Consume the `chunks` that produced `received`, and write chunks for `output` instead."""
        self._attempt_chunks += chunks
        for event in output:
            if type(event) is Notice:
                self._notices.append(event)
        if received != output:
            self._is_rewriting = True
        if self._is_rewriting:
            self._rewrite_chunks(chunks, output)
        else:
            self._has_role = self._has_role or any(chunk["choices"] for chunk in chunks)
            self._output += chunks
        chunks.clear()

    def _rewrite_chunks(self, chunks: list[Json], events: list[Event]) -> None:
        if not self._envelope and (first := next((chunk for chunk in self._attempt_chunks if chunk["choices"]), None)):
            self._envelope = {name: first[name] for name in _ENVELOPE_FIELDS if name in first}
        for chunk in chunks:
            for choice in chunk["choices"]:
                self._write_delta(self._extract_other_fields(choice["delta"]))
        if not self._turn.checks_calls:  # live calls pass as the upstream sent them
            events = [event for event in events if not isinstance(event, CallStart | CallArguments | CallEnd)]
        parts = Reply.from_events(events).parts
        index = len(self._turn.sent_calls) - sum(isinstance(part, Call) for part in parts)
        for part in parts:
            if isinstance(part, Call):
                self._write_delta({"tool_calls": [self._build_call_delta(part, index)]})
                index += 1
            elif isinstance(part, Text):
                self._write_delta({"content": part.text})
            else:
                self._write_delta(dict.fromkeys(self._reasoning_fields or REASONING_FIELDS[:1], part.text))
        if events and isinstance(events[-1], Finish):
            self._write_ending(events[-1])

    def _write_ending(self, finish: Finish) -> None:
        """Output the finish reason and the notices, and the turn's usage if the upstream reported any."""
        chunks, usage = self._attempt_chunks, self._usage
        reasons = [
            choice["finish_reason"] for chunk in chunks for choice in chunk["choices"] if choice.get("finish_reason")
        ]
        reason = reasons[-1] if reasons and reasons[-1] not in ("stop", "length", "tool_calls") else finish.reason
        choice = {"index": 0, "delta": {} if self._has_role else {"role": "assistant"}, "finish_reason": reason}
        reports, body = filter_objects([chunk.get("usage") for chunk in chunks]), self._turn.request.chat_body or {}
        if not (reasons or reports) and (not body.get("stream") or body.get("stream_options")):
            # The attempt was interrupted before the upstream reported its usage.
            reports, usage.prompt_tokens = [{}], usage.prompt_tokens or len(str(body)) // _CHARACTERS_PER_TOKEN
            self._notices.append(Notice("estimated", "usage"))
        self._output.append(self._envelope | {"choices": [choice]} | build_notices_field(self._notices))
        if reports:
            reported = reports[-1]
            totals: Json = {
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.completion_tokens,
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            }
            for group, name, count in (
                ("prompt_tokens_details", "cached_tokens", usage.cached_tokens),
                ("completion_tokens_details", "reasoning_tokens", usage.reasoning_tokens),
            ):
                if isinstance(reported.get(group), dict):
                    totals[group] = reported[group] | {name: count}
            self._output.append(self._envelope | {"choices": [], "usage": reported | totals})

    def _extract_other_fields(self, delta: Json) -> Json:
        """Return the fields of `delta` that events do not represent, and remember the form of the others."""
        self._reasoning_fields |= dict.fromkeys(filter(delta.get, REASONING_FIELDS))
        self._call_deltas |= {call["id"]: call for call in filter_objects(delta.get("tool_calls")) if call.get("id")}
        return {
            name: value
            for name, value in delta.items()
            if value
            and name != "role"
            and not (name == "tool_calls" and self._turn.checks_calls)
            and not (name in ("content", *REASONING_FIELDS) and isinstance(value, str))
        }

    def _build_call_delta(self, call: Call, index: int) -> Json:
        delta = self._call_deltas.get(call.id or "", {"id": str(call.id), "type": "function"})
        call_type, field_name = ("custom", "input") if delta.get("type") == "custom" else ("function", "arguments")
        fields = delta.get(call_type, {}) | {"name": call.name, field_name: call.arguments}
        return delta | {"index": index, call_type: fields}

    def _write_delta(self, delta: Json) -> None:
        if delta:
            delta, self._has_role = delta if self._has_role else {"role": "assistant"} | delta, True
            self._output.append(self._envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
