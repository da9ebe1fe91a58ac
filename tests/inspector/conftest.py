"""Browser fixtures. The browser is Chromium, unless `test_firefox.py` selects Firefox."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tailrace.server.http_server import serve_in_background
from tailrace.testing import ScriptedEngine
from tests.inspector.page_helpers import DESKTOP, SwappableApp, create_test_app, wait_until_idle

OFFLINE_CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
OFFLINE_FIREFOX_PREFERENCES = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "extensions.update.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "toolkit.telemetry.enabled": False,
}

expect.set_options(timeout=30_000)


def _find_executable(package, *other_names):
    if not (executable := next(filter(None, map(shutil.which, (package, *other_names))), None)):
        fail_or_skip = pytest.fail if os.environ.get("CI") else pytest.skip
        fail_or_skip(f"the page's tests need {package} on PATH: apt-get install {package}")
    return executable


@pytest.fixture(scope="module")
def download_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def browser(download_directory):
    """Module-scoped: while Playwright runs, no other event loop can start on this thread."""
    if (name := os.environ.get("TAILRACE_BROWSER", "chromium")) == "chromium":
        options = {
            "executable_path": _find_executable("chromium", "chromium-browser"),
            "args": OFFLINE_CHROMIUM_ARGUMENTS,
        }
    else:  # this channel drives a stock Firefox over WebDriver BiDi
        options = {"executable_path": _find_executable("firefox-esr", "firefox"), "channel": "moz-firefox"}
        options["firefox_user_prefs"] = OFFLINE_FIREFOX_PREFERENCES
    with (
        sync_playwright() as playwright,
        getattr(playwright, name).launch(downloads_path=download_directory, **options) as browser,
    ):
        yield browser


@pytest.fixture(scope="module")
def shared_page(browser):
    """One tab and one port shared by a module's tests, because opening a tab is slower than most tests."""
    swappable_app = SwappableApp()
    with serve_in_background(swappable_app) as url, browser.new_context() as context:
        page = context.new_page()
        page.errors, page.server, page.origin = [], swappable_app, url
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on(
            "console", lambda message: "Failed to load resource" in message.text or page.errors.append(message.text)
        )
        page.on("request", lambda request: url in request.url[: len(f"blob:{url}")] or page.errors.append(request.url))
        yield page


@pytest.fixture
def open_inspector(shared_page):
    """Open the inspector on a new app. Fails on a script error, a CSP violation or a cross-origin request."""

    @contextmanager
    def open_page(engine=None, *, app=None, locked=False, path="/", viewport=DESKTOP, **options):
        shared_page.server.app = app or create_test_app(engine or ScriptedEngine(), **options)
        shared_page.errors.clear()
        shared_page.set_viewport_size(viewport)
        shared_page.goto(shared_page.origin + path)
        if not locked:
            wait_until_idle(shared_page)
        yield shared_page
        assert shared_page.errors == []

    return open_page
