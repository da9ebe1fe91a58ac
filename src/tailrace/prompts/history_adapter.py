"""Adapts a history so that a specific template renders all of it. A history that already renders fully is unchanged.

Clients send histories that many templates reject, or render with parts silently missing. `TemplateCapabilities` says
which. Seven passes run in order, and each changes only what a missing capability requires:

1. A system message after a result is appended to it, if a separate message would alter the tool loop before it.
2. If the template would add no generation prompt after the last message, the end of the history is changed so it does.
3. A system message that the template would reject or drop is merged with the previous one, or becomes a user message.
4. Parallel calls are split into one turn per call, each followed by its result.
5. Text content in a message with calls is moved to where it will be rendered.
6. Calls and results that would be omitted are serialized as text, in the model's dialect.
7. Consecutive messages with the same role are merged, and a filler message is inserted where the template needs one.

For a template that renders one call per turn, and requires an assistant message before the next user message:

    input     user, assistant (calls A and B), result A, result B, user
    output    user, assistant (call A), result A, assistant (call B), result B, assistant ("OK."), user

Template-independent errors are repaired first, in `history_repair.py`. `history_notices.py` reports each change.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from tailrace.dialects.writer import write_calls
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.parser import DialectParser
from tailrace.parsing.reply import Call, Reply
from tailrace.prompts.conversation import Message
from tailrace.prompts.history_notices import HistoryChanges
from tailrace.prompts.history_repair import (
    MISSING_RESULT_TEXT,
    append_system_to_results,
    convert_result_to_text,
    join_paragraphs,
    merge_messages,
    normalize_call_ids,
    pair_results,
)
from tailrace.prompts.token_escape import wrap_trusted, wrap_untrusted, wrap_untrusted_strings
from tailrace.templates.capabilities import TemplateCapabilities
from tailrace.templates.probes import PROBE_TOOLS, TemplateProber, build_probe_messages
from tailrace.templates.template import ChatTemplate

USER_FILLER = Message("user", "Continue.")
ASSISTANT_FILLER = Message("assistant", "OK.")
_BLANK_RESULT = "(no output)"


class HistoryAdapter:
    def __init__(self, template: ChatTemplate, capabilities: TemplateCapabilities, dialect: Dialect) -> None:
        self._capabilities = capabilities
        self._dialect = dialect
        prober = TemplateProber(template, capabilities.message_format, PROBE_TOOLS if capabilities.tools else ())
        self._can_inline_calls = self._supports_inline_calls(prober)
        self._system_alters_tool_loop = _system_alters_tool_loop(prober, capabilities)

    def adapt_messages(
        self, messages: Sequence[Message], changes: HistoryChanges, *, add_generation_prompt: bool = True
    ) -> list[dict[str, Any]]:
        """Return the adapted messages in Chat Completions form, ready for the template's `MessageFormat`."""
        adapted = pair_results(messages, changes)
        if self._system_alters_tool_loop:
            adapted = append_system_to_results(adapted, changes)
        if add_generation_prompt:
            adapted = self._ensure_generation_prompt(adapted, changes)
        reported_changes = changes if self._capabilities.call_ids else set()
        adapted = list(
            normalize_call_ids(adapted, self._dialect.call_id, self._capabilities.long_call_ids, reported_changes)
        )
        adapted = list(split_parallel_calls(self._adapt_system_messages(adapted, changes), self._capabilities, changes))
        for rearrange in (self._preserve_text_content, self._preserve_calls, self._alternate_roles):
            adapted = list(rearrange(adapted, changes))
        return [self._convert_to_dict(message, changes) for message in adapted]

    def _ensure_generation_prompt(self, messages: list[Message], changes: HistoryChanges) -> list[Message]:
        capabilities = self._capabilities
        *earlier, last = messages
        if last.calls and not capabilities.prompts_after_calls:
            changes.add("missing_result")
            return messages + [Message("tool", MISSING_RESULT_TEXT)] * len(last.calls)
        if last.role == "assistant" and not last.calls and not capabilities.prompts_after_text:
            changes.add("user_turn_added")
            return [*messages, USER_FILLER]
        if last.role == "system" and not capabilities.prompts_after_system:
            changes.add("system_as_user")
            return [*earlier, replace(last, role="user")]
        return messages

    def _adapt_system_messages(self, messages: Sequence[Message], changes: HistoryChanges) -> list[Message]:
        """Merge or convert unsupported system messages. A late one is never moved, to preserve cached prefixes."""
        capabilities = self._capabilities
        has_user = any(message.role == "user" for message in messages)
        renders_system = capabilities.system and (has_user or capabilities.system_alone)
        renders_system &= capabilities.system_in_tool_loop or messages[-1].role != "tool"
        if renders_system and capabilities.late_system:
            return list(messages)
        leading = list(takewhile(lambda message: message.role == "system", messages)) if renders_system else []
        rest = [
            replace(message, role="user") if message.role == "system" else message
            for message in messages[len(leading) :]
        ]
        if len(leading) > 1:
            changes.add("messages_merged")
        if rest != messages[len(leading) :]:
            changes.add("system_as_user")
        return [merge_messages(*leading), *rest] if leading else rest

    def _preserve_text_content(self, messages: Sequence[Message], changes: HistoryChanges) -> list[Message]:
        """Move text content that the template would drop from a message with calls, or render after their results.

        A separate message is best if the template joins it to the next. Otherwise that is the last resort, since it
        shows the model announcing a call and then stopping.
        """
        capabilities = self._capabilities
        current_turn_start = _find_last_index(messages, lambda message: message.role != "tool" and not message.calls)
        drops_text = capabilities.calls and not capabilities.text_beside_calls
        adapted: list[Message] = []
        for index, message in enumerate(messages):
            loses_text = drops_text and message.calls and message.content
            renders_reasoning = capabilities.old_reasoning or (
                capabilities.reasoning_beside_calls and index > current_turn_start
            )
            if not loses_text:
                adapted.append(message)
            elif capabilities.joins_text_to_calls:
                adapted += [replace(message, calls=()), Message("assistant", calls=message.calls)]
            elif self._can_inline_calls:
                changes.add("calls_as_text")
                adapted.append(self._inline_calls(message))
            elif renders_reasoning:
                changes.add("prose_moved")
                adapted.append(
                    replace(message, content="", reasoning=join_paragraphs(message.reasoning, message.content))
                )
            else:
                changes.add("prose_moved")
                adapted.append(Message("assistant", message.content))
                if not capabilities.text_before_calls:
                    changes.add("user_turn_added")
                    adapted.append(USER_FILLER)
                adapted.append(replace(message, content=""))
        return adapted

    def _preserve_calls(self, messages: Sequence[Message], changes: HistoryChanges) -> Iterator[Message]:
        """Serialize as text the calls and results that the template would omit."""
        capabilities = self._capabilities
        last_user_index = _find_last_index(messages, lambda message: message.role == "user")
        for index, message in enumerate(messages):
            as_text = not capabilities.calls or (index < last_user_index and not capabilities.old_calls)
            renders_result = capabilities.results_after_text if as_text else capabilities.results
            if message.calls and as_text:
                changes.add("calls_as_text")
                yield self._inline_calls(message)
            elif message.role == "tool" and not renders_result:
                changes.add("results_as_text")
                yield convert_result_to_text(message)
            elif message.role == "tool" and not message.content.strip() and not capabilities.blank_results:
                changes.add("blank_result")
                yield replace(message, content=_BLANK_RESULT)
            else:
                yield message

    def _alternate_roles(self, messages: Sequence[Message], changes: HistoryChanges) -> list[Message]:
        capabilities = self._capabilities
        has_user = any(message.role == "user" for message in messages)
        needs_user_first = not capabilities.assistant_first or not (has_user or capabilities.system_alone)
        groups: list[list[Message]] = []  # the messages to merge into each turn
        for message in messages:
            previous_role = groups[-1][-1].role if groups else "system"
            is_blank_answer = message.role == "assistant" and not message.calls and not message.content.strip()
            if is_blank_answer and not capabilities.blank_answers:
                changes.add("answer_added")
                message = replace(message, content=ASSISTANT_FILLER.content)
            repeats_role = message.role == previous_role and previous_role in ("user", "assistant")
            if repeats_role and not capabilities.repeated_roles:
                if not groups[-1][-1].calls:
                    changes.add("messages_merged")
                    groups[-1].append(message)
                    continue
            elif (previous_role, message.role) == ("tool", "user") and not capabilities.user_after_results:
                changes.add("answer_added")
                groups.append([ASSISTANT_FILLER])
            elif message.role == "assistant" and needs_user_first:
                changes.add("user_turn_added")
                groups.append([USER_FILLER])
            groups.append([message])
            needs_user_first &= message.role == "system"
        turns = [merge_messages(*group) for group in groups]
        if not turns[0].content and not capabilities.blank_first:
            changes.add("blank_message")
            turns[0] = replace(turns[0], content=" ")
        return turns

    def _inline_calls(self, message: Message) -> Message:
        serialized = serialize_history_calls(self._dialect, [Call(call.name, call.arguments) for call in message.calls])
        return replace(message, content=f"{message.content}\n{serialized}" if message.content else serialized, calls=())

    def _supports_inline_calls(self, prober: TemplateProber) -> bool:
        """Return whether calls serialized after text content render like native calls, and parse as calls."""
        capabilities = self._capabilities
        can_write_calls = capabilities.calls and capabilities.results_after_text and self._dialect.calls
        if capabilities.text_beside_calls or not can_write_calls:
            return False
        user, turn, result = build_probe_messages("user call result")
        function = turn["tool_calls"][0]["function"]
        serialized = write_calls(self._dialect, [Call(function["name"], json.dumps(function["arguments"]))])
        native = prober.render([user, turn, result])
        as_text = prober.render([user, {"role": "assistant", "content": serialized}, result])
        if "".join(native.split()) != "".join(as_text.split()):
            return False
        parser = DialectParser(self._dialect, PROBE_TOOLS)
        return bool(Reply.from_events(parser.feed(f"Prose.\n{serialized}") + parser.finish("stop")).calls)

    def _convert_to_dict(self, message: Message, changes: HistoryChanges) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.role == "tool":
            fields["tool_call_id"] = message.call_id
        if message.reasoning:
            fields["reasoning_content"] = message.reasoning
        for call in message.calls:
            function = {"name": call.name, "arguments": self._format_arguments(call.arguments, changes)}
            fields.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return fields

    def _format_arguments(self, text: str, changes: HistoryChanges) -> Any:
        if self._capabilities.message_format.arguments_as_text:
            return text
        arguments = json.loads(text)
        if (quote := self._capabilities.unescaped_quote) is None:
            return arguments
        escaped = {key: _escape_string(value, quote) for key, value in arguments.items()}
        if escaped != arguments:
            changes.add("arguments_escaped")
        return escaped


def split_parallel_calls(
    messages: Iterable[Message], capabilities: TemplateCapabilities, changes: HistoryChanges
) -> Iterator[Message]:
    """Yield one turn per call, each followed by its result, if the template does not support parallel calls."""
    renders_one_call = capabilities.calls and not capabilities.parallel_calls
    pending: deque[Message] = deque()
    for message in messages:
        if len(message.calls) > 1 and renders_one_call:
            changes.add("calls_split")
            pending = deque(Message("assistant", calls=(call,)) for call in message.calls[1:])
            yield replace(message, calls=message.calls[:1])
        else:
            yield message
            if pending:
                yield pending.popleft()
    yield from pending


def serialize_history_calls(dialect: Dialect, calls: Sequence[Call]) -> str:
    """Serialize `calls` in `dialect`, or as plain JSON if it has no call format."""
    if dialect.calls:
        return wrap_trusted(
            write_calls(
                dialect, [Call(wrap_untrusted(call.name), wrap_untrusted_strings(call.arguments)) for call in calls]
            )
        )
    return "\n".join(f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}' for call in calls)


def _system_alters_tool_loop(prober: TemplateProber, capabilities: TemplateCapabilities) -> bool:
    """Return whether a system message after a result, in the role that it would get, changes the text before it.

    Many templates drop the reasoning, or move the tools, at a user message. Either invalidates the prefix cache.
    """
    script, variables = "user thought+call result", capabilities.reasoning_controls.enable_variables
    prefix, result, _ = prober.render(script, variables).partition("proberesult2")
    roles = ["system"] if capabilities.late_system else []
    if not (capabilities.late_system and capabilities.prompts_after_system):
        roles.append("user")
    return bool(result) and not all(prober.render(f"{script} {role}", variables).startswith(prefix) for role in roles)


def _find_last_index(messages: Sequence[Message], predicate: Callable[[Message], bool]) -> int:
    return max((index for index, message in enumerate(messages) if predicate(message)), default=-1)


def _escape_string(value: object, quote: str) -> object:
    """Escape a string `value` that would terminate early or change meaning inside a literal delimited by `quote`."""
    if not isinstance(value, str) or not any(character in value for character in (quote or "'\",()\n") + "\\"):
        return value
    if not quote:  # the template adds no quotes, so the value must include them
        return json.dumps(value, ensure_ascii=False)
    return value.translate(str.maketrans({"\\": "\\\\", quote: f"\\{quote}", "\n": "\\n", "\r": "\\r"}))
