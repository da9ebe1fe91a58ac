"""Finds the media URLs and file paths in a forwarded request, which the upstream would open for the client.

Request schemas differ between servers, so a media URL is recognized by its field name, at any depth:

    {"messages": [{"content": [{"image_url": {"url": "https://a.example/b.png"}}]}]}      vLLM
    {"input": [{"image": "/srv/b.png"}]}                                                  SGLang

URLs in text and `data:` URLs are ignored. Any other top-level field is decoded only if it contains an object.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Raw

_MEDIA_FIELD_PATTERN = re.compile(r"(input_)?(image|audio|video)(s|_url|_urls|_data)?")
_OBJECT_START_PATTERN = re.compile(rb'\{\s*"')  # inside a JSON string, the quote would be escaped


def find_media_urls(fields: Mapping[str, Raw]) -> Iterator[tuple[str, str]]:
    """Yield the JSON path and the value of each media URL in `fields`."""
    for name, text in fields.items():
        if (is_media := _is_media_field(name)) or _OBJECT_START_PATTERN.search(text):
            # Objects are decoded as key-value pairs, because servers differ on which duplicate key wins.
            value = json.loads(bytes(text).decode(errors="replace"), object_pairs_hook=tuple, parse_int=float)
            yield from _walk_media_urls(value, name, is_media)


def _walk_media_urls(value: Any, path: str, is_media: bool) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        if is_media and value and value[:5].lower() != "data:":
            yield path, value
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from _walk_media_urls(child, f"{path}[{index}]", is_media)
    elif isinstance(value, tuple):
        for name, child in value:
            is_url = _is_media_field(name) or (is_media and _is_url_field(name, child))
            yield from _walk_media_urls(child, f"{path}.{name}"[-200:], is_url)


def _is_media_field(name: str) -> bool:
    return bool(_MEDIA_FIELD_PATTERN.fullmatch(name.casefold()))  # some servers match field names case-insensitively


def _is_url_field(name: str, value: Any) -> bool:
    """Return whether the field is `url`, or is `data` with a colon, which base64 never contains."""
    return name.casefold() == "url" or (name.casefold() == "data" and isinstance(value, str) and ":" in value)
