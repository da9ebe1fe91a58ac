"""Lets the `n` choices of a request share the work before generation: fetching images, rendering and tokenizing."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any


class SharedPreparation:
    """Runs one preparation, for all callers that pass an equal key. Its result or exception goes to each of them."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._key: object = None
        self._result: Any = None
        self._error: Exception | None = None

    async def prepare_once[Key, Result](self, key: Key, prepare: Callable[[Key], Awaitable[Result]]) -> Result:
        """Return `await prepare(key)`. If the caller that is running it is cancelled, the next one runs it."""
        async with self._lock:
            if self._key is None:
                try:
                    self._result = await prepare(key)
                except Exception as error:
                    self._error = error
                self._key = key
        if key != self._key:  # such as a retry with other settings
            return await prepare(key)
        if self._error:
            raise self._error
        result: Result = self._result
        return result
