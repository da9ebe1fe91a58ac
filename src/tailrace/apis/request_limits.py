"""Limits on the number of values, entries and characters in a request.

A body within the size limit can contain millions of small values. The decoder allocates an object for each while
holding the GIL, which blocks all other requests even if decoding runs on a thread. Values are therefore counted in the
raw bytes, before decoding. The per-field limits then bound the work per entry and per token.
"""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

from tailrace.errors import RequestError

MAX_VALUES = 500_000
MAX_ENTRIES = 20_000  # in a list of messages, input items, parts, calls or tools
MAX_ALLOWED_TOOLS = 1024
MAX_NAME_LENGTH = 1024  # a namespace's name is repeated for each of its tools
MAX_BIASES = 4096
MAX_CHOICES = 1024  # per response, across all prompts
MAX_STOPS = 256
MAX_STOP_CHARACTERS = 8192  # in total, since each token may be compared with each character

type BoundedList[_EntryT] = Annotated[list[_EntryT], Meta(max_length=MAX_ENTRIES)]
ChoiceCount = Annotated[int, Meta(ge=1, le=128)]  # `n`, with OpenAI's limit

_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'",[{'))


def mask_escapes(json_text: bytes) -> bytes:
    """Replace each escaped backslash and quote with spaces, so that every remaining quote delimits a string."""
    return json_text.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")  # an equal length needs one pass, not two


def has_too_many_values(json_text: bytes) -> bool:
    """Return whether the JSON exceeds `MAX_VALUES`, by counting commas and opening brackets outside strings."""
    if len(json_text) <= MAX_VALUES:
        return False
    structural_bytes = mask_escapes(json_text).translate(None, _NON_STRUCTURAL_BYTES)
    if structural_bytes.count(b'"') > 4 * MAX_VALUES:  # more than one key and one string per value
        return True
    return sum(map(len, structural_bytes.replace(b'""', b"").split(b'"')[::2])) > MAX_VALUES


def check_count(count: int, limit: int, unit: str, path: str) -> None:
    if count > limit:
        raise RequestError(f"{path}: {count:,} {unit} are over the limit of {limit:,}", param=path)


def read_stop_strings(values: Iterable[str], path: str) -> tuple[str, ...]:
    stops = tuple(filter(None, values))
    check_count(len(stops), MAX_STOPS, "strings", path)
    check_count(sum(map(len, stops)), MAX_STOP_CHARACTERS, "characters", path)
    return stops
