"""Redacts secrets from the errors in a proxied response body with status 200. Model output is never altered."""

import re
from collections.abc import AsyncIterator, Sequence

from tailrace.engines.upstream.errors import is_valid_output, replace_secrets

_MAX_ERROR_BYTES = 2**16  # a longer line or JSON body is relayed unchanged, so that buffering is bounded
_ERROR_NAME_PATTERN = re.compile(rb"event: *error\s*")


async def redact_error_events(
    chunks: AsyncIterator[bytes], content_type: str, secrets: Sequence[str]
) -> AsyncIterator[bytes]:
    """Relay `chunks` with `secrets` replaced in errors. The unit is a line of a stream, or an entire JSON body."""
    is_json_body = content_type.startswith("application/json")
    redactor, buffered, is_oversized = _LineRedactor(secrets), bytearray(), False
    async for chunk in chunks:
        is_json_body = is_json_body and not (chunk.startswith(b"data:") and not buffered)  # a mislabelled stream
        complete_length = 0 if is_json_body else max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        if complete_length:
            lines = (bytes(buffered) + chunk[:complete_length]).splitlines(keepends=True)
            yield b"".join([*lines[:is_oversized], *map(redactor.redact_line, lines[is_oversized:])])
            buffered, is_oversized = bytearray(), False
        buffered += chunk[complete_length:]
        if is_oversized or len(buffered) > _MAX_ERROR_BYTES:
            yield bytes(buffered)
            buffered, is_oversized = bytearray(), True
    if buffered:
        yield redactor.redact_line(bytes(buffered))


class _LineRedactor:
    def __init__(self, secrets: Sequence[str]) -> None:
        self._secrets = secrets
        self._needles = [b"***", *(secret.encode() for secret in secrets)]
        self._is_in_error_event = False

    def redact_line(self, line: bytes) -> bytes:
        if line.startswith(b"event:"):
            self._is_in_error_event = bool(_ERROR_NAME_PATTERN.fullmatch(line))
        if not any(needle in line for needle in self._needles):
            return line
        if not self._is_in_error_event and is_valid_output(line.removeprefix(b"data:")):
            return line
        return replace_secrets(line.decode(errors="replace"), self._secrets).encode()
