"""Ownership and retention of histories: which ones a request can see, their sizes, expiry and eviction."""

import time
from collections.abc import Sequence
from itertools import batched
from typing import Any

from sqlalchemy import Connection, CursorResult, Executable, bindparam, delete, insert, select, update

from tailrace.store.entries import StoreFullError
from tailrace.store.schema import histories, usage
from tailrace.store.settings import StoreSettings

ROW_OVERHEAD_BYTES = 256  # an estimate of keys and index entries, so that empty rows are bounded too
ID_BATCH_SIZE = 500  # SQLite limits the number of parameters in a statement

# Every query for a client's id has this condition. `Transaction.query` binds its parameters.
IS_VISIBLE = (histories.c.owner == bindparam("request_owner")) & (histories.c.used_at > bindparam("expired_at"))

_EVICTION_BATCH_SIZE = 64
_SECONDS_PER_DAY = 86_400

# Statements are built once, since building one costs more than running it.
_INSERT = insert(histories)
_GROW = (
    update(histories)
    .where(histories.c.id == bindparam("history_id"))
    .values(size_bytes=histories.c.size_bytes + bindparam("delta"), used_at=bindparam("now"))
    .returning(histories.c.size_bytes)
)
_TOUCH = update(histories).where(histories.c.id.in_(bindparam("ids", expanding=True))).values(used_at=bindparam("now"))
_DELETE = (
    delete(histories).where(histories.c.id.in_(bindparam("ids", expanding=True))).returning(histories.c.size_bytes)
)
_UPDATE_USAGE = (
    update(usage)
    .values(size_bytes=usage.c.size_bytes + bindparam("delta"))
    .returning(usage.c.size_bytes, select(histories.c.used_at).order_by("used_at").limit(1).scalar_subquery())
)
_SELECT_OLDEST = (
    select(histories.c.id, histories.c.used_at, histories.c.size_bytes)
    .order_by(histories.c.used_at)
    .limit(_EVICTION_BATCH_SIZE)
)


class Transaction:
    """A transaction on behalf of one owner. A write transaction ends with `enforce_limits`."""

    def __init__(self, connection: Connection, settings: StoreSettings, owner: str) -> None:
        self.connection = connection
        self._owner = owner
        self._max_bytes = settings.max_bytes
        self._now = time.time()
        self._expired_at = self._now - settings.max_days * _SECONDS_PER_DAY
        self._size_delta = 0  # not yet added to `usage`
        self._written_ids: set[str] = set()

    def query(self, statement: Executable, **parameters: Any) -> CursorResult[*tuple[Any, ...]]:
        """Run a SELECT, with the parameters of `IS_VISIBLE` bound."""
        return self.connection.execute(
            statement, {"request_owner": self._owner, "expired_at": self._expired_at, **parameters}
        )

    def create_history(self, history_id: str, size_bytes: int, conversation: bytes | None = None) -> None:
        size_bytes += ROW_OVERHEAD_BYTES
        row = {"id": history_id, "owner": self._owner, "used_at": self._now, "size_bytes": size_bytes}
        self.connection.execute(_INSERT, {**row, "conversation": conversation})
        self._record_write(history_id, size_bytes, size_bytes)

    def resize_history(self, history_id: str, delta: int) -> None:
        """Add `delta` bytes to the history's size, and renew its expiry."""
        result = self.connection.execute(_GROW, {"history_id": history_id, "delta": delta, "now": self._now})
        self._record_write(history_id, delta, result.scalar_one())

    def renew_histories(self, history_ids: Sequence[str]) -> None:
        for ids in batched(history_ids, ID_BATCH_SIZE):
            self.connection.execute(_TOUCH, {"ids": ids, "now": self._now})

    def delete_histories(self, history_ids: Sequence[str]) -> None:
        self._size_delta -= sum(self.connection.execute(_DELETE, {"ids": history_ids}).scalars())

    def enforce_limits(self) -> None:
        """Delete expired histories, and the least recently used ones until the store is within its size limit."""
        while True:
            total_bytes, oldest_used_at = self.connection.execute(_UPDATE_USAGE, {"delta": self._size_delta}).one()
            self._size_delta = 0
            is_full = total_bytes > self._max_bytes
            if oldest_used_at is None or not (is_full or oldest_used_at <= self._expired_at):
                return
            evicted_ids = []
            for history_id, used_at, size_bytes in self.connection.execute(_SELECT_OLDEST).all():
                is_evictable = total_bytes > self._max_bytes or used_at <= self._expired_at
                if is_evictable and history_id not in self._written_ids:
                    evicted_ids.append(history_id)
                    total_bytes -= size_bytes
            if not evicted_ids:
                return
            self.delete_histories(evicted_ids)
            if not is_full:  # expired rows are invisible, so later writes can delete the remaining batches
                self.connection.execute(_UPDATE_USAGE, {"delta": self._size_delta}).one()
                return

    def _record_write(self, history_id: str, delta: int, size_bytes: int) -> None:
        if delta > 0 and size_bytes > self._max_bytes:
            limit = f"{self._max_bytes / 2**20:g} MiB (--store-max-mib)"
            message = f"this history alone is over the store's limit of {limit}: start a new one, or send store: false"
            raise StoreFullError(message, code="store_full")
        self._size_delta += delta
        self._written_ids.add(history_id)
