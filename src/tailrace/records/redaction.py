"""Redacts a record before it is written: masks API keys, drops large media, and truncates long fields.

Each change is listed in `omitted`, so that the redacted data is not mistaken for the original.
"""

import json
import re
from collections.abc import Callable, Collection
from itertools import accumulate, pairwise
from typing import Any

from msgspec import to_builtins

from tailrace.records.schema import Omission, Record, RecordedAttempt, RecordedChoice, RecordedToolCall

MAX_CHARACTERS = 2_000_000  # for each of the request, the prompt and the tools
MAX_MEDIA_CHARACTERS = 2**16  # characters in one image, audio clip or file
MIN_KEY_LENGTH = 8  # a shorter key may be an ordinary word, and masking it would corrupt the text

_EDGE_LENGTH = 100_000
_MEDIA_PREFIX = re.compile(r"data:[^,\s]{0,200},|[A-Za-z0-9+/]{256}")  # the start of a data URL, or of bare base64
_MEDIA_FIELDS = frozenset({"url", "image_url", "data", "file_data"})


def redact_record(record: Record, keys: Collection[str], credentials: Collection[str]) -> None:
    """Redact `record` in place.

    `keys` are the server's API keys, and are masked everywhere. Both they and the client's `credentials` are masked
    in the request's metadata (id, headers and error), where masking a short key cannot corrupt any text.
    """
    _mask_metadata(record, [*keys, *(credential for credential in credentials if len(credential) >= MIN_KEY_LENGTH)])
    _mask_texts(record, [key for key in keys if len(key) >= MIN_KEY_LENGTH])
    _drop_large_media(record)
    _truncate_long_fields(record)


def _mask_keys(text: str, keys: Collection[str]) -> str:
    """Replace each key with as many asterisks, so that every chunk keeps its length."""
    for key in keys:
        for variant in (key, json.dumps(key)[1:-1]):
            text = text.replace(variant, "*" * len(variant))
    return text


def _mask_metadata(record: Record, keys: Collection[str]) -> None:
    record.id = _mask_keys(record.id, [key for key in keys if len(key) >= MIN_KEY_LENGTH])
    record.headers = {name: _mask_keys(value, keys) for name, value in record.headers.items()}
    if record.error:
        record.error.message = _mask_keys(record.error.message, keys)
        record.error.param = record.error.param and _mask_keys(record.error.param, keys)


def _mask_texts(record: Record, keys: Collection[str]) -> None:
    """Mask `keys` in the request, prompt and output. An agent may print its environment, and the model repeat it."""
    masked_fields = set()

    def create_masker(field_name: str) -> Callable[[str], str]:
        def mask_text(text: str) -> str:
            if (masked := _mask_keys(text, keys)) != text:
                masked_fields.add(field_name)
            return masked

        return mask_text

    if not keys:
        return
    for field_name in ("request", "request_text", "prompt"):
        setattr(record, field_name, _map_strings(getattr(record, field_name), create_masker(field_name)))
    mask_text = create_masker("output")
    if record.parser:
        record.parser.tools = _map_strings(record.parser.tools, mask_text)
        record.parser.stop = _map_strings(record.parser.stop, mask_text)
    attempts = [attempt for choice in record.choices for attempt in choice.attempts]
    outputs: list[RecordedChoice | RecordedAttempt] = [*record.choices, *attempts]
    for notice in (*record.notices, *(notice for output in outputs for notice in output.reply.notices)):
        notice.raw, notice.message = mask_text(notice.raw), mask_text(notice.message)
        notice.tool_name = mask_text(notice.tool_name)
    for output in outputs:
        _mask_choice(output, mask_text)
    for attempt in attempts:
        attempt.prompt_suffix = mask_text(attempt.prompt_suffix)
    record.omitted += [
        Omission(field_name, f"An API key in the {field_name} was masked.") for field_name in sorted(masked_fields)
    ]


def _mask_choice(choice: RecordedChoice | RecordedAttempt, mask: Callable[[str], str]) -> None:
    text = mask("".join(choice.chunks))  # a key can span several chunks
    choice.chunks = [text[start:stop] for start, stop in pairwise(accumulate(map(len, choice.chunks), initial=0))]
    for part in choice.reply.parts:
        if isinstance(part, RecordedToolCall):
            part.name, part.arguments = mask(part.name), mask(part.arguments)
        else:
            part.text = mask(part.text)


def _map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {transform(name): _map_strings(field_value, transform) for name, field_value in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, transform) for item in value]
    return transform(value) if isinstance(value, str) else value


def _drop_large_media(record: Record) -> None:
    count, stack = 0, list[Any]([record.request])
    while stack:
        value = stack.pop()
        if isinstance(value, list):
            stack += value
        elif isinstance(value, dict):
            stack += value.values()
            for name in _MEDIA_FIELDS.intersection(value):
                if (
                    isinstance(text := value[name], str)
                    and len(text) > MAX_MEDIA_CHARACTERS
                    and _MEDIA_PREFIX.match(text)
                ):
                    value[name] = text[:40] + _format_omission_marker(len(text) - 40)
                    count += 1
    if count:
        record.omitted.append(
            Omission("request", f"Large images or other media were left out of the request ({count}).")
        )


def _truncate_long_fields(record: Record) -> None:
    if record.request is not None and len(text := json.dumps(record.request, ensure_ascii=False)) > MAX_CHARACTERS:
        record.request, record.request_text = None, text
    for field_name, name in (("request_text", "request"), ("prompt", "prompt")):
        if len(text := getattr(record, field_name) or "") > MAX_CHARACTERS:
            setattr(record, field_name, _truncate_middle(text, _EDGE_LENGTH))
            message = f"The {name} had {len(text):,} characters, so only its start and its end were kept."
            record.omitted.append(Omission(name, message))
    if record.parser and len(json.dumps(to_builtins(record.parser), ensure_ascii=False)) > MAX_CHARACTERS:
        record.parser = None
        record.omitted.append(Omission("parser", "The tools were too long to keep."))
    record.headers = {name: _truncate_middle(value, 200) for name, value in record.headers.items()}
    if record.error:
        record.error.message = _truncate_middle(record.error.message, 2000)
        record.error.param = record.error.param and _truncate_middle(record.error.param, 200)


def _truncate_middle(text: str, length: int) -> str:
    return (
        text
        if len(text) <= 3 * length
        else text[:length] + _format_omission_marker(len(text) - 2 * length) + text[-length:]
    )


def _format_omission_marker(length: int) -> str:
    return f"[tailrace left out {length:,} characters]"
