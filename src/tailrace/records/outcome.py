"""Summarizes a reply in a sentence or two: the inspector's heading, and the `Outcome` line of `tailrace replay`.

The summary does not depend on how the calls were sent. A truncated call is a `cut` call if it was streamed, a notice
if it was buffered, and both if a placeholder replaced it. All three have the same summary.
"""

import re
from typing import Literal

from msgspec import Struct

from tailrace.backends.recovery.policy import PLACEHOLDER_ERROR_KEY
from tailrace.dialect_detection.output_matcher import ends_in_call_header
from tailrace.parsing.events import EndReason
from tailrace.records.replay import get_end_reason
from tailrace.records.schema import (
    Record,
    RecordedChoice,
    RecordedContent,
    RecordedNotice,
    RecordedReasoning,
    RecordedReply,
    RecordedToolCall,
)

_STATUS_DESCRIPTIONS = {"complete": "is complete", "cut": "was truncated", "invalid": "cannot be parsed"}
_PARTIAL_HEADER_PATTERN = re.compile(r"\s*\S{0,128}\s*")
_MAX_LISTED_CALLS = 3
_MAX_NAME_LENGTH = 64


class Outcome(Struct):
    level: Literal["good", "mild", "doubt", "bad"]
    message: str


def summarize_reply(reply: RecordedReply, end: EndReason | None) -> Outcome:
    """Summarize `reply`. `end` is None while the model is still generating it."""
    calls = sorted(_list_call_statuses(reply), key=lambda call: call[1] == "complete")
    descriptions = _STATUS_DESCRIPTIONS if end else _STATUS_DESCRIPTIONS | {"cut": "is being written"}
    sentences = [
        f"{f'The call to {name[:_MAX_NAME_LENGTH]}' if name else 'A call'} {descriptions[status]}."
        for name, status in calls[:_MAX_LISTED_CALLS]
    ]
    if len(calls) > _MAX_LISTED_CALLS:
        sentences.append(f"There are {len(calls)} calls in all.")
    if end is None:
        return Outcome("mild", " ".join(sentences) or "The reply is being written.")
    if any(status != "complete" for _, status in calls):
        return Outcome("bad", " ".join(sentences))
    if end == "length" and (description := describe_token_limit(reply)):
        return Outcome("doubt", " ".join([*sentences, description]))
    return Outcome("good", " ".join(sentences)) if calls else Outcome("mild", "The reply has no tool call.")


def summarize_choice(record: Record, choice: RecordedChoice | None) -> Outcome:
    """Summarize what the client got for `choice`, which is None if `record` has no output."""
    attempt_count = len(choice.attempts) if choice else 0
    if record.error:
        return Outcome("bad", f"The request failed{f' after {attempt_count} attempts' * (attempt_count > 1)}.")
    if choice is None:
        return Outcome("mild", "The record has no reply.")
    outcome = summarize_reply(choice.reply, get_end_reason(choice.attempts[-1] if choice.attempts else choice))
    if attempt_count > 1:
        outcome.message += f" It took {attempt_count} attempts."
    if outcome.level != "bad" and any(notice.kind == "not_recovered" for notice in choice.reply.notices):
        return Outcome("doubt", f"{outcome.message} A failure was not corrected.")
    return outcome


def describe_token_limit(reply: RecordedReply) -> str:
    """Say where the token limit ended `reply`. Returns "" if it ended after a call, so that nothing was lost."""
    if any(notice.kind == "cut_call" for notice in reply.notices):
        return "The token limit ended the reply inside a call."
    last_part = reply.parts[-1] if reply.parts else None
    if isinstance(last_part, RecordedContent) and (
        find_truncated_header_notice(reply) or ends_in_call_header(last_part.text)
    ):
        return "The token limit ended the reply inside a call's name."
    if isinstance(last_part, RecordedReasoning):
        return "The token limit ended the reply inside its reasoning."
    return "" if isinstance(last_part, RecordedToolCall) else "The token limit ended the reply."


def find_truncated_header_notice(reply: RecordedReply) -> RecordedNotice | None:
    """Return the notice about a rejected call, if `reply` ends within that call's name."""
    if not (reply.notices and reply.parts and isinstance(last_part := reply.parts[-1], RecordedContent)):
        return None
    notice = next((notice for notice in reversed(reply.notices) if notice.kind == "not_a_call" and notice.raw), None)
    _, header, rest = last_part.text.rpartition(notice.raw) if notice else ("", "", "")
    return notice if header and _PARTIAL_HEADER_PATTERN.fullmatch(rest) else None


def _get_call_status(call: RecordedToolCall) -> str:
    """Return the status of the model's call. The placeholder for an invalid call is itself complete."""
    is_placeholder = call.arguments.startswith(f'{{"{PLACEHOLDER_ERROR_KEY}"')
    return "invalid" if is_placeholder and call.status == "complete" else call.status


def _list_call_statuses(reply: RecordedReply) -> list[tuple[str, str]]:
    """Return the name and status of each call that the model wrote, including one that was buffered and not sent."""
    calls = [(part.name, _get_call_status(part)) for part in reply.parts if isinstance(part, RecordedToolCall)]
    for kind, status in (("cut_call", "cut"), ("invalid_call", "invalid")):
        if all(status != call_status for _, call_status in calls):
            calls += [(notice.tool_name, status) for notice in reply.notices if notice.kind == kind]
    return calls
