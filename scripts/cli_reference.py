"""Generates docs/cli.md from the Typer app: python scripts/cli_reference.py"""

import re
from itertools import groupby
from pathlib import Path

from typer.main import get_command

from tailrace.cli.app import app

PAGE = Path(__file__).parents[1] / "docs" / "cli.md"
INTRODUCTION = """\
# The command line

`tailrace COMMAND --help` prints the same text, and `tailrace --version` prints the version. The flags of `serve` can
also come from [a config file](deployment.md). `scripts/cli_reference.py` generates this page."""
TABLE_HEADER = "| Argument | Default | Description |\n|---|---|---|\n"


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with `<` and `*` escaped outside code spans."""
    return re.sub(r"(`[^`]*`)|[<*]", lambda match: match[1] or f"\\{match[0]}", " ".join(text.split()))


def format_usage(parameter) -> str:
    """Return an argument's name, or an option's flags with its metavar or choices."""
    if parameter.param_type_name == "argument":
        return (parameter.metavar or parameter.name).upper()
    flags = ", ".join(parameter.opts + parameter.secondary_opts)
    if parameter.is_flag:
        return flags
    choices = "|".join(parameter.type_descriptor.choices or ())
    return f"{flags} {parameter.metavar or choices or parameter.bare_type().upper()}"


def format_default(parameter) -> str:
    if parameter.required:
        return "Required"
    return "" if parameter.default is False or parameter.default in (None, "") else f"`{parameter.default}`"


def format_description(parameter) -> str:
    """Return the help text, with a positional argument's choices and any environment variable."""
    sentences = [parameter.help or ""]
    if parameter.param_type_name == "argument" and (choices := parameter.type_descriptor.choices):
        sentences.append(f"One of {', '.join(f'`{choice}`' for choice in choices)}.")
    if parameter.envvar:
        sentences.append(f"Environment variable: `{parameter.envvar}`.")
    return escape_markdown(" ".join(sentences))


def format_row(parameter) -> str:
    cells = (f"`{format_usage(parameter)}`", format_default(parameter), format_description(parameter))
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def render_command(name: str, command) -> str:
    """Return a command's section, with one table for each panel of its `--help`."""
    blocks = [f"## tailrace {name}", escape_markdown(command.help)]
    parameters = [parameter for parameter in command.params if not parameter.hidden]
    for panel, panel_parameters in groupby(parameters, key=lambda parameter: parameter.rich_help_panel):
        if panel:
            blocks.append(f"### {panel}")
        blocks.append(TABLE_HEADER + "\n".join(map(format_row, panel_parameters)))
    return "\n\n".join(blocks)


def render_page() -> str:
    sections = [render_command(name, command) for name, command in get_command(app).commands.items()]
    return "\n\n".join([INTRODUCTION, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
