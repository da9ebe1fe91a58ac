"""A test server with configurable access control and limits, and an engine that reports its lifecycle events."""

import json
import queue
import re
import time
from collections import Counter
from contextlib import asynccontextmanager, contextmanager

from prometheus_client.parser import text_string_to_metric_families

from tailrace.backends.raw.backend import RawBackend
from tailrace.engines.worker import RoundRobinWorker
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tailrace.testing import ScriptedEngine
from tests.http_client import Client, make_model


class EndlessEngine:
    """Yields its steps and then runs without output until it is cancelled."""

    def __init__(self, *steps):
        self.lifecycle_events = queue.Queue()
        self.is_closed = False
        self._steps = steps
        self._worker = RoundRobinWorker()

    @asynccontextmanager
    async def generate(self, job):
        self.lifecycle_events.put("queued")
        try:
            async with self._worker.submit_job(self._generate_steps()) as steps:
                yield steps
        finally:
            self.lifecycle_events.put("cancelled")

    async def aclose(self):
        self.is_closed = True

    def _generate_steps(self):
        self.lifecycle_events.put("started")
        try:
            yield from self._steps
            while True:
                time.sleep(0.001)
                yield None
        finally:
            self.lifecycle_events.put("stopped")

    def wait_for_events(self, count):
        return {self.lifecycle_events.get(timeout=30) for _ in range(count)}


@contextmanager
def run_test_server(engine=None, access=None, limits=None, **fields):
    engine = engine or ScriptedEngine(*["Ebb"] * 10)
    app = create_app(RawBackend(make_model(engine, **fields)), access, limits, keep_alive_seconds=0.01)
    with serve_in_background(app) as url:
        yield Client(f"{url}/v1", engine)


def send_request(client, body=None, **options):
    """Return the response's status, headers and body. A JSON body is decoded."""
    with client.open_connection(body, **options) as connection:
        response = connection.getresponse()
        content = response.read()
    is_json = response.headers.get_content_type() == "application/json"
    return response.status, response.headers, json.loads(content) if is_json else content


def fetch_metrics(client, *, by_model=False, by_key=False, **options):
    """Return the samples from /metrics, keyed by name (without `tailrace_`) and label values."""
    status, _, text = send_request(client, method="GET", **{"path": "/metrics", **options})
    assert status == 200
    values, is_included = Counter(), {"model": by_model, "key": by_key}
    for family in text_string_to_metric_families(text.decode()):
        for sample in family.samples:
            labels = [value for name, value in sample.labels.items() if is_included.get(name, True)]
            values[sample.name.removeprefix("tailrace_"), *labels] += sample.value
    return dict(values)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def record_bodies(app, writes):
    """Wrap `app` so that it appends each body chunk that it sends to `writes`."""

    async def recording_app(scope, receive, send):
        async def record_message(message):
            writes.append(message.get("body", b""))
            await send(message)

        await app(scope, receive, record_message)

    return recording_app


def get_written_deltas(writes):
    """Return the concatenated one-character deltas of each write that has any."""
    deltas = (re.findall(rb'"(?:content|text|delta|response|reasoning_content)":"(\w)"', data) for data in writes)
    return [b"".join(characters).decode() for characters in deltas if characters]
