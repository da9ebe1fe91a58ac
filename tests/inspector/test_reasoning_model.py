"""The inspector's Ask form, with a real reasoning model."""

import json

import pytest
from playwright.sync_api import expect

from tests.cli.serve_process import run_server_process
from tests.gguf_models import fetch_gguf_model
from tests.inspector.page_helpers import get_highlighted_text, start_generation, wait_until_idle

pytestmark = [pytest.mark.model, pytest.mark.heavy]

BREVITY_INSTRUCTION = "Think in one short sentence, then act."


def test_smollm3_output_shows_reasoning_then_tool_call(browser):
    flags = ["--context-length", "2048", "--sampling", '{"temperature": 0}']
    flags += ["--chat-template-kwargs", json.dumps({"enable_thinking": True})]
    with run_server_process(fetch_gguf_model("smollm3"), *flags) as (client, _), browser.new_context() as context:
        page = context.new_page()
        page.goto(client.base_url.removesuffix("v1"))
        wait_until_idle(page)
        page.locator("#prompt").fill(f"When is high tide at Oban over the next two days? {BREVITY_INSTRUCTION}")
        start_generation(page, max_tokens=400)
        expect(page.locator("#go")).to_have_text("Stop")
        expect(page.locator("#coloured .reasoning")).to_contain_text("Oban", timeout=600_000)
        expect(page.locator("#asking")).to_have_text("The model's raw text is above.", timeout=600_000)
        assert "think>" not in get_highlighted_text(page, "reasoning") + get_highlighted_text(page, "content")
        assert "</think>" in get_highlighted_text(page, "markup")
        expect(page.locator("#outcome-text")).to_have_text("The call to tide_table is complete.")
        assert json.loads(page.locator("#reply dd").last.text_content())["port"] == "Oban"
