"""The dialect registry: built-in dialects, and plugins from entry points."""

from dataclasses import replace
from functools import cache

from tailrace.dialects import (
    deepseek_formats,
    envelope_formats,
    header_routed_formats,
    name_prefixed_formats,
    tag_formats,
)
from tailrace.dialects.aliases import ALIASES, AUTO_DETECT_NAMES, OVERRIDABLE_ALIASES
from tailrace.parsing.dialect import Dialect

ENTRY_POINT_GROUP = "tailrace.dialects"
# Placeholder names of dialects from a chat template or a response template. An entry point's name replaces them.
LEARNED, DECLARED = "learned", "declared"

BUILT_IN = {
    dialect.name: dialect
    for family in (envelope_formats, name_prefixed_formats, deepseek_formats, tag_formats, header_routed_formats)
    for dialect in family.DIALECTS
}
_BY_NAME = {alias: BUILT_IN[name] for name, aliases in ALIASES.items() for alias in aliases.split()} | BUILT_IN
_BY_OVERRIDABLE_ALIAS = {
    alias: BUILT_IN[name] for name, aliases in OVERRIDABLE_ALIASES.items() for alias in aliases.split()
}


def get_dialect(name: str) -> Dialect:
    """Return the registered dialect with this name.

    Args:
        name: A dialect's name, or the name of a parser in vLLM, SGLang, mlx-lm, vllm-mlx or Ollama.

    Raises:
        ValueError: No dialect has the name. The message lists those that exist.
        TypeError: `name` is not a string.

    Example:
        >>> get_dialect("qwen3_xml").name
        'qwen3-coder'
    """
    if not isinstance(name, str):
        raise TypeError(f"a dialect is a Dialect or its name, not {type(name).__name__}")
    dialect = _BY_NAME.get(name) or load_plugin_dialects().get(name) or _BY_OVERRIDABLE_ALIAS.get(name)
    if dialect is None and name in AUTO_DETECT_NAMES:
        raise ValueError(
            f"{name!r} names no dialect. With no dialect given, the server finds it in the model's chat template or "
            "response_template, and so does tailrace.detect."
        )
    if dialect is None:
        from difflib import get_close_matches

        close_matches = get_close_matches(
            name.lower(), [*_BY_NAME, *load_plugin_dialects(), *_BY_OVERRIDABLE_ALIAS], n=1
        )
        hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
        names = ", ".join(each.name for each in all_dialects())
        raise ValueError(f"Unknown dialect {name!r}.{hint} The dialects are: {names}.")
    return dialect


def coerce_dialect(dialect: Dialect | str) -> Dialect:
    return dialect if isinstance(dialect, Dialect) else get_dialect(dialect)


def all_dialects() -> list[Dialect]:
    """Return every registered dialect, built-in or from a plugin, sorted by name.

    Example:
        >>> "hermes" in [dialect.name for dialect in all_dialects()]
        True
    """
    return sorted([*BUILT_IN.values(), *load_plugin_dialects().values()], key=lambda dialect: dialect.name)


def get_aliases(name: str) -> list[str]:
    return sorted([*ALIASES.get(name, "").split(), *OVERRIDABLE_ALIASES.get(name, "").split()])


@cache
def load_plugin_dialects() -> dict[str, Dialect]:
    """Load dialects from entry points. An invalid one is skipped with a warning, so that the others still load."""
    import logging  # both are slow to import, and built-in names need neither
    from importlib.metadata import entry_points

    dialects = {}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            dialect = entry.load()
            if not isinstance(dialect, Dialect):
                raise TypeError(f"expected a Dialect, got {type(dialect).__name__}")
            if dialect.name in (LEARNED, DECLARED):
                dialect = replace(dialect, name=entry.name)
            if dialect.name in _BY_NAME or dialect.name in dialects:
                raise ValueError(f"the name {dialect.name!r} is already registered")
        except Exception as error:
            logging.getLogger(__name__).warning("Skipped the dialect %s: %s", entry.value, error)
        else:
            dialects[dialect.name] = dialect
    return dialects
