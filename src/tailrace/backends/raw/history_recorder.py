"""Records each finished response in the model's `ExactHistory`."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Self

from tailrace.backends.protocol import Attempt, AttemptResult
from tailrace.dialects.writer import IssuedId, generate_call_id
from tailrace.parsing.events import CallEnd, CallStart, EndReason, Event, Finish
from tailrace.parsing.parser import DialectParser
from tailrace.parsing.reply import Reply
from tailrace.prompts.exact_history import ExactHistory, HistoryLookup, SampledOutput


class HistoryRecorder:
    """Observes a generation's raw text and forwards its events. A failed or cancelled response is not recorded."""

    def __init__(self, history: ExactHistory, history_lookup: HistoryLookup, parser: DialectParser) -> None:
        self.first_token_at: float | None = None
        self._history = history
        self._history_lookup = history_lookup
        self._parser = parser
        self._texts: list[str] = []
        self._call_ids: dict[int, str] = {}

    def attach_generation(self, generation: Attempt) -> Self:
        """Attach `generation` and return self. The recorder is created first, since it must observe the steps."""
        self._generation, self.state, self.resumer = generation, generation.state, generation.resumer
        usage = self.state.usage
        usage.exact_turns, usage.rendered_turns = self._history_lookup.hits, self._history_lookup.misses
        return self

    def on_prompt(self, text: str, *, in_reasoning: bool) -> None:
        """Do nothing: the history lookup already has the prompt."""

    def on_output(self, text: str, end: EndReason | None) -> None:
        self._texts.append(text)

    def on_parsed_calls(self, text: str) -> None:
        """Do nothing: engines do not parse calls."""

    def on_attempt(self, result: AttemptResult) -> None:
        """Do nothing: each attempt has its own recorder."""

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        """Yield the events. Records the response before `Finish`, since the next request may follow immediately."""
        sent_events, log = list[Event](), self.state.token_log
        async for events in self._generation:
            self.first_token_at = self._generation.first_token_at
            sent_events += events
            events = [
                self._assign_call_id(event) if isinstance(event, CallStart | CallEnd) else event for event in events
            ]
            if events and isinstance(events[-1], Finish) and log is not None and not log.has_missing_ids:
                reply, text = Reply.from_events(sent_events), "".join(self._texts)
                sampled_output = SampledOutput(text, log.ids, self._parser.in_reasoning, list(self._call_ids.values()))
                self._history.store_reply(self._history_lookup, reply, sampled_output)
            yield events

    def _assign_call_id(self, event: CallStart | CallEnd) -> Event:
        """Assign a call id, which distinguishes responses with identical text. Sequential ids cannot, so skip those."""
        dialect = self._history.dialect
        if "{n}" in dialect.call_id:
            return event
        if isinstance(event, CallStart):
            self._call_ids[event.index] = IssuedId(generate_call_id(dialect, event.name, 0))
        return replace(event, id=self._call_ids[event.index])
