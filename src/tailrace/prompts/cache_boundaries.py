"""Finds the token offsets at which later prompts will diverge, where a KV cache that cannot be trimmed must be saved.

Templates rewrite earlier turns: most drop old reasoning after the next user message, and some move the tools. So each
possible continuation of the conversation is rendered and compared with the prompt.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from operator import eq

from tailrace.errors import TemplateError
from tailrace.prompts.conversation import Conversation, HistoryToolCall, Message
from tailrace.prompts.renderer import PromptRenderer

_DIVERGENT_TEXT = "\N{SECTION SIGN}"  # unlikely to share a prefix with real text


def find_cache_boundaries(
    renderer: PromptRenderer, conversation: Conversation, prompt_ids: Sequence[int], cache_salt: str = ""
) -> set[int]:
    """Return the lengths, in tokens, of the prefixes that later prompts are likely to share."""
    boundaries = set()
    for messages in _iter_continuations(conversation):
        with suppress(TemplateError):
            next_prompt = renderer.render(
                replace(conversation, messages=messages, continue_final_message=False), None, cache_salt
            )
            shared_length = sum(takewhile(bool, map(eq, prompt_ids, next_prompt.token_ids)))
            boundaries.add(shared_length - 1)  # the last token may merge with the real text that follows it
    return {boundary for boundary in boundaries if boundary > 0}


def _iter_continuations(conversation: Conversation) -> Iterator[tuple[Message, ...]]:
    messages, user_message = conversation.messages, Message("user", _DIVERGENT_TEXT)
    yield *takewhile(lambda message: message.role == "system", messages), user_message  # another conversation
    yield *messages, Message("assistant", _DIVERGENT_TEXT), user_message  # the next turn
    if conversation.tools:  # the next step of this turn
        call = HistoryToolCall("next", conversation.tools[0]["function"]["name"], "{}")
        yield *messages, Message("assistant", calls=(call,)), Message("tool", _DIVERGENT_TEXT, call_id=call.id)
