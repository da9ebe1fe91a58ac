"""`--config FILE`: a TOML file whose keys are the names of a command's flags.

No flag is hard-coded here. Each key is validated against the command's parameter, first by type and then by the
parameter's own constraints, and becomes that parameter's default. Precedence is flag, environment variable, file.

A value is addressed by its `KeyPath`: a tuple of keys and indexes, such as `("port",)` or `("models", 1, "name")`.
"""

import difflib
import json
import os
import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import typer
from typer.core import TyperCommand

from tailrace.errors import SetupError

type KeyPath = tuple[str | int, ...]

MODELS_KEY = "models"  # the only key that is not a flag: `cli/model_flags` reads its tables

_CONTEXT_META_KEY = "tailrace.config"
_ARGUMENTS_META_KEY = "tailrace.arguments"
_NAMED_KEYS_META_KEY = "tailrace.named_keys"
_MAX_CHARACTERS = 2**20
_ERROR_POSITION_PATTERN = re.compile(r"\(at line (\d+), column (\d+)\)$")
_LINE_KEY_PATTERN = re.compile(r"\s*([\w-]+)\s*[=:]")
_TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "a quoted string"}


class SettingsTable:
    """Settings by flag name. `source_name` identifies them in errors, and relative paths start at `directory`."""

    def __init__(self, table: Mapping[str, Any], source_name: str, directory: Path) -> None:
        self.table = table
        self.directory = directory
        self._source_name = source_name

    def build_error(self, key_path: KeyPath, message: str) -> SetupError:
        return SetupError(f"{self.format_location(key_path)}: {key_path[-1]}: {message}")

    def format_location(self, key_path: KeyPath) -> str:
        is_in_model = key_path[0] == MODELS_KEY and len(key_path) > 1
        return f"{self._source_name}, {MODELS_KEY}[{key_path[1]}]" if is_in_model else self._source_name


class ConfigFile(SettingsTable):
    def __init__(self, path: Path) -> None:
        from tailrace.input_files import read_text  # lazy: it imports Jinja, which `--help` does not need

        self.path = path
        text = read_text(path)
        if len(text) > _MAX_CHARACTERS:
            raise SetupError(f"{path} is too large for a config file: the limit is {_MAX_CHARACTERS:,} characters")
        self._lines = text.split("\n")
        try:
            table = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise self._build_syntax_error(str(error)) from error
        super().__init__(table, str(path), path.parent)

    def format_location(self, key_path: KeyPath) -> str:
        """Return the file name and line number of the value at `key_path`.

        tomllib keeps no positions. A value starts after the longest prefix of the file that is valid TOML and lacks it.
        """
        line_number = 1
        for line_count in range(1, len(self._lines) + 1):
            if (table := self._parse_prefix(line_count)) is not None:
                if _has_key_path(table, key_path):
                    break
                line_number = line_count + 1
        return f"{self.path}, line {line_number}"

    def _parse_prefix(self, line_count: int) -> dict[str, Any] | None:
        try:
            return tomllib.loads("\n".join([*self._lines[:line_count], ""]))
        except (ValueError, RecursionError):
            return None

    def _build_syntax_error(self, message: str) -> SetupError:
        """Build an error for the line where the statement starts: tomllib detects an unclosed delimiter later."""
        position_match = _ERROR_POSITION_PATTERN.search(message)
        error_line = int(position_match[1]) if position_match else len(self._lines)
        character = self._lines[error_line - 1][int(position_match[2]) - 1 :][:1] if position_match else ""
        if not character.isascii():  # pasted text may contain lookalike Unicode spaces and quotes
            message += f": the character there is {unicodedata.name(character, ascii(character))}"
        valid_line_count = next(count for count in reversed(range(error_line)) if self._parse_prefix(count) is not None)
        key_match = _LINE_KEY_PATTERN.match(self._lines[valid_line_count])
        return SetupError(
            f"{self.path}, line {valid_line_count + 1}: "
            f"{f'{key_match[1]}: ' if key_match else ''}not valid TOML: {message}"
        )


def _has_key_path(value: Any, key_path: KeyPath) -> bool:
    try:
        for key in key_path:
            value = value[key]
    except LookupError:
        return False
    return True


def read_config(context: typer.Context, path: Path | None) -> Path | None:
    """Load `--config`. The option must be eager, so that this runs before the other flags take their defaults."""
    if path is not None:
        file = context.meta[_CONTEXT_META_KEY] = ConfigFile(path)
        flags = read_flags(context, file, {key: file.table[key] for key in file.table if key != MODELS_KEY})
        if isinstance(api_keys := flags.get("api_key"), dict):  # a flag's value cannot hold the names
            context.meta[_NAMED_KEYS_META_KEY], flags["api_key"] = api_keys, list(api_keys.values())
        context.default_map = flags
    return path


def get_config_file(context: typer.Context) -> ConfigFile | None:
    return context.meta.get(_CONTEXT_META_KEY)


def get_named_api_keys(context: typer.Context) -> dict[str, str] | None:
    """Return the config file's `[api-key]` table, if it has one."""
    return context.meta.get(_NAMED_KEYS_META_KEY)


def get_source_name(context: typer.Context, parameter_name: str) -> str:
    """Return where a parameter's value is from: COMMANDLINE, ENVIRONMENT, DEFAULT_MAP (the file) or DEFAULT."""
    source = context.get_parameter_source(parameter_name)
    return source.name if source else "DEFAULT"


def read_flags(
    context: typer.Context,
    file: SettingsTable,
    table: Mapping[str, Any],
    table_path: KeyPath = (),
    *,
    allowed_names: Collection[str] | None = None,
    aliases: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Validate `table`, which is at `table_path` in the file, and return its values by parameter name.

    If `allowed_names` is given, the table may set only those parameters. `aliases` maps alternative keys to flags.
    """
    parameters = {
        _get_config_key(candidate): candidate for candidate in context.command.params if not candidate.is_eager
    }
    parameters |= {alias: parameters[key] for alias, key in (aliases or {}).items()}
    annotations = get_type_hints(context.command.callback)
    values: dict[str, Any] = {}
    for key, value in table.items():
        key_path, parameter = (*table_path, key), parameters.get(key.replace("_", "-"))
        if parameter is None:
            close_matches = difflib.get_close_matches(key.lower(), parameters, n=1)
            advice = (
                f"did you mean {close_matches[0]}?"
                if close_matches
                else f"`{context.command_path} --help` lists the flags"
            )
            raise file.build_error(key_path, f"unknown key; {advice}")
        if allowed_names is not None and parameter.name not in allowed_names:
            raise file.build_error(
                key_path, f"this key applies to the whole server, so put it above the first [[{table_path[0]}]]"
            )
        if parameter.name in values:
            raise file.build_error(key_path, "this key is set twice")
        if parameter.name == "api_key" and isinstance(value, dict | list):
            values[parameter.name] = _validate_api_keys(file, key_path, value, parameters)
            continue
        try:
            values[parameter.name] = _convert_to_flag_value(
                value, parameter, annotations[parameter.name], file.directory
            )
            parameter.process_value(context, values[parameter.name])
        except (ValueError, typer.BadParameter) as error:
            raise file.build_error(key_path, str(error).removeprefix("Value error, ")) from error
    return values


def _validate_api_keys(
    file: SettingsTable, key_path: KeyPath, api_keys: dict[str, Any] | list[Any], flag_names: Collection[str]
) -> dict[str, str] | list[str]:
    """Validate a list of API keys or a table of named ones. An error never quotes a key."""
    if not api_keys:
        raise file.build_error(key_path, "there is no key here: add one, or remove this to serve without a key")
    for name, api_key in api_keys.items() if isinstance(api_keys, dict) else enumerate(api_keys):
        error_path = (*key_path, name) if isinstance(name, str) else key_path
        # In TOML, a setting below the table header belongs to the table, where its value would become a key.
        if isinstance(name, str) and difflib.get_close_matches(name.replace("_", "-"), flag_names, n=1, cutoff=0.9):
            raise file.build_error(error_path, "this is a setting, not a key's name: put it above [api-key]")
        if not isinstance(api_key, str):
            advice = ", and a name with a dot must also be quoted" if isinstance(api_key, dict) else ""
            raise file.build_error(error_path, f"the API key must be a quoted string{advice}")
    return api_keys


def _get_config_key(parameter: Any) -> str:
    name: str = max(parameter.opts, key=len)
    return name.removeprefix("--").replace("_", "-")


def _convert_to_flag_value(value: Any, parameter: Any, annotation: Any, config_directory: Path) -> Any:
    """Type-check a TOML value and convert it to a flag value. Unlike the CLI, reject `"80"` or `true` as a number."""
    if type(None) in get_args(annotation):
        annotation = get_args(annotation)[0]
    if get_origin(annotation) is list:
        items = value if isinstance(value, list) else [value]
        return [_convert_to_flag_value(item, parameter, get_args(annotation)[0], config_directory) for item in items]
    if parameter.metavar == "JSON" and not isinstance(value, str):
        return _convert_to_json(value)
    expected_type = annotation if annotation in _TYPE_NAMES else str
    if isinstance(value, str):
        value = str(value)  # a keyword argument may be a subclass, such as the URL from `tailrace.testing.serve`
    if type(value) is not expected_type and (type(value), expected_type) != (int, float):
        raise ValueError(f"the value must be {_TYPE_NAMES[expected_type]}")
    if parameter.name == "store" and value and "://" not in value:  # a path, unless it is a URL
        annotation = Path
    if annotation is Path or parameter.param_type_name == "argument":  # an argument may be a path or a name
        resolved_path = config_directory / os.path.expanduser(value)
        if annotation is Path or (value and os.path.exists(resolved_path)):
            return str(resolved_path)
    return value


def _convert_to_json(value: Any) -> str:
    if not isinstance(value, dict):
        raise ValueError("the value must be a table, or JSON in a quoted string")
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError("JSON has no dates, times, inf or nan: put the value in quotes") from error


class StrictCommand(TyperCommand):
    """Rejects a repeated flag that takes one value. Typer would keep the last value and drop the others."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS_META_KEY] = list(args)
        _, _, parameters = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(parameters).items():
            if count > 1 and not (parameter.multiple or getattr(parameter, "is_flag", False)):
                advice = ": list several in a --config file, as [[models]]" if parameter.name == "upstream" else ""
                ctx.fail(f"--{_get_config_key(parameter)} cannot be repeated{advice}")
        return super().parse_args(ctx, args)


def reparse_arguments(context: typer.Context) -> Any:
    """Return a new context from the same command line, for which the config file is read again."""
    try:
        return context.command.make_context(context.command_path, list(context.meta[_ARGUMENTS_META_KEY]))
    except typer.TyperException as error:
        raise SetupError(error.format_message()) from error


class ConfigurableCommand(StrictCommand):
    """Appends the config file's line number to a `SetupError` raised at run time that mentions one of its values."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except SetupError as error:
            file = get_config_file(ctx)
            if file is None:
                raise
            mentioned_keys = [
                key for key in file.table if key != MODELS_KEY and self._is_key_mentioned(ctx, key, str(error))
            ]
            notes = "".join(f" ({key} is set in {file.format_location((key,))})" for key in mentioned_keys)
            raise SetupError(f"{error}{notes}") from error

    def _is_key_mentioned(self, context: Any, key: str, message: str) -> bool:
        """Return whether the file's value for `key` is in effect and `message` contains that value or its flag."""
        flag = key.replace("_", "-")
        name = next(parameter.name for parameter in self.params if _get_config_key(parameter) == flag)
        if get_source_name(context, name) != "DEFAULT_MAP":
            return False
        value = context.default_map[name]
        terms = [f"--{flag}", value] if isinstance(value, str) and value else [f"--{flag}"]
        return any(re.search(rf"(?<![\w-]){re.escape(term)}(?![\w-])", message) for term in terms)
