"""An LRU prefix cache of model states, independent of any tensor library.

An agent resends its entire conversation on each turn, so most of a prompt has been processed before. A snapshot is the
model's state after a token sequence. How much of it a new prompt can reuse depends on the type of state:

- A trimmable state stores each token separately, so any common prefix can be reused.
- A recurrent or sliding-window state does not, so it is reused only if the prompt starts with all of its tokens.

    snapshot   prompt      trimmable   not trimmable
    A B C      A B C D     3 tokens    3 tokens
    A B C      A B X       2 tokens    none

So a trimmable snapshot supersedes those of its conversation's earlier turns, and an untrimmable one does not.
Snapshots with different salts never match, which prevents a timing side channel between clients.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import ceil

logger = logging.getLogger(__name__)


_SNAPSHOTS_PER_CONVERSATION = 4  # if they cannot be trimmed


@dataclass(frozen=True, slots=True, eq=False)
class Snapshot[State]:
    """A model's state after `tokens`, of which the first `prompt_length` are the prompt and the rest were generated."""

    state: State
    size: int  # in bytes
    tokens: Sequence[int]
    prompt_length: int
    is_trimmable: bool  # False for a recurrent or sliding-window state
    salt: str = ""

    def get_reusable_length(self, tokens: Sequence[int], salt: str) -> int:
        """Return how many leading `tokens` need no prefill if this snapshot is used."""
        if salt != self.salt:
            return 0
        common_length = get_common_prefix_length(self.tokens, tokens)
        return common_length if self.is_trimmable or common_length == len(self.tokens) else 0

    def can_replace(self, older: "Snapshot[State]") -> bool:
        """Return whether `older` is an earlier turn of the same conversation that this snapshot makes redundant."""
        if self.is_trimmable:
            return self.get_reusable_length(older.tokens, older.salt) >= older.prompt_length
        return (self.salt, self.tokens) == (older.salt, older.tokens)


class PrefixCache[State]:
    """Snapshots of several conversations. The least recently used are evicted above `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._snapshots: list[Snapshot[State]] = []  # least recently used first
        self._last_warned_size = 0  # size of the last oversized snapshot that was logged

    @property
    def is_enabled(self) -> bool:
        return self._max_bytes > 0

    @property
    def size(self) -> int:
        return sum(snapshot.size for snapshot in self._snapshots)

    def find_snapshot(self, tokens: Sequence[int], salt: str = "") -> tuple[Snapshot[State], int] | None:
        """Return the snapshot with the longest reusable prefix, and that length. The caller must copy its state."""
        matches = [(snapshot, snapshot.get_reusable_length(tokens, salt)) for snapshot in reversed(self._snapshots)]
        best, length = max(matches, key=lambda match: match[1], default=(None, 0))
        if best is None or not length:
            return None
        self._snapshots.remove(best)
        self._snapshots.append(best)
        return best, length

    def store_snapshot(self, snapshot: Snapshot[State], pinned: Collection[Snapshot[State]] = ()) -> None:
        """Store `snapshot`, unless that would require evicting one of the `pinned` snapshots."""
        if snapshot.size > self._max_bytes > 0:
            self._warn_oversized(snapshot)
        retained = [older for older in self._snapshots if not snapshot.can_replace(older)]
        if snapshot.size + sum(older.size for older in retained if older in pinned) > self._max_bytes:
            return
        self._snapshots = [*retained, snapshot]
        while self.size > self._max_bytes:
            self._snapshots.remove(next(older for older in self._snapshots if older not in pinned))

    def _warn_oversized(self, snapshot: Snapshot[State]) -> None:
        """Log an oversized snapshot, and again only when the size doubles, to avoid a warning on every turn."""
        if snapshot.size < 2 * self._last_warned_size:
            return
        self._last_warned_size = snapshot.size
        required_bytes = snapshot.size * (1 if snapshot.is_trimmable else _SNAPSHOTS_PER_CONVERSATION)
        logger.warning(
            "A conversation of %d tokens takes %.3g GiB, but the prefix cache holds %.3g GiB, so each turn is "
            "recomputed from the last snapshot that fit. If memory allows, pass --prefix-cache-gib %d or more",
            len(snapshot.tokens),
            snapshot.size / 2**30,
            self._max_bytes / 2**30,
            ceil(required_bytes / 2**30),
        )


def get_common_prefix_length(left: Sequence[int], right: Sequence[int]) -> int:
    for index, (left_token, right_token) in enumerate(zip(left, right, strict=False)):
        if left_token != right_token:
            return index
    return min(len(left), len(right))
