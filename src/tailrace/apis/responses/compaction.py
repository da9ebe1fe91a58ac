"""Compaction: the model summarizes a history, and a `compaction` item carries the summary in place of that history.

The item contains the summary itself, so it needs no store and works on any tailrace server. A client may resend the
items that it replaces, so the reader omits them:

    sent       developer  user1  assistant1  user2  compaction  assistant2  user3
    rendered   developer                     user2  (summary)   assistant2  user3

Instructions and settings always remain. So do the user messages that directly precede the item, since a client that
prunes its own history, as codex does, keeps them deliberately.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tailrace.apis.writer_utils import JsonObject, decode_reasoning, encode_reasoning, generate_random_id
from tailrace.backends.protocol import SupportsGenerate
from tailrace.backends.request import Request
from tailrace.errors import EngineError, RequestError
from tailrace.parsing.events import Event, Finish, Text
from tailrace.parsing.tools import ToolChoice
from tailrace.prompts.conversation import Message

_SUMMARY_INSTRUCTION = (
    "Write a concise summary of the conversation so far. It will replace the conversation, so include all that is "
    "needed to continue: the user's requests and constraints, decisions, facts and tool results, exact names, paths "
    "and values, and the work that remains. Reply with only the summary."
)
_SUMMARY_HEADING = "The conversation so far was replaced by this summary. Continue from where it ends."
_SETTING_TYPES = ("additional_tools", "configuration_update")


def build_summary_request(request: Request) -> Request:
    """Return the request that asks the model to summarize the conversation of `request`, as plain text."""
    messages = (*request.conversation.messages, Message("user", _SUMMARY_INSTRUCTION))
    return replace(
        request,
        conversation=replace(request.conversation, messages=messages, tools=(), continue_final_message=False),
        max_tokens=None,
        tool_choice=ToolChoice("none"),
        strict_tools=frozenset(),
        answer_schema=None,
        answer_text=None,
        wants_ids=False,
        logprobs=None,
    )


def build_compaction_item(events: Sequence[Event]) -> JsonObject:
    """Return the item for a summary request's events. A truncated or empty summary would lose history, so it raises."""
    summary = "".join(event.text for event in events if isinstance(event, Text)).strip()
    if isinstance(events[-1], Finish) and events[-1].reason == "length":
        message = "input: the summary did not fit in the remaining context, so compact a shorter history"
        raise RequestError(message, param="input", code="context_length_exceeded")
    if not summary:
        raise EngineError("the model wrote an empty summary, so the history was not compacted")
    return {"type": "compaction", "id": f"cmp_{generate_random_id(24)}", "encrypted_content": encode_reasoning(summary)}


async def generate_compaction_item(backend: SupportsGenerate, request: Request) -> JsonObject:
    async with backend.generate(build_summary_request(request)) as generation:
        return build_compaction_item([event async for events in generation for event in events])


def read_compaction_item(item: JsonObject, path: str) -> Message:
    content = item.get("encrypted_content")
    if not (isinstance(content, str) and (summary := decode_reasoning(content))):
        message = (
            "tailrace did not create this compaction item and cannot read it, so send the history that it replaced"
        )
        raise RequestError(f"{path}.encrypted_content: {message}", param=f"{path}.encrypted_content")
    return Message("user", f"{_SUMMARY_HEADING}\n\n{summary}")


def count_compacted_items(items: Sequence[JsonObject]) -> int:
    """Return the length of the prefix of `items` that the last compaction item replaces, or 0 if there is none."""
    item_types = [item.get("type") for item in items]
    if "compaction" not in item_types:
        return 0
    count = len(items) - 1 - item_types[::-1].index("compaction")
    while count and (_is_client_item(items[count - 1]) or item_types[count - 1] == "compaction_trigger"):
        count -= 1
    return count


def is_instruction(item: JsonObject) -> bool:
    return item.get("role") in ("system", "developer") or item.get("type") in _SETTING_TYPES


def select_retained_items(items: Iterable[JsonObject], *, keeps_user_messages: bool) -> list[JsonObject]:
    """Return the items that remain beside a summary of `items`. The tools that a search loaded remain defined."""
    is_retained = _is_client_item if keeps_user_messages else is_instruction
    return [
        item if is_retained(item) else {"type": "additional_tools", "role": "developer", "tools": item.get("tools")}
        for item in items
        if is_retained(item) or item.get("type") == "tool_search_output"
    ]


def _is_client_item(item: JsonObject) -> bool:
    return item.get("role") == "user" or is_instruction(item)
