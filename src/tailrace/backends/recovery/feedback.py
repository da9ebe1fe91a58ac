"""Builds the request that shows the model its failed attempt, and tells it of the error.

The error is a tool result if the failed call can be written in a history, since models are trained to react to those.
Otherwise the attempt is quoted as the assistant's text, and the error is a user message.

A user message also follows a tool result. Without it, a small model apologizes and asks the user, which ends the turn.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tailrace.backends.recovery.policy import Failure
from tailrace.backends.recovery.turn import Turn
from tailrace.backends.request import Request
from tailrace.dialects.writer import generate_call_id
from tailrace.parsing.reply import Call
from tailrace.prompts.conversation import HistoryToolCall, Message

_MAX_LISTED_TOOLS = 64
_ACCEPTED_RESULT = "The call was accepted, and its result will follow. Do not repeat it."
_TRY_AGAIN = "Correct the call and try again."
_ANSWER_NOW = "Do not think further. Give your answer now, or call a tool if you need one."


def build_feedback_requests(
    request: Request, turn: Turn, failure: Failure, text: str, calls: Sequence[Call]
) -> Iterator[Request]:
    """Yield `request` followed by an attempt's `text` and valid `calls`, its `failure`, and the error.

    A second request, if there is one, is for a provider that rejects a user message directly after a tool result.
    """
    history, error = request.conversation.messages, _describe_failure(failure, turn)
    if request.conversation.continue_final_message:
        history, text = history[:-1], history[-1].content + text
    results = [(call, _ACCEPTED_RESULT) for call in calls]
    is_tool_result = failure.call is not None and failure.call.status == "complete"
    if failure.call and is_tool_result:
        results.append((failure.call, error))
    earlier_count = sum(len(message.calls) for message in history)
    history_calls = tuple(
        HistoryToolCall(generate_call_id(turn.dialect, call.name, index, call.id), call.name, call.arguments)
        for index, (call, _) in enumerate(results, earlier_count)
    )
    messages = [Message("assistant", text, calls=history_calls)] if results else []
    messages += [
        Message("tool", result, call_id=call.id) for call, (_, result) in zip(history_calls, results, strict=True)
    ]
    if is_tool_result:
        yield _append_messages(request, history, [*messages, Message("user", _TRY_AGAIN)])
    else:
        if quoted_text := "\n".join(filter(None, ("" if results else text.strip(), failure.text))):
            messages.append(Message("assistant", quoted_text))
        messages.append(Message("user", error))
    yield _append_messages(request, history, messages)


def _append_messages(request: Request, history: Sequence[Message], messages: Sequence[Message]) -> Request:
    if request.chat_body:
        chat_messages = [*request.chat_body["messages"], *map(_convert_to_chat_message, messages)]
        return replace(request, chat_body={**request.chat_body, "messages": chat_messages})
    conversation = replace(request.conversation, messages=(*history, *messages), continue_final_message=False)
    return replace(request, conversation=conversation)


def _convert_to_chat_message(message: Message) -> dict[str, object]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.calls
    ]
    optional_fields = {"tool_calls": calls, "tool_call_id": message.call_id}
    return {"role": message.role, "content": message.content} | {
        name: value for name, value in optional_fields.items() if value
    }


def _describe_failure(failure: Failure, turn: Turn) -> str:
    name = failure.call.name if failure.call else "the tool"
    allowed_names = turn.request.tool_choice.allowed or tuple(turn.schemas)
    tool_list = f" The available tools are: {', '.join(allowed_names)}." * (0 < len(allowed_names) <= _MAX_LISTED_TOOLS)
    match failure.kind:
        case "schema_violation":
            error = f"Error: invalid arguments. {failure.detail}"
        case "unknown_tool":
            error = f"Error: there is no tool named {name}.{tool_list} Call one of them, or answer if none fits."
        case "invalid_call":
            error = f"Error: the call was not run. {failure.detail} Call {name} again now, in the exact format."
        case "ambiguous_call":
            error = (
                "Error: the call was not run, because a value contains the tags of the tool call format. "
                "Make the call again in a way that does not write those tags literally."
            )
        case "unnamed_call":
            error = f"Error: the tool call is malformed.{tool_list} Write it again in the exact format."
        case "invalid_output":
            error = f"Error: {failure.detail}. Reply again, and correct this."
        case "empty_reply":
            error = "Your reply was empty. Give your answer now, or call a tool if you need one."
        case _:
            error = f"You have not answered yet. {_ANSWER_NOW}"
    return error + " The calls after it were not run either, so repeat them." * bool(failure.later_tool_names)
