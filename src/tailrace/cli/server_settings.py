"""Converts the parameters of `serve` to `ServerSettings`: at startup, on a reload, and for `asgi.create_app`.

All three go through the command's own parameters, so each setting has one name, type, range and default.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import typer

from tailrace.cli.config import (
    SettingsTable,
    get_config_file,
    get_named_api_keys,
    get_source_name,
    reparse_arguments,
)
from tailrace.cli.model_flags import MODEL_FLAG_NAMES, read_model_sources
from tailrace.errors import SetupError
from tailrace.server.auth import AccessPolicy
from tailrace.server.launch import ServerSettings
from tailrace.server.limits import ServerLimits
from tailrace.server.logs import LogSettings
from tailrace.server.recorder import RecordSettings
from tailrace.store.settings import StoreSettings

logger = logging.getLogger(__name__)

_RELOADABLE_FLAGS = MODEL_FLAG_NAMES | {"api_key", "allow_origin", "allow_host"}


def read_server_settings(context: typer.Context, model_tables: SettingsTable | None) -> ServerSettings:
    """Build the settings from the parameters in `context`, and from the `models` list in `model_tables`."""
    flags = context.params
    return ServerSettings(
        read_model_sources(context, model_tables),
        AccessPolicy(_read_api_keys(context), flags["allow_origin"] or (), flags["allow_host"] or (), flags["host"]),
        ServerLimits(
            flags["max_body_mib"], flags["max_tools"], flags["max_requests"], stream_interval=flags["stream_interval"]
        ),
        flags["grace_seconds"],
        LogSettings(flags["log_level"], flags["log_format"]),
        reasoning_field=flags["reasoning_field"],
        records=RecordSettings(Path(flags["record"]), flags["record_max_mib"]) if flags["record"] else None,
        store=StoreSettings(flags["store"], flags["store_max_mib"], flags["store_max_days"]),
    )


def _read_api_keys(context: typer.Context) -> Sequence[str] | Mapping[str, str] | None:
    source_name, named_keys = get_source_name(context, "api_key"), get_named_api_keys(context)
    if source_name == "ENVIRONMENT":
        if named_keys:  # the variable is often exported for a client, and would lock out every other user
            raise SetupError("TAILRACE_API_KEY would replace the named keys in the config file: unset it")
        return [os.environ["TAILRACE_API_KEY"]]  # one key: Typer splits the variable at whitespace
    if source_name == "DEFAULT_MAP" and named_keys:
        return named_keys
    return context.params["api_key"] or None


def reload_server_settings(startup_context: typer.Context) -> ServerSettings:
    """Read the config file again. Warns about each changed setting that needs a restart. Raises `SetupError`."""
    context = reparse_arguments(startup_context)
    settings = read_server_settings(context, get_config_file(context))
    for name, value in context.params.items():
        if name not in _RELOADABLE_FLAGS and value != startup_context.params[name]:
            logger.warning("%s has changed, and needs a restart to take effect", name.replace("_", "-"))
    return settings
