"""Reruns `test_page.py` in a stock Firefox.

The tests run in a subprocess with an older Playwright, because 1.66 sends a command that Firefox 157 does not support.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

ROOT, PLAYWRIGHT_VERSION = Path(__file__).parents[2], "1.60.0"


def test_the_page_works_in_firefox():
    assert shutil.which("firefox-esr") or shutil.which("firefox"), "this needs Firefox: apt-get install firefox-esr"
    if not (install_directory := ROOT / ".tools" / f"playwright-{PLAYWRIGHT_VERSION}").exists():
        install_arguments = ["install", "--quiet", "--disable-pip-version-check", "--target", install_directory]
        subprocess.run(
            [sys.executable, "-m", "pip", *install_arguments, f"playwright=={PLAYWRIGHT_VERSION}"], check=True
        )
    python_path = os.pathsep.join(filter(None, [str(install_directory), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"TAILRACE_BROWSER": "firefox", "PYTHONPATH": python_path}
    pytest_command = [sys.executable, "-m", "pytest", "-v", "--tb=short", Path(__file__).with_name("test_page.py")]
    assert subprocess.run(pytest_command, env=environment, cwd=ROOT).returncode == 0
