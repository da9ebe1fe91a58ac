"""Finds, without a tokenizer, the token limits that truncate each part of a call, and validates those replies."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tailrace.check.faults import Fault
from tailrace.check.probe_session import CheckSession, InconclusiveError
from tailrace.check.probe_types import ProbeReply, ProbeRequest, format_excerpt
from tailrace.check.validators import FaultIterator, summarize_reply

Region = Literal["reasoning", "name", "arguments", "after"]

_MAX_LIMITS_PER_REGION = 16  # per region
_NAME_END_FRACTION = 0.35  # as a fraction of a call's tokens, in common dialects


@dataclass(frozen=True, slots=True)
class TokenBoundaries:
    """The untruncated reply, and the smallest token limit at which each of its parts is complete."""

    untruncated: ProbeReply
    text_end: int  # the reasoning, and any text before the call
    name_end: int
    arguments_end: int

    def get_token_limits(self, region: Region, *, quick: bool) -> list[int]:
        span = self.arguments_end - self.text_end
        end = max(self.untruncated.token_count, self.arguments_end + 1)
        all_limits, key_limits = {
            # The first token, and the first after the text, may each be a partial marker.
            "reasoning": (range(1, self.text_end + 1), (1, self.text_end // 2, self.text_end)),
            "name": (range(self.text_end + 1, self.name_end), (self.text_end + 1, self.name_end - 2)),
            "arguments": (range(self.name_end, self.arguments_end), (self.arguments_end - max(2, span // 6),)),
            "after": (range(self.arguments_end, end), (self.arguments_end, end - 1)),
        }[region]
        max_count = 4 if region == "reasoning" else _MAX_LIMITS_PER_REGION
        sampled_limits = () if quick else (*all_limits[:: len(all_limits) // max_count + 1], *all_limits[-1:])
        return sorted({limit for limit in (*key_limits, *sampled_limits) if limit in all_limits}) or list(
            all_limits[:1]
        )

    def validate_reply(self, request: ProbeRequest, reply: ProbeReply) -> FaultIterator:
        calls_excerpt = repr(format_excerpt(summarize_reply(reply)["calls"]))
        is_finished = reply.finish_reason not in ("length", "")
        if request.max_tokens >= self.text_end and not _has_leading_text(reply, self.untruncated):
            yield (
                Fault.PROSE_LOST,
                f"{format_excerpt(reply.content)!r} for {format_excerpt(self.untruncated.content)!r}",
            )
        if _has_same_call(reply, self.untruncated):
            if (
                is_finished and request.max_tokens < self.untruncated.token_count - 1
            ):  # the last token only ends the turn
                yield Fault.FINISHED_AT_LIMIT, f"the finish is {reply.finish_reason}"
        elif reply.calls and (is_finished or reply.calls[0].parsed_arguments is not None):
            yield Fault.CUT_AS_COMPLETE, f"the call is {calls_excerpt}, and the finish is {reply.finish_reason}"
        elif is_finished:
            yield Fault.CUT_UNREPORTED, f"the finish is {reply.finish_reason}"
        elif reply.calls:
            yield Fault.CUT_CALL_SHOWN, calls_excerpt
        elif request.max_tokens >= self.name_end and reply.content.strip() == self.untruncated.content.strip():
            yield Fault.CUT_CALL_WITHHELD, "no call, and none of its text"


def find_token_boundaries(session: CheckSession, request: ProbeRequest, untruncated: ProbeReply) -> TokenBoundaries:
    """Find the boundaries by bisection on the streamed reply, which is monotonic: a stream cannot retract output."""

    def find_smallest_limit(start: int, end: int, predicate: Callable[[ProbeReply], bool]) -> int:
        return start + bisect_left(
            range(start, end), True, key=lambda limit: predicate(session.stream_truncated(request, limit))
        )

    if _has_same_call(session.stream_truncated(request, 1), untruncated):
        raise InconclusiveError("the server ignores the token limit")
    end = untruncated.token_count or request.max_tokens
    text_end = (
        find_smallest_limit(1, end, lambda reply: _has_leading_text(reply, untruncated))
        if (untruncated.reasoning + untruncated.content).strip()
        else 0
    )
    arguments_end = find_smallest_limit(text_end + 1, end, lambda reply: _has_same_call(reply, untruncated))
    if session.stream_truncated(request, max(1, arguments_end - 1)).calls:
        name_end = find_smallest_limit(text_end + 1, arguments_end - 1, lambda reply: bool(reply.calls))
    else:  # the server buffers a call until it is complete
        name_end = text_end + round((arguments_end - text_end) * _NAME_END_FRACTION) + 1
    return TokenBoundaries(untruncated, text_end, name_end, arguments_end)


def _has_leading_text(reply: ProbeReply, untruncated: ProbeReply) -> bool:
    return untruncated.reasoning.strip() in reply.reasoning and untruncated.content.strip() in reply.content


def _has_same_call(reply: ProbeReply, untruncated: ProbeReply) -> bool:
    return bool(reply.calls) and reply.calls[0].canonical_form == untruncated.calls[0].canonical_form
