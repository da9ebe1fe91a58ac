"""The Typer app. Each command imports its heavy dependencies lazily, so that `--help` is fast."""

from typing import Annotated

import typer

from tailrace.cli.check import check
from tailrace.cli.config import ConfigurableCommand, StrictCommand
from tailrace.cli.connect import connect
from tailrace.cli.dialect_commands import dialects, learn
from tailrace.cli.parse import parse
from tailrace.cli.replay import replay
from tailrace.cli.serve import serve

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print("tailrace", version("tailrace"))
        raise typer.Exit


@app.callback()
def tailrace(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Turn raw model text into content, reasoning and tool calls."""


app.command(cls=ConfigurableCommand)(serve)
app.command(cls=StrictCommand)(check)
app.command(cls=StrictCommand)(connect)
app.command(cls=StrictCommand)(parse)
app.command(cls=StrictCommand)(replay)
app.command(cls=StrictCommand)(dialects)
app.command(cls=StrictCommand)(learn)
