"""Reads the keyword arguments of `asgi.create_app` through the parameters of `serve`, like a config file's keys."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

from tailrace.cli.config import MODELS_KEY, SettingsTable, get_config_file, get_source_name, read_flags
from tailrace.cli.serve import serve
from tailrace.cli.server_settings import read_server_settings
from tailrace.errors import SetupError
from tailrace.server.launch import ServerSettings

_PROCESS_FLAGS = ("host", "port", "workers", "grace_seconds")
_PLURAL_KEYWORDS = {"allow-origins": "allow-origin", "allow-hosts": "allow-host", "image-hosts": "image-host"}


def read_keyword_settings(model: str | None, keywords: Mapping[str, Any]) -> tuple[ServerSettings, bool]:
    """Return the settings for the arguments of `create_app`, and whether they configure logging."""
    arguments = SettingsTable(_convert_to_table(keywords), "create_app", Path())
    if process_flags := [name for name in _PROCESS_FLAGS if name in arguments.table]:
        raise SetupError(f"create_app: {process_flags[0]}: set this in the ASGI server that runs the app")
    context = _create_context(arguments.table.get("config"))
    table = {name: value for name, value in arguments.table.items() if name not in ("config", MODELS_KEY)}
    overrides = read_flags(context, arguments, table, aliases=_PLURAL_KEYWORDS)
    if model is not None:
        overrides["model"] = os.fspath(model)
    if get_source_name(context, "upstream_wait") == "DEFAULT":
        overrides.setdefault("upstream_wait", 0)
    context.params |= overrides
    for name in overrides:  # they take precedence over the file, like flags
        context.set_parameter_source(name, type(context.get_parameter_source(name)).COMMANDLINE)
    settings = read_server_settings(context, arguments if MODELS_KEY in arguments.table else get_config_file(context))
    return settings, any(get_source_name(context, name) != "DEFAULT" for name in ("log_level", "log_format"))


def _create_context(config_path: str | None) -> Any:
    """Return a context with the defaults of `serve` and the values of a config file, but none from the environment."""
    app = typer.Typer(add_completion=False)
    app.command()(serve)
    command = typer.main.get_command(app)
    for parameter in command.params:
        parameter.envvar = None
    try:
        return command.make_context("tailrace serve", [] if config_path is None else [f"--config={config_path}"])
    except typer.TyperException as error:
        raise SetupError(error.format_message()) from error


def _convert_to_table(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Convert keyword arguments to the types that a config file has. None is dropped, except inside a dict value."""
    table: dict[str, Any] = {}
    for name, value in keywords.items():
        if isinstance(value, os.PathLike):
            table[name] = os.fspath(value)
        elif isinstance(value, Mapping):
            table[name] = dict(value)
        elif isinstance(value, list | tuple | set | frozenset):
            table[name] = [_convert_to_table(item) if isinstance(item, Mapping) else item for item in value]
        elif value is not None:
            table[name] = value
    return table
