"""Detects that an upstream now serves a different model, which would misinterpret our token ids and still return 200.

A restart closes every connection. So the model is checked when a response arrives on a new connection, before that
response is read. A proxy may keep connections open through a restart, so a result also expires after
`_CHECK_TTL_SECONDS`. Concurrent responses share one check.

Only values that the upstream reported both at startup and now are compared. If a check times out, the previous result
is kept, so that a busy server is not mistaken for a different model.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakSet

from tailrace.engines.upstream.adapters.base import PROBE_TEXT, TokenizeResponse, UpstreamAdapter, UpstreamConfig
from tailrace.engines.upstream.errors import UpstreamError
from tailrace.engines.upstream.model_list import ModelListResponse
from tailrace.engines.upstream.sync_client import HttpResponse

type SendRequest = Callable[[str, Any], Awaitable[HttpResponse]]  # (path, body to POST or None)

_CHECK_TTL_SECONDS = 2


class ModelMonitor:
    def __init__(self, adapter: UpstreamAdapter, config: UpstreamConfig, send_request: SendRequest) -> None:
        self._adapter = adapter
        self._probe_ids = config.probe_ids
        self._send_request = send_request
        self._connections: WeakSet[object] = WeakSet()
        self._check_lock = asyncio.Lock()
        self._checked_at = float("-inf")
        self._change_reason = ""

    async def verify_model(self, connection: object | None, sent_at: float) -> None:
        """Raise `UpstreamError` if the request sent at `sent_at` on `connection` reached a different model."""
        is_trusted = connection in self._connections and not self._change_reason
        min_checked_at = sent_at - _CHECK_TTL_SECONDS if is_trusted else sent_at
        if self._checked_at < min_checked_at:
            async with self._check_lock:
                if self._checked_at < min_checked_at:
                    now = time.monotonic()
                    self._change_reason = await self._detect_change()
                    self._checked_at = now
        if self._change_reason:
            raise UpstreamError(
                f"the upstream now runs another model than this server started with ({self._change_reason}), "
                "so its operator should restart this server"
            )
        if connection is not None:
            self._connections.add(connection)

    async def is_ready(self) -> bool:
        """Check `/v1/models`, which runs no inference. A 404 counts as ready, since some routers lack that route."""
        response = await self._send_request("/v1/models", None)
        if response.status not in (200, 404) or self._compare_model_list(response.decode_json(ModelListResponse)):
            return False
        if self._change_reason:  # recheck, since no request may arrive to clear it
            self._change_reason = await self._detect_change()
        return not self._change_reason

    async def _detect_change(self) -> str:
        response = await self._send_request("/v1/models", None)
        if response.status not in (200, 404):
            return self._change_reason
        if change := self._compare_model_list(response.decode_json(ModelListResponse)):
            return change
        # The same name and path may hold another model, as in a container. Listed size metadata would show that.
        if self._probe_ids and not self._adapter.model.meta:
            tokenized = (
                await self._send_request("/tokenize", self._adapter.build_tokenize_body(PROBE_TEXT))
            ).decode_json(TokenizeResponse)
            if tokenized and tokenized.tokens != self._probe_ids:
                return "its tokenizer has changed"
        return ""

    def _compare_model_list(self, model_list: ModelListResponse | None) -> str:
        original = self._adapter.model
        if model_list is None or not (model_list.entries and original.is_listed):
            return ""
        current = next((entry for entry in model_list.entries if entry.id == original.id), None)
        if current is None:
            return "the name has changed"
        if original.root and current.root and original.root != current.root:
            return "it was loaded from other files"
        if original.meta and current.meta and original.meta != current.meta:
            return "its size has changed"
        return ""
