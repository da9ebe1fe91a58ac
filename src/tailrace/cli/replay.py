"""`tailrace replay`: parses the output in a record again."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tailrace.errors import SetupError


def replay(
    file: Annotated[Path, Argument(help="A file that `tailrace serve --record` wrote.")],
    test: Annotated[bool, Option("--test", help="Print a pytest that parses the same output, with no model.")] = False,
    full: Annotated[bool, Option("--full", help="Do not truncate a long request or prompt.")] = False,
) -> None:
    """Show a recorded request, and parse the model's output again."""
    from tailrace.records.formatter import escape_unprintable, format_record
    from tailrace.records.pytest_export import export_record_as_pytest
    from tailrace.records.schema import read_record

    record = read_record(file)
    try:
        text = export_record_as_pytest(record) if test else format_record(record, full=full)
    except ValueError as error:
        raise SetupError(f"{file}: {escape_unprintable(str(error))}") from error
    # Python reads source as UTF-8, whatever the terminal's encoding is.
    sys.stdout.buffer.write(text.encode("utf-8" if test else sys.stdout.encoding, errors="backslashreplace"))
