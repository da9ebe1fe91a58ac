"""Records of replies that were repaired in front of a real llama-server, opened in a real browser.

With `--skip-chat-parsing`, llama-server leaves each call in the content. A GBNF grammar makes the model write the
dialects other than its own.
"""

import json
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tailrace import Call, get_dialect
from tailrace.backends.loader import load_model_registry
from tailrace.cli import main
from tailrace.dialects.writer import write_reply
from tailrace.models.config import ModelSource, UpstreamRuntime
from tailrace.records.schema import read_record
from tests.http_client import TIDE_TOOL
from tests.inspector.page_helpers import (
    get_highlighted_text,
    open_record_file,
    save_test,
    start_generation,
    wait_for_generation,
    wait_until_idle,
)
from tests.records.recording_server import serve_with_recording
from tests.upstream.programs import UpstreamProcess

pytestmark = [pytest.mark.model, pytest.mark.heavy]

ARGUMENTS = '{"port": "Oban"}'
MESSAGES = [{"role": "user", "content": "When is high tide at Oban? Use the tide_table tool."}]
COLLECT_HEADINGS_SCRIPT = """(bar) => {
  window.headings = [];
  const appendHeading = () => window.headings.push([bar.className, bar.firstElementChild.textContent]);
  new MutationObserver(appendHeading).observe(bar, { childList: true, subtree: true });
}"""


@contextmanager
def serve_llama_server_proxy(record_directory, *flags):
    with UpstreamProcess("llamacpp", "--skip-chat-parsing", *flags) as upstream:
        registry = load_model_registry([ModelSource(None, UpstreamRuntime(upstream.url, "chat"))])
        with serve_with_recording(record_directory, backend=registry) as client:
            yield client


@pytest.mark.parametrize("dialect_name", ["hermes", "deepseek-v3.1", "gemma4", "harmony"])
def test_repaired_record_shows_call_that_client_got(tmp_path, open_inspector, download_directory, capfd, dialect_name):
    text = write_reply(get_dialect(dialect_name), calls=[Call("tide_table", ARGUMENTS)])
    flags = [] if dialect_name == "hermes" else ["--grammar", f"root ::= {json.dumps(text, ensure_ascii=False)}"]
    with serve_llama_server_proxy(tmp_path, *flags) as client:
        path = client.record_to_file(messages=MESSAGES, tools=[TIDE_TOOL], temperature=0, max_tokens=200)
    record = read_record(path)
    assert (record.error, record.mended) == (None, True)
    call = record.choices[0].reply.parts[-1]
    assert (call.name, json.loads(call.arguments), call.status) == ("tide_table", json.loads(ARGUMENTS), "complete")
    with open_inspector() as page:
        open_record_file(page, path)
        expect(page.locator("#outcome-text")).to_have_text("The call to tide_table is complete.")
        expect(page.locator("#dialect option:checked")).to_contain_text(dialect_name)
        assert "Oban" in get_highlighted_text(page, "call")
        assert "Call('tide_table'" in save_test(page, download_directory)
    assert main(["replay", str(path)]) == 0
    assert f"Dialect  {dialect_name}" in capfd.readouterr().out


def test_call_is_not_a_failure_while_model_writes_it(tmp_path, browser):
    with serve_llama_server_proxy(tmp_path) as client, browser.new_page() as page:
        page.goto(client.base_url.removesuffix("v1"))
        wait_until_idle(page)
        page.locator("#outcome").evaluate(COLLECT_HEADINGS_SCRIPT)
        start_generation(page)
        expect(page.locator("#asking")).to_contain_text("raw text is above", timeout=300_000)
        wait_for_generation(page)
        headings = page.evaluate("window.headings")
    assert ["mild", "The reply is being written."] in headings
    assert "bad" not in {level for level, _ in headings}, headings
