"""Finds the message that each token of a prompt came from.

A chat template does not report where it writes a message, and a search for the content can match a role name or a tool
description. So the messages are rendered a second time with a marker at each end of their content:

    <|im_start|>user\\nuser<|im_end|>          the prompt
    <|im_start|>user\\n[0 user 0]<|im_end|>    the marked prompt

If the two are equal once the markers are removed, the markers' offsets delimit the content in the prompt.
"""

import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

# Only letters and digits, so that no template escapes it.
_PREFIX = f"m{secrets.token_hex(8)}"
_MARKED_CONTENT = re.compile(rf"{_PREFIX}s(\d+)x(.*?){_PREFIX}e".encode(), re.DOTALL)


def mark_contents(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Return `messages` with markers around the text of each one that is not the assistant's."""
    return [
        {**message, "content": _mark_content(message["content"], index)}
        if message["role"] != "assistant" and message.get("content")
        else message
        for index, message in enumerate(messages)
    ]


def _mark_content(content: Any, message_index: int) -> Any:
    """Mark a string or its text parts. Surrounding whitespace stays outside, since a template may trim it."""
    if isinstance(content, list):
        return [
            {**part, "text": _mark_content(part["text"], message_index)} if "text" in part else part for part in content
        ]
    if isinstance(content, str) and (text := content.strip()):
        return content.replace(text, f"{_PREFIX}s{message_index}x{text}{_PREFIX}e", 1)
    return content


def attribute_contents(token_bytes: Sequence[bytes], marked_prompt: bytes) -> list[int] | None:
    """Return the index of the message whose content each token overlaps, or -1 for other tokens.

    Returns None if the markers changed the rendering, as when a template parses the content.
    """
    if _MARKED_CONTENT.sub(rb"\2", marked_prompt) != b"".join(token_bytes):
        return None
    token_ends = list(accumulate(map(len, token_bytes)))
    indices = [-1] * len(token_bytes)
    marker_length = 0  # of all markers before the match
    for match in _MARKED_CONTENT.finditer(marked_prompt):
        offset = match.start() - marker_length
        start, stop = bisect_right(token_ends, offset), bisect_left(token_ends, offset + len(match[2])) + 1
        indices[start:stop] = [int(match[1])] * (stop - start)
        marker_length += len(match[0]) - len(match[2])
    return indices


def attribute_turns(token_ids: list[int], indices: list[int], turns: Mapping[int, list[int]]) -> None:
    """Add the assistant's turns to `indices`, the result of `attribute_contents` for `token_ids`.

    `turns` maps a message index to the ids that the model would sample. A template may drop the reasoning that starts
    a past turn, so each turn gets the longest suffix of its ids that lies between the contents of its neighbours.
    """
    start = 0
    for message_index, turn_ids in turns.items():
        stop = start
        while stop < len(indices) and indices[stop] < message_index:
            stop += 1
            if indices[stop - 1] >= 0:
                start = stop
        matches = [(_count_common_suffix(token_ids, start, end, turn_ids), end) for end in range(start, stop + 1)]
        length, start = max(matches, key=lambda match: match[0])
        indices[start - length : start] = [message_index] * length


def _count_common_suffix(token_ids: list[int], start: int, stop: int, turn_ids: list[int]) -> int:
    """Return the length of the common suffix of `token_ids[start:stop]` and `turn_ids`."""
    limit = min(stop - start, len(turn_ids))
    return next((count for count in range(limit) if token_ids[stop - 1 - count] != turn_ids[-1 - count]), limit)
