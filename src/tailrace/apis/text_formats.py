"""Reads the engines' fields that constrain the answer to a regex, a list of choices or a GBNF grammar."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta

from tailrace.apis.serialization import convert_value
from tailrace.backends.request import TextFormat
from tailrace.errors import RequestError

TEXT_FORMAT_KINDS: Mapping[str, Literal["regex", "choice", "grammar"]] = {
    "grammar": "grammar",  # llama-server
    "regex": "regex",  # SGLang
    "ebnf": "grammar",
    "structured_outputs.regex": "regex",  # vLLM
    "structured_outputs.choice": "choice",
    "structured_outputs.grammar": "grammar",
    "guided_regex": "regex",  # older vLLM
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}
_Source = Annotated[str, Meta(min_length=1, max_length=100_000)]
_Choices = Annotated[
    tuple[Annotated[str, Meta(min_length=1, max_length=1000)], ...], Meta(min_length=1, max_length=10_000)
]


def read_text_format(values: Mapping[str, Any]) -> TextFormat | None:
    """Return the format that `values` specify, by field path. llama-server's clients send "" for no grammar."""
    result = None
    for path, kind in TEXT_FORMAT_KINDS.items():
        if (value := values.get(path)) is None or (path, value) == ("grammar", ""):
            continue
        if result:
            raise RequestError(f"{path}: {result.param} specifies another format", param=path)
        sources = convert_value(value, _Choices, path) if kind == "choice" else (convert_value(value, _Source, path),)
        result = TextFormat(kind, sources, path)
    return result
