"""Stores the loop checkpoints of recent renderings, so that a conversation's next turn resumes from them.

An entry's key is a hash of everything that `record_loops` requires to be identical: the date, the tools and the
messages. The previous request of a conversation ended just before an assistant message, so those prefixes are looked
up, longest first. Requests share entries only if they share a `cache_salt`, because a hit is a timing side channel.
"""

import hashlib
import marshal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from typing import TYPE_CHECKING

from tailrace.lru_cache import ThreadSafeLruCache
from tailrace.templates.message_format import Messages, Tools

if TYPE_CHECKING:
    from tailrace.templates.checkpoints import Checkpoints

MIN_MESSAGE_COUNT = 8  # a shorter conversation renders faster than it is recorded
_CACHE_BYTES = 8 * 2**20
_MAX_LOOKUP_COUNT = 8
_MARSHAL_VERSION = 2  # later versions also encode object identity. Unlike JSON, it distinguishes all values.


class CheckpointCache:
    """The checkpoints of one template. Thread-safe."""

    def __init__(self) -> None:
        self._entries: ThreadSafeLruCache[bytes, Checkpoints] = ThreadSafeLruCache(_CACHE_BYTES)

    @contextmanager
    def resume_rendering(self, messages: Messages, tools: Tools, salt: str) -> Iterator[None]:
        """Make the one rendering of `messages` and `tools` in this block incremental."""
        if not (keys := _compute_prefix_keys(messages, tools, salt)):
            yield
            return
        from tailrace.templates.checkpoints import record_loops  # deferred, since it imports Jinja

        # This rendering supersedes the entry that it finds, which must not outlive those of other conversations.
        previous = next(filter(None, map(self._entries.peek, reversed(keys[-_MAX_LOOKUP_COUNT:]))), None)
        with record_loops(previous or {}) as recorder:
            yield
        if checkpoints := recorder.build_checkpoints():
            self._entries.put(keys[-1], checkpoints, sum(item.size_bytes for item in checkpoints.values()))


def _compute_prefix_keys(messages: Messages, tools: Tools, salt: str) -> list[bytes]:
    """Return the key before each assistant message and then that of all `messages`, or [] if they are not cached."""
    if len(messages) < MIN_MESSAGE_COUNT:
        return []
    keys = []
    try:
        digest = hashlib.sha256(_serialize_value((salt, date.today().toordinal(), tools)))
        for message in messages:
            if message["role"] == "assistant":
                keys.append(digest.digest())
            digest.update(_serialize_value(message))
    except ValueError:  # a library caller passed a value that is not plain data
        return []
    return [*keys, digest.digest()]


def _serialize_value(value: object) -> bytes:
    return marshal.dumps(value, _MARSHAL_VERSION)  # type: ignore[arg-type]
