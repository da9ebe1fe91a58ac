"""The page on a server with several models, in real Chromium."""

from playwright.sync_api import expect

from tailrace.backends.loader import load_model_registry
from tailrace.models.config import ModelSource, UpstreamRuntime
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tests.upstream.router import HERMES_TEMPLATE, INVALID_TEMPLATE, QWEN_TEMPLATE, MockRouter

TIMEOUT_MS = 30_000


def test_other_models_are_usable_when_default_fails_to_load(browser):
    with (
        MockRouter({"broken": INVALID_TEMPLATE, "first": HERMES_TEMPLATE, "org/thinker": QWEN_TEMPLATE}) as router,
        serve_in_background(create_app(load_model_registry([ModelSource(None, UpstreamRuntime(router.url))]))) as url,
        browser.new_page() as page,
    ):
        page.goto(url)
        expect(page.locator("#server-state")).to_contain_text("broken cannot be used", timeout=TIMEOUT_MS)
        for model, markup in (("first", '{"name"'), ("org/thinker", "<function=")):
            page.select_option("#model", model)
            expect(page.locator("#coloured")).to_contain_text(markup, timeout=TIMEOUT_MS)
        router.add("Ebb")
        page.click("#go")
        expect(page.locator("#text")).to_have_value("Ebb", timeout=TIMEOUT_MS)
        assert router.received[0].body["model"] == "org/thinker"
