"""The record schema, and its encoding and decoding. It does not import the parser or the server.

Later releases must read every record that this one writes. A field may be added if it has a default, and readers
ignore unknown fields. Any other change requires a new `VERSION`, and code that reads the old version.
"""

import json
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from tailrace.errors import SetupError

VERSION = 1


class RecordedError(Struct):
    """The error that was sent to the client."""

    message: str
    code: str | None = None
    param: str | None = None


class RecordedNotice(Struct):
    """A notice. `kind` is not validated, since later releases add kinds."""

    kind: str
    raw: str
    message: str
    tool_name: str = ""  # the tool that a buffered call named, if it was truncated or invalid


class RecordedText(Struct, tag_field="type"):
    text: str


class RecordedContent(RecordedText, tag="content"):
    pass


class RecordedReasoning(RecordedText, tag="reasoning"):
    pass


class RecordedToolCall(Struct, tag_field="type", tag="call"):
    name: str
    arguments: str
    status: Literal["complete", "cut", "invalid"]


class RecordedReply(Struct):
    """The reply that was sent to the client, in an API-independent format."""

    parts: list[RecordedContent | RecordedReasoning | RecordedToolCall] = []
    notices: list[RecordedNotice] = []
    finish_reason: str | None = None  # None if generation failed, or the client disconnected


class RecordedAttempt(Struct):
    """One generation of a reply that recovery changed. Its prompt is the start of the record's, plus a suffix."""

    shared_prompt_length: int = 0  # characters of `Record.prompt`
    prompt_suffix: str = ""  # the feedback, or the output that the attempt continues
    in_reasoning: bool = False  # replaces that of `Record.parser`
    chunks: list[str] = []
    end: Literal["stop", "length", "stop_sequence", "abort"] | None = None  # None if the engine was stopped first
    reply: RecordedReply = msgspec.field(default_factory=RecordedReply)  # as parsed, before recovery filtered it
    completion_tokens: int = 0
    failure: str | None = None  # such as `unknown_tool`
    action: str | None = None  # which started the next attempt, such as `feedback`
    has_result: bool = True  # False if an error or a disconnect ended it, so that `reply` is unknown


class RecordedChoice(Struct):
    """One reply to the request. Times are in seconds since the request arrived."""

    chunks: list[str] = []  # the raw output of the first attempt, as fed to the parser
    end: Literal["stop", "length", "stop_sequence", "abort"] | None = None  # None if the engine was stopped first
    reply: RecordedReply = msgspec.field(default_factory=RecordedReply)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    accepted_at: float | None = None
    first_token_at: float | None = None
    attempts: list[RecordedAttempt] = []  # all of them, or none if `reply` is the first attempt unchanged


class RecordedParserConfig(Struct):
    """The parser configuration. All fields except `stop` are arguments of `Parser`."""

    dialect: str | dict[str, Any]  # the name of a built-in dialect, or a serialized dialect
    tools: list[dict[str, Any]] = []
    in_reasoning: bool = False
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    unknown_tools: Literal["content", "call"] = "content"
    calls: Literal["live", "whole"] = "live"
    stop: list[str] = []


class Omission(Struct):
    """Describes data that was redacted, truncated or dropped from the record."""

    member: str  # the affected record field
    message: str


class Record(Struct, kw_only=True):
    tailrace_record: int = VERSION
    written_by: str = ""  # the tailrace version
    id: str
    time: str  # when the request arrived, in ISO 8601
    seconds: float = 0.0  # the request's duration
    route: str
    model: str | None = None
    key_name: str | None = None  # the name of the client's API key
    status: int
    error: RecordedError | None = None
    notices: list[RecordedNotice] = []  # about the request
    omitted: list[Omission] = []
    headers: dict[str, str] = {}
    request: dict[str, Any] | None = None  # the JSON body
    request_text: str | None = None  # replaces `request` if the body is not a JSON object, or is too long
    prompt: str | None = None  # None if tailrace did not render the prompt
    parser: RecordedParserConfig | None = None  # None if there was no raw output to parse
    mended: bool = False  # an upstream parsed the output first, so the chunks are only its content and calls
    choices: list[RecordedChoice] = []

    def is_omitted(self, field_name: str) -> bool:
        return any(omission.member == field_name for omission in self.omitted)


def is_record(value: object) -> bool:
    """Return whether decoded JSON has the version key of a record, of any version."""
    return isinstance(value, dict) and "tailrace_record" in value


def read_record(path: Path) -> Record:
    """Read the record at `path`. Raises `SetupError` with the file name and the cause."""
    try:
        return decode_record(path.read_bytes(), str(path))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error


def decode_record(data: bytes, name: str) -> Record:
    """Decode a record in any JSON encoding, with or without a byte order mark. `name` is used in error messages."""
    try:
        value = json.loads(data)
    except json.JSONDecodeError as error:
        location = f"line {error.lineno}, column {error.colno}"
        raise SetupError(f"{name} is not a record: it is not JSON, or is truncated ({location})") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"{name} is not a record: it is not UTF-8 text") from error
    except (RecursionError, ValueError) as error:
        raise SetupError(f"{name} is not a record: {error}") from error
    if not is_record(value):
        raise SetupError(f'{name} is not a record: it has no "tailrace_record". `tailrace serve --record` writes them')
    if isinstance(version := value["tailrace_record"], int) and version > VERSION:
        raise SetupError(f"{name} is a record of version {version}, and this release reads {VERSION}: upgrade tailrace")
    try:
        return msgspec.convert(value, Record)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise SetupError(f"{name} is a corrupt record: {error}") from error


def encode_record(record: Record) -> bytes:
    """Encode a record as UTF-8 JSON. A lone surrogate, which UTF-8 cannot encode, is written as a JSON escape."""
    text = json.dumps(msgspec.to_builtins(record), ensure_ascii=False, indent=1)
    return f"{text}\n".encode(errors="backslashreplace")
