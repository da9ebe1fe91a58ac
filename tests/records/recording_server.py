"""Shared helpers for the record tests."""

from contextlib import contextmanager
from pathlib import Path

from tailrace.backends.raw.backend import RawBackend
from tailrace.records.schema import read_record
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tailrace.server.recorder import RecordSettings
from tailrace.testing import ScriptedEngine
from tests.http_client import HELLO, Client, make_model
from tests.server.harness import wait_until

SAMPLE_PATH = Path(__file__).with_name("version-1.json")  # every later release must read it, so never regenerate it
OPEN_REASONING_TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{% endfor %}{% if add_generation_prompt %}<think>{% endif %}"
)


class RecordingClient(Client):
    def __init__(self, url, engine, directory):
        super().__init__(f"{url}/v1", engine)
        self.directory = directory

    def list_files(self):
        return sorted(self.directory.glob("2*Z-*.json"))

    def wait_for_new_file(self, action):
        before = self.list_files()
        action()
        return wait_until(lambda: [path for path in self.list_files() if path not in before])[0]

    def record_to_file(self, *scripts, body=None, path="/v1/chat/completions", headers=None, **fields):
        """Send a request with `scripts` as the model's output, and return the path of its record once written."""
        if scripts:
            self.engine.add(*scripts)
        body = {"messages": HELLO, **fields} if body is None else body
        return self.wait_for_new_file(lambda: self.send_request(body, path=path, headers=headers))

    def record_request(self, *scripts, **options):
        return read_record(self.record_to_file(*scripts, **options))


@contextmanager
def serve_with_recording(
    directory, engine=None, *, backend=None, access=None, limits=None, keys=(), max_mib=512, **fields
):
    engine = engine or ScriptedEngine()
    backend = backend or RawBackend(make_model(engine, **{"context_length": 10**8} | fields))
    with serve_in_background(
        create_app(backend, access, limits, records=RecordSettings(directory, max_mib, keys))
    ) as url:
        yield RecordingClient(url, engine, directory)
