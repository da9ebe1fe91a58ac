"""The `tailrace` entry point. It imports only the base install, so that it can report a missing extra."""

import io
import sys

from tailrace.errors import SetupError
from tailrace.extras import require_extra


def main(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit status. A `SetupError` or usage error is printed as one line on stderr."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may be unable to encode a model's name or output
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _require_cli_extra(arguments)
        return _run_command(arguments)
    except SetupError as error:
        _print_error(str(error))
        return 1


def _require_cli_extra(arguments: list[str]) -> None:
    try:
        require_extra("server", needed_by="the command line")
    except SetupError as error:
        if arguments[:1] != ["serve"] or any(argument.startswith("--upstream") for argument in arguments):
            raise
        raise SetupError(f"{error}. To run a model, install '.[transformers]', '.[gguf]' or '.[mlx]' instead") from None


def _run_command(arguments: list[str]) -> int:
    import typer

    from tailrace.cli.app import app

    try:
        return app(arguments or ["--help"], prog_name="tailrace", standalone_mode=False) or 0
    except typer.TyperException as error:
        _print_error(error.format_message().replace("Value error, ", ""))
        return error.exit_code


def _print_error(message: str) -> None:
    print("tailrace:", *message.split(), file=sys.stderr)
