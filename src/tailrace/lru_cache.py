"""Adds a lock and caller-supplied entry sizes to cachetools' `LRUCache`. Needs the `renderer` or `server` extra."""

import threading

_ENTRY_OVERHEAD_BYTES = 250  # per-entry overhead, excluding the value


class ThreadSafeLruCache[Key, Value]:
    """Keeps the most recently used values, up to a total of `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        from cachetools import LRUCache  # deferred, so that `tailrace.Renderer` can report a missing extra

        self._entries: LRUCache[Key, tuple[Value, int]] = LRUCache(max_bytes, getsizeof=lambda entry: entry[1])
        self._lock = threading.Lock()

    def get(self, key: Key) -> Value | None:
        """Return the value for `key` and mark it as recently used, or return None."""
        with self._lock:
            entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def peek(self, key: Key) -> Value | None:
        """Return the value for `key` without marking it as recently used, or return None."""
        from cachetools import Cache

        with self._lock:
            return Cache.__getitem__(self._entries, key)[0] if key in self._entries else None

    def put(self, key: Key, value: Value, size_bytes: int) -> None:
        """Replace the value for `key`. A value that exceeds `max_bytes` is not stored."""
        entry_bytes = _ENTRY_OVERHEAD_BYTES + size_bytes
        with self._lock:
            self._entries.pop(key, None)
            if entry_bytes <= self._entries.maxsize:
                self._entries[key] = value, entry_bytes
