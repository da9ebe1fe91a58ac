"""Repairs a Chat Completions stream chunk by chunk.

Each input chunk is output with only its delta rewritten, so unrecognized fields pass through. The delta is empty if all
of its text is buffered.

A finish reason is not trusted immediately, since some upstreams send one after each call and some send none. The chunk
that has it is buffered, with all later chunks, as the tail. If more output arrives, the tail is emitted without the
finish reason. Otherwise the end of the stream flushes it, with everything that the choices still buffer.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tailrace.parsing.events import EndReason, Event, Finish, Notice
from tailrace.parsing.reply import Call, build_notices_field
from tailrace.repair.aggregation import Json, filter_objects, get_choice_index
from tailrace.repair.choices import REASONING_FIELDS, ChoiceRepairer, RepairOptions

_END_BY_FINISH_REASON: dict[str, EndReason] = {
    **dict.fromkeys(("stop", "tool_calls", "tool_call", "tool_use", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("eos", "eos_token", "end", "complete"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "model_length"), "length"),
}
_METADATA_FIELDS = ("id", "object", "created", "model")
_MAX_CHOICES = 1024  # bounds the chunks that one index can add
_MISSING_FINISH_REASON_MESSAGE = "The upstream's reply ended with no finish reason, so it may not be complete."


class RepairedChunk(NamedTuple):
    chunk: Json
    events: list[Event]  # of the first choice, which is the only one on the other APIs


class StreamRepairer:
    """Call `feed` with each chunk of one response, then `finish`. Input chunks are not mutated."""

    def __init__(self, options: RepairOptions, notices: Iterable[Notice] = ()) -> None:
        self.usage: Json = {}  # the upstream's latest usage object
        self._finish_reasons: dict[int, str] = {}  # as sent by the upstream, by choice index
        self._options = options
        self._choices: dict[int, ChoiceRepairer] = {}
        self._empty_indexes: set[int] = set()  # choices that were started here, and not yet by the upstream
        self._metadata: Json = {}
        self._tail: list[Json] = []
        self._ends_with_usage = False
        self._notices = list(notices)  # reported in the finishing chunk

    @property
    def is_finished(self) -> bool:
        """Whether every requested choice has a finish reason, with no output after it."""
        return (
            bool(self._tail) and not self.missing_choice_count and self._choices.keys() <= self._finish_reasons.keys()
        )

    @property
    def missing_choice_count(self) -> int:
        """The number of requested choices for which the upstream has sent no chunk."""
        return max(self._options.choice_count - len(self._choices) + len(self._empty_indexes), 0)

    @property
    def has_started(self) -> bool:
        return bool(self._choices)

    def add_notices(self, notices: Iterable[Notice]) -> None:
        """Add `notices` to those that the finishing chunk reports."""
        self._notices += notices

    def get_upstream_calls(self) -> list[Call] | None:
        """Return the first choice's complete upstream-parsed calls, or None if the upstream started none."""
        return self._choices[min(self._choices)].get_upstream_calls()

    def feed(self, chunk: Json) -> list[RepairedChunk]:
        choices = filter_objects(chunk.get("choices"))
        usage = chunk.get("usage")
        if not (choices or usage or "id" in chunk or "choices" in chunk):  # such as a ping
            return []
        self.usage = usage if isinstance(usage, dict) else self.usage
        if len(self._metadata) < len(_METADATA_FIELDS):
            self._metadata = {name: chunk[name] for name in _METADATA_FIELDS if chunk.get(name)} | self._metadata
        if len(choices) == 1 and not usage and self._is_mid_stream(choices[0]):
            return [self._repair_chunk(chunk, choices, {})]
        has_output = any(map(_has_output, choices))
        self._ends_with_usage = not has_output and bool(usage or self._ends_with_usage)
        released = []
        if has_output:
            released, self._tail = self._tail, []
        for choice in choices:
            self._empty_indexes.discard(get_choice_index(choice))
            if get_choice_index(choice) not in self._choices:
                (self._tail or released).extend(self._start_skipped_choices(get_choice_index(choice)))
                self._choices[get_choice_index(choice)] = ChoiceRepairer(self._options)
            if reason := choice.get("finish_reason"):
                self._finish_reasons[get_choice_index(choice)] = str(reason)
            elif (
                self._finish_reasons
                and _has_output(choice)
                and _END_BY_FINISH_REASON.get(self._finish_reasons.get(get_choice_index(choice), "")) == "stop"
            ):
                del self._finish_reasons[get_choice_index(choice)]  # the finish reason was premature
        is_last = any(choice.get("finish_reason") for choice in choices) or self._ends_with_usage
        (self._tail if self._tail or is_last else released).append(chunk)
        return self._repair_chunks(released, {})

    def finish(self, *, received_done: bool | None = None) -> list[RepairedChunk]:
        """Flush the stream. `received_done` is whether it ended with `[DONE]`, or None if that is unknown."""
        self._choices = self._choices or {0: ChoiceRepairer(self._options)}
        ends = {index: self._get_end_reason(index, received_done) for index in self._choices}
        finished_indexes = {
            get_choice_index(choice) for choice in _collect_choices(self._tail) if choice.get("finish_reason")
        }
        missing_finishes = [
            {"index": index, "delta": {}, "finish_reason": "none"} for index in ends if index not in finished_indexes
        ]
        synthetic_chunks = [self._metadata | {"choices": [choice]} for choice in missing_finishes]
        # With several choices, the tail may hold the first chunk of one, so it precedes the synthetic chunks.
        split = 0
        if synthetic_chunks and len(ends) > 1:
            split = max((position for position, chunk in enumerate(self._tail, 1) if chunk.get("choices")), default=0)
        chunks = (*self._tail[:split], *synthetic_chunks, *self._tail[split:])
        return self._repair_chunks(chunks, ends)

    def _is_mid_stream(self, choice: Json) -> bool:
        """Return whether `choice` neither starts nor finishes, with nothing buffered. Nearly every chunk is such."""
        is_pending = self._tail or self._finish_reasons or self._empty_indexes
        return not (is_pending or choice.get("finish_reason")) and get_choice_index(choice) in self._choices

    def _start_skipped_choices(self, index: int) -> list[Json]:
        """Return a first chunk for each new choice below `index`. The OpenAI SDK fails on a skipped index."""
        if index >= min(self._options.choice_count, _MAX_CHOICES):
            return []
        skipped_indexes = [lower_index for lower_index in range(index) if lower_index not in self._choices]
        self._empty_indexes.update(skipped_indexes)
        self._choices |= {skipped_index: ChoiceRepairer(self._options) for skipped_index in skipped_indexes}
        return [
            self._metadata | {"choices": [{"index": skipped_index, "delta": {}, "finish_reason": None}]}
            for skipped_index in skipped_indexes
        ]

    @property
    def _is_at_token_limit(self) -> bool:
        limit = self._options.token_limit
        return limit is not None and self.usage.get("completion_tokens") == limit

    def _get_end_reason(self, index: int, received_done: bool | None) -> EndReason:
        if reason := self._finish_reasons.get(index):
            return _END_BY_FINISH_REASON.get(reason.lower(), "abort")
        if self._is_at_token_limit:
            return "length"
        if received_done or self._ends_with_usage:
            return "stop"
        return "abort" if received_done is None else "length"

    def _repair_chunks(self, chunks: Iterable[Json], ends: dict[int, EndReason]) -> list[RepairedChunk]:
        return [self._repair_chunk(chunk, filter_objects(chunk.get("choices")), ends) for chunk in chunks]

    def _repair_chunk(self, chunk: Json, original_choices: list[Json], ends: dict[int, EndReason]) -> RepairedChunk:
        """Repair one chunk. A choice with a finish reason is finished, and removed from `ends`, if it is in `ends`."""
        choices, first_choice_events, is_finishing = [], [], False
        for original in original_choices:
            index, delta = get_choice_index(original), _get_delta(original)
            repairer = self._choices[index]
            events, choice = repairer.parse_delta(delta), original | {"index": index}
            if original.get("finish_reason"):
                choice["finish_reason"] = None
                if index in ends:
                    events += (
                        []
                        if index in self._finish_reasons
                        else [Notice("upstream_fault", "finish_reason", _MISSING_FINISH_REASON_MESSAGE)]
                    )
                    end = ends.pop(index)
                    events += repairer.finish(end, is_at_token_limit=self._is_at_token_limit)
                    if end == "abort" and index not in self._finish_reasons and events[-1] == Finish("stop"):
                        events[-1] = Finish("length")  # unlike a call, text does not show whether it is complete
                    choice["finish_reason"], is_finishing = self._get_finish_reason(index, events), True
            choice["delta"] = repairer.build_delta(delta, events)
            for event in events:
                if type(event) is Notice:
                    self._notices.append(event)
            choices.append(choice)
            if len(self._choices) == 1 or index == min(self._choices):
                first_choice_events += events
        repaired: Json = chunk | {"choices": choices}
        if is_finishing and not ends and self._notices:
            repaired |= _merge_notices(chunk, self._notices)
        return RepairedChunk(repaired, first_choice_events)

    def _get_finish_reason(self, index: int, events: list[Event]) -> str:
        """Return the choice's finish reason. An unrecognized upstream reason, such as `content_filter`, is kept."""
        finish, upstream_reason = events[-1], self._finish_reasons.get(index, "stop")
        assert isinstance(finish, Finish)
        return finish.reason if upstream_reason.lower() in _END_BY_FINISH_REASON else upstream_reason


def _merge_notices(chunk: Json, notices: list[Notice]) -> Json:
    """Append `notices` to those in `chunk`, without duplicates. The upstream may be another tailrace."""
    extension = chunk.get("tailrace")
    upstream_notices = filter_objects(extension.get("notices")) if isinstance(extension, dict) else []
    reported = [(notice.get("kind"), notice.get("raw")) for notice in upstream_notices]
    if merged := build_notices_field(notice for notice in notices if (notice.kind, notice.raw) not in reported):
        merged["tailrace"]["notices"][:0] = upstream_notices
    return merged


def _get_delta(choice: Mapping[str, Any]) -> Json:
    delta = choice.get("delta")
    return delta if isinstance(delta, dict) else {}


def _collect_choices(chunks: Iterable[Json]) -> list[Json]:
    return [choice for chunk in chunks for choice in filter_objects(chunk.get("choices"))]


def _has_output(choice: Mapping[str, Any]) -> bool:
    delta = _get_delta(choice)
    return any(map(delta.get, ("content", "tool_calls", *REASONING_FIELDS)))
