"""docs/cli.md is generated from the CLI and must be current."""

from scripts import cli_reference


def test_cli_reference_matches_cli():
    assert cli_reference.PAGE.read_text(encoding="utf-8") == cli_reference.render_page(), "run scripts/cli_reference.py"


def test_help_text_is_escaped_outside_code_spans():
    assert cli_reference.escape_markdown("no <think>,\n  but `<a>`") == "no \\<think>, but `<a>`"
