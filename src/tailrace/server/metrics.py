"""Prometheus metrics. No label value comes from a client or from model output, so cardinality is bounded."""

import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from tempfile import TemporaryDirectory

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from tailrace.backends.parallel_sampling import ParallelGeneration
from tailrace.backends.protocol import Generation
from tailrace.server.request_log import RequestLogEntry

METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_MULTIPROCESS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # prometheus_client's only setting for it, read on import
_LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)


class Metrics:
    def __init__(self) -> None:
        self._known_models: set[str] = set()
        self._registry = registry = CollectorRegistry()

        def create_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"tailrace_{name}", description, [*labels, "model"], registry=registry)

        def create_histogram(name: str, description: str) -> Histogram:
            return Histogram(f"tailrace_{name}", description, ["model"], buckets=_LATENCY_BUCKETS, registry=registry)

        self._requests = create_counter("requests", "Requests that have ended.", "route", "status", "key")
        self._get_request_counter = cache(self._requests.labels)  # `labels` validates, converts and takes a lock
        self._prompt_tokens = create_counter("prompt_tokens", "Prompt tokens, cached ones included.", "key")
        self._cached_tokens = create_counter("cached_tokens", "Prompt tokens served from the prefix cache.", "key")
        self._history_turns = create_counter(
            "history_turns", "Past turns that --exact-history found or missed.", "outcome"
        )
        self._completion_tokens = create_counter("completion_tokens", "Tokens generated.", "key")
        self._tool_calls = create_counter("tool_calls", "Tool calls in replies.", "status")
        self._notices = create_counter("notices", "Notices in replies.", "kind")
        self._recoveries = create_counter("recoveries", "Actions taken on failed generations.", "action", "failure")
        self._time_to_first_token = create_histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token."
        )
        self._duration = create_histogram("reply_seconds", "From a request's arrival to the end of its generation.")
        self._in_flight = Gauge(
            "tailrace_requests_in_flight", "Requests running or queued.", registry=registry, multiprocess_mode="livesum"
        )
        self._upstream_up = Gauge(
            "tailrace_upstream_up",
            "1 if the model is ready.",
            ["model"],
            registry=registry,
            multiprocess_mode="livemostrecent",
        )

    def initialize_series(self, models: Iterable[str], key_names: Collection[str]) -> None:
        """Create the series of each model and key at zero, so that rates include the first request."""
        for model in models:
            self._time_to_first_token.labels(model)
            self._duration.labels(model)
            for key_name in key_names or [""]:
                for counter in (self._prompt_tokens, self._cached_tokens, self._completion_tokens):
                    counter.labels(key_name, model)

    def count_request(self, route: str, status: int, model: str = "", key_name: str = "") -> None:
        """Count a finished request. `model` is empty if the request was rejected before model selection."""
        self._get_request_counter(route, status, key_name, model).inc()

    def count_notices(self, entry: RequestLogEntry) -> None:
        for kind, count in entry.notice_counts.items():
            self._notices.labels(kind, entry.served_model_name).inc(count)
        for (action, failure), count in entry.recovery_counts.items():
            self._recoveries.labels(action, failure, entry.served_model_name).inc(count)

    def set_ready(self, readiness_by_model: Mapping[str, bool]) -> None:
        """Set the readiness gauge. A model that is no longer served is not ready."""
        self._known_models.update(readiness_by_model)
        for model in self._known_models:
            self._upstream_up.labels(model).set(readiness_by_model.get(model, False))

    def track_in_flight(self) -> AbstractContextManager[None]:
        return self._in_flight.track_inprogress()

    @contextmanager
    def track_generation(self, generation: Generation | ParallelGeneration, entry: RequestLogEntry) -> Iterator[None]:
        """Update the metrics once, when the block exits: a counter takes a lock, which is too slow per token."""
        try:
            yield
        finally:
            for status, count in entry.call_counts.items():
                self._tool_calls.labels(status, entry.served_model_name).inc(count)
            self.count_notices(entry)
            token_labels = entry.key_name, entry.served_model_name
            self._prompt_tokens.labels(*token_labels).inc(generation.state.usage.prompt_tokens)
            self._cached_tokens.labels(*token_labels).inc(generation.state.usage.cached_tokens)
            for outcome, count in (
                ("hit", generation.state.usage.exact_turns),
                ("miss", generation.state.usage.rendered_turns),
            ):
                if count:
                    self._history_turns.labels(outcome, entry.served_model_name).inc(count)
            self._completion_tokens.labels(*token_labels).inc(generation.state.usage.completion_tokens)
            self._duration.labels(entry.served_model_name).observe(time.monotonic() - entry.arrived_at)
            if generation.first_token_at is not None:
                entry.first_token_seconds = generation.first_token_at - entry.arrived_at
                self._time_to_first_token.labels(entry.served_model_name).observe(entry.first_token_seconds)

    def register_with(self, registry: CollectorRegistry) -> None:
        """Expose these metrics in the `registry` of a host program, whose own route is the one scraped."""
        registry.register(self._registry)

    def render_exposition(self) -> bytes:
        """Return the metrics in Prometheus text format, summed over all workers if there are several."""
        if _MULTIPROCESS_DIRECTORY_VARIABLE in os.environ:
            return generate_latest(multiprocess.MultiProcessCollector(None))  # type: ignore[no-untyped-call]
        return generate_latest(self._registry)


@contextmanager
def share_metrics_between_workers() -> Iterator[None]:
    """Make processes started in this block write their metrics to one temporary directory that all of them read."""
    with TemporaryDirectory(prefix="tailrace-metrics-") as metrics_directory:
        os.environ[_MULTIPROCESS_DIRECTORY_VARIABLE] = metrics_directory
        try:
            yield
        finally:
            del os.environ[_MULTIPROCESS_DIRECTORY_VARIABLE]


def mark_worker_dead(pid: int) -> None:
    """Remove a dead worker from the live gauges. Its counters remain in the totals."""
    multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]
