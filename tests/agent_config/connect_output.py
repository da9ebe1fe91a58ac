"""Parses the output of `tailrace connect` into settings files and a command."""

import io
import re
from contextlib import redirect_stdout
from typing import NamedTuple

from tailrace.cli import main


class ConnectOutput(NamedTuple):
    text: str
    files: dict[str, str]  # by path relative to the home directory
    command: str


def run_connect(client, url, *options):
    with redirect_stdout(io.StringIO()) as output:
        assert main(["connect", client, "--url", url, *options]) == 0
    text = output.getvalue()
    _, *parts = re.split(r"^# (.*)\n", text, flags=re.MULTILINE)
    sections = {heading: body.strip() for heading, body in zip(parts[::2], parts[1::2], strict=True)}
    files = {heading.partition("~/")[2]: body for heading, body in sections.items() if heading.startswith("Merge")}
    (command,) = (body for heading, body in sections.items() if heading.startswith("Run"))
    return ConnectOutput(text, files, command)
