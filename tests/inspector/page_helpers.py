"""Helpers for the inspector's browser tests."""

import runpy

from playwright.sync_api import expect

from tailrace.backends.raw.backend import RawBackend
from tailrace.server.app import create_app
from tests.http_client import make_model

DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 360, "height": 640}
_OVERRIDE_NEXT_COPY_SCRIPT = """(text) => document.addEventListener("copy", (event) => {
  event.clipboardData.setData("text/plain", text);
  event.preventDefault();
}, { once: true })"""


class SwappableApp:
    """An ASGI app whose delegate can be replaced, to simulate a server restart at the same address."""

    app = None

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            return await self.app(scope, receive, send)
        for _ in ("startup", "shutdown"):
            await send({"type": f"{(await receive())['type']}.complete"})
        return None


def create_test_app(engine, access=None, records=None, **fields):
    return create_app(RawBackend(make_model(engine, context_length=20_000, **fields)), access, records=records)


def wait_until_idle(page):
    expect(page.locator("#results")).to_have_attribute("aria-busy", "false")


def get_highlighted_text(page, kind):
    wait_until_idle(page)
    return "".join(page.locator(f"#coloured > .{kind}").all_text_contents())


def paste_text(page, text, selector="#text"):
    """Replace the contents of the element at `selector` with `text`, through the browser's clipboard."""
    page.evaluate(_OVERRIDE_NEXT_COPY_SCRIPT, text)
    page.locator(selector).press("Control+a")
    page.keyboard.press("Control+c")
    page.keyboard.press("Control+v")
    wait_until_idle(page)


def start_generation(page, max_tokens=None):
    if max_tokens:
        page.locator("#max-tokens").fill(str(max_tokens))
    page.locator("#go").click()


def wait_for_generation(page):
    expect(page.locator("#asking")).to_have_text("The model's raw text is above.")
    wait_until_idle(page)


def wait_for_download(page, download_directory):
    """Return the downloaded file. Polls the directory, because Playwright reports no downloads from Firefox."""
    for _ in range(300):
        files = list(download_directory.iterdir())
        if len(files) == 1 and files[0].suffix not in (".crdownload", ".part") and files[0].stat().st_size:
            return files[0]
        page.wait_for_timeout(100)
    raise AssertionError(f"the browser saved {files}")


def save_test(page, download_directory):
    """Press "Save as a test", run the saved test, and return its source."""
    page.locator("#save-test").click()
    path = wait_for_download(page, download_directory)
    runpy.run_path(str(path))["test_reply"]()
    source = path.read_text()
    path.unlink()
    return source


def open_record_file(page, path):
    page.locator("#file").set_input_files(path)
    expect(page.locator("#record-command")).to_contain_text(path.name)
    wait_until_idle(page)


def set_tools(page, text):
    page.locator("details:has(#tools)").evaluate("section => section.open = true")
    paste_text(page, text or " ", "#tools")
