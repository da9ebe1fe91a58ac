"""Template-independent history repairs: invalid arguments, missing results, and call ids in another format."""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NoReturn

from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import Notice
from tailrace.parsing.markers import get_canonical_marker
from tailrace.prompts.conversation import HistoryToolCall, Message
from tailrace.prompts.history_notices import HistoryChanges
from tailrace.prompts.token_escape import ControlTokenEscaper, wrap_trusted

MISSING_RESULT_TEXT = "This call was not run."
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")  # differs on every request
_SHORT_ID_PATTERN = re.compile("[a-zA-Z0-9]{9}")
_MAX_ARGUMENT_DEPTH = 48  # templates render nested values recursively


def drop_billing_line(messages: Iterable[Message], changes: HistoryChanges) -> Iterator[Message]:
    for message in messages:
        if message.role != "system" or not _BILLING_LINE.match(message.content):
            yield message
            continue
        changes.add("billing_line")
        if rest := _BILLING_LINE.sub("", message.content):
            yield replace(message, content=rest)


def escape_message(
    message: Message, escaper: ControlTokenEscaper, dialect: Dialect, notices: list[Notice], changes: HistoryChanges
) -> Message:
    """Return `message` with its control tokens escaped, and with a JSON object as each call's arguments."""
    escape = escaper.escape_value
    calls = message.calls and tuple([_escape_call(call, escaper, notices, changes) for call in message.calls])
    content = escape(message.content)
    if message.role == "assistant" and not message.reasoning:
        # A client may send reasoning back inside the content, where templates look for its markers.
        for start_tag, end_tag in get_reasoning_markers(dialect):
            before, opened, rest = message.content.partition(start_tag)
            if opened and not before.strip():
                reasoning, closed, answer = rest.partition(end_tag)
                content = before + wrap_trusted(opened) + escape(reasoning) + wrap_trusted(closed) + escape(answer)
    reasoning, call_id = message.reasoning and escape(message.reasoning), message.call_id and escape(message.call_id)
    if (content, reasoning, calls, call_id) == (message.content, message.reasoning, message.calls, message.call_id):
        return message
    return replace(message, content=content, reasoning=reasoning, calls=calls, call_id=call_id)


def _escape_call(
    call: HistoryToolCall, escaper: ControlTokenEscaper, notices: list[Notice], changes: HistoryChanges
) -> HistoryToolCall:
    escape = escaper.escape_value
    fields = escape(call.id), escape(call.name), _normalize_arguments(call, escaper, notices, changes)
    return call if fields == (call.id, call.name, call.arguments) else HistoryToolCall(*fields)


def get_reasoning_markers(dialect: Dialect) -> list[tuple[str, str]]:
    """Return the reasoning start and end tags that can occur inside a message, excluding message headers."""
    spans = () if dialect.message_start else dialect.reasoning
    return [(get_canonical_marker(span.opener).strip(), get_canonical_marker(span.closer).strip()) for span in spans]


def pair_results(messages: Sequence[Message], changes: HistoryChanges) -> list[Message]:
    """Put one result after each call, in call order, since many templates match them by position.

    A result that matches no call becomes a user message. The messages of a split assistant turn are merged.
    """
    turns: list[tuple[list[Message], list[Message]]] = [([], [])]  # (assistant messages, following messages)
    for message in messages:
        parts, followers = turns[-1]
        if message.role != "assistant":
            followers.append(message)
        elif parts and not followers:
            parts.append(message)
        else:
            turns.append(([message], []))
    paired: list[Message] = []
    for parts, followers in turns:
        if len(parts) > 1 and _is_split_turn(parts):
            changes.add("messages_merged")
            parts = [merge_messages(*parts)]
        paired += parts
        if parts and followers:
            paired += _take_results(parts[-1].calls, followers, changes)
        for message in followers:
            if message.role == "tool":
                changes.add("stray_result")
            paired.append(convert_result_to_text(message) if message.role == "tool" else message)
    return paired


def normalize_call_ids(
    messages: Sequence[Message], pattern: str, allow_long_ids: bool, changes: HistoryChanges
) -> Iterator[Message]:
    """Give each call a unique id in the model's format, `pattern`. An id never depends on later messages."""
    numbers = count()
    seen: set[str] = set()
    pending_ids: deque[str] = deque()
    keeps_long_ids = allow_long_ids and pattern != "{id}"

    def normalize_call(call: HistoryToolCall) -> HistoryToolCall:
        number = next(numbers)
        if "{id}" not in pattern:
            id = pattern.format(name=call.name, n=number)
        elif call.id and call.id not in seen and (keeps_long_ids or _SHORT_ID_PATTERN.fullmatch(call.id)):
            id = call.id
        else:
            id = hashlib.sha256(f"{number}:{call.id}".encode()).hexdigest()[:9]
        seen.add(id)
        pending_ids.append(id)
        if id == call.id:
            return call
        changes.add("call_ids")
        return HistoryToolCall(id, call.name, call.arguments)

    for message in messages:
        if message.role == "tool":
            id = pending_ids.popleft()
            yield message if id == message.call_id else replace(message, call_id=id)
        else:
            calls = tuple(map(normalize_call, message.calls))
            yield message if calls == message.calls else replace(message, calls=calls)


def merge_messages(*messages: Message) -> Message:
    """Merge `messages` into one. Pass all of them at once: merging pairwise takes quadratic time."""
    if len(messages) == 1:
        return messages[0]
    return replace(
        messages[0],
        content=join_paragraphs(*(message.content for message in messages)),
        reasoning=join_paragraphs(*(message.reasoning for message in messages)),
        calls=tuple(call for message in messages for call in message.calls),
        images=tuple(image for message in messages for image in message.images),
        cache_control=next(filter(None, (message.cache_control for message in reversed(messages))), None),
    )


def add_to_system(messages: Sequence[Message], text: str) -> list[Message]:
    first, *rest = messages
    if first.role == "system":
        return [replace(first, content=join_paragraphs(first.content, text)), *rest]
    return [Message("system", text), *messages]


def append_system_to_results(messages: Iterable[Message], changes: HistoryChanges) -> list[Message]:
    """Append each system message that follows a tool result to that result."""
    groups: list[list[Message]] = []
    for message in messages:
        if message.role == "system" and groups and groups[-1][0].role == "tool":
            changes.add("system_in_result")
            groups[-1].append(replace(message, content=message.content and f"System message:\n{message.content}"))
        else:
            groups.append([message])
    return [merge_messages(*group) for group in groups]


def join_paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def convert_result_to_text(result: Message) -> Message:
    return Message("user", f"Tool result:\n{result.content}", images=result.images)


def _is_split_turn(parts: Sequence[Message]) -> bool:
    """Return whether consecutive assistant messages are the reasoning, text and calls of one turn.

    An end token between them would show the model announcing a call, or reasoning, and then stopping.
    """
    return any(part.calls for part in parts) or all(part.reasoning and not part.content for part in parts[:-1])


def _take_results(calls: Sequence[HistoryToolCall], followers: list[Message], changes: HistoryChanges) -> list[Message]:
    """Remove and return each call's result from `followers`: the one with its id, else the next unmatched one."""
    remaining = dict(enumerate(followers))
    indices_by_id: defaultdict[str, deque[int]] = defaultdict(deque)
    for index, message in remaining.items():
        if message.role == "tool":
            indices_by_id[message.call_id].append(index)
    by_id = [remaining.pop(indices_by_id[call.id].popleft()) if indices_by_id.get(call.id) else None for call in calls]
    unmatched = (remaining.pop(index) for index, message in list(remaining.items()) if message.role == "tool")
    results = [result or next(unmatched, None) for result in by_id]
    matched = [result for result in results if result]
    if len(matched) < len(calls):
        changes.add("missing_result")
    ids = [(call.id, result.call_id) for call, result in zip(calls, results, strict=True) if result]
    if any(call_id and result_id and call_id != result_id for call_id, result_id in ids):
        changes.add("result_reassigned")
    if matched != followers[: len(matched)]:
        changes.add("results_moved")
    followers[:] = remaining.values()
    return [result or Message("tool", MISSING_RESULT_TEXT) for result in results]


def _normalize_arguments(
    call: HistoryToolCall, escaper: ControlTokenEscaper, notices: list[Notice], changes: HistoryChanges
) -> str:
    text = call.arguments.strip() or "{}"
    try:
        value = _STRICT_DECODER.decode(text)
        if isinstance(value, str):  # double-encoded JSON
            value = _STRICT_DECODER.decode(text := value)
            changes.add("arguments_decoded")
    except (ValueError, RecursionError):
        value = None
    may_be_too_deep = text.count("{") + text.count("[") > _MAX_ARGUMENT_DEPTH
    if not isinstance(value, dict) or (may_be_too_deep and _exceeds_depth(value, _MAX_ARGUMENT_DEPTH)):
        notices.append(Notice("history_arguments_dropped", call.arguments))
        return "{}"
    # Without a backslash, every string in `value` is a substring of `text`.
    if escaper.escape_value(text) == text and ("\\" not in text or escaper.escape_value(value) == value):
        return text
    return json.dumps(escaper.escape_value(value), ensure_ascii=False)


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_STRICT_DECODER = json.JSONDecoder(parse_constant=_reject_constant)


def _exceeds_depth(value: Any, max_depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return max_depth == 0 or any(_exceeds_depth(item, max_depth - 1) for item in items)
