"""Per-model readiness checks, cached so that any number of probes cannot flood an upstream."""

import asyncio
import math
import time
from collections.abc import Mapping

from tailrace.backends.model_registry import ModelRegistry
from tailrace.backends.served_model import ServedModel

CACHE_TTL_SECONDS = 1.0
PROBE_TIMEOUT_SECONDS = 3.0


class ReadinessChecker:
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._lock = asyncio.Lock()  # concurrent callers share one check
        self._cached_results: dict[str, bool] = {}
        self._checked_at = -math.inf

    async def check_models(self) -> Mapping[str, bool]:
        async with self._lock:
            if time.monotonic() - self._checked_at > CACHE_TTL_SECONDS:
                models = self._registry.models
                results = await asyncio.gather(*map(_probe_model, models))
                self._cached_results = {model.name: is_ready for model, is_ready in zip(models, results, strict=True)}
                self._checked_at = time.monotonic()
            return self._cached_results


async def _probe_model(model: ServedModel) -> bool:
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
            return await model.is_ready()
    except TimeoutError:
        return False
