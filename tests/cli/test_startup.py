"""What the command line imports before it runs a command."""

import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.version_info < (3, 15), reason="`__lazy_modules__` has no effect before Python 3.15")
def test_help_imports_neither_parser_nor_dialects():
    code = "import sys; from tailrace.cli import main; main(['--help']); print(*sys.modules, file=sys.stderr)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr.split()
    assert "tailrace.cli.app" in modules
    assert {"tailrace.parsing.parser", "tailrace.dialects.registry"}.isdisjoint(modules)
