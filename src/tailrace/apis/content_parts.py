"""Reads message content parts for Chat Completions and Responses, and handles media for all APIs.

Chat Completions does not allow images in a tool result, so clients send them in a user message right after the result.
That message is merged into the result. As a new user turn it would make templates drop the current task's reasoning,
and rejecting it would end the conversation, since the user did not send it and cannot remove it.
"""

import json
from base64 import b64decode
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from tailrace.apis.request_limits import BoundedList
from tailrace.errors import RequestError
from tailrace.parsing.events import Notice
from tailrace.prompts.conversation import IMAGE_SENTINEL, Image, Message, MessageRole
from tailrace.prompts.history_repair import join_paragraphs, merge_messages
from tailrace.prompts.images import omit_media_part

_MEDIA_TYPES = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "audio_url": "audio",
    "input_audio": "audio",
    "video_url": "video",
    "input_video": "video",
    "file": "file",
    "input_file": "file",
}
_REASONING_PART_TYPES = frozenset({"thinking", "reasoning", "reasoning_text", "reasoning_content", "redacted_thinking"})
_FERNET_PREFIX = "gAAAAA"  # the prefix of OpenAI's encrypted content


class TextPart(Struct):
    text: str | None = None


class ImageUrl(Struct):
    url: str | None = None
    detail: str | None = None


class FilePart(Struct):
    filename: str | None = None
    file_data: str | None = None  # a data URL, or bare base64


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    image_url: str | ImageUrl | None = None
    detail: str | None = None
    file: FilePart | None = None  # Chat Completions nests the next two fields in this one
    filename: str | None = None
    file_data: str | None = None

    # Each vendor uses a different field for reasoning text.
    thinking: str | BoundedList[TextPart] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    summary: str | BoundedList[TextPart] | None = None

    @property
    def reasoning_text(self) -> str:
        """The reasoning text, or "" if it is opaque."""
        value = self.thinking or self.reasoning or self.reasoning_content or self.text or self.summary or ""
        return value if isinstance(value, str) else "\n".join(part.text for part in value if part.text)


Content = str | BoundedList[ContentPart] | None


@dataclass(slots=True)
class MediaCollector:
    """Collects the media of one message, and returns the placeholder text for each item."""

    notices: list[Notice]
    is_last_user: bool = False
    accepts_images: bool = True  # true only for user and tool messages
    images: list[Image] = field(default_factory=list)

    def add_image(self, path: str, url: str | None, detail: str | None = None) -> str:
        if not self.accepts_images:
            return self.omit_media("image", path)
        self.images.append(Image(url or "", path, detail or "", self.is_last_user))
        return IMAGE_SENTINEL

    def omit_media(self, media_type: str, path: str) -> str:
        return omit_media_part(media_type, path, self.notices, newest_user=self.is_last_user)


def read_text_content(content: Content, path: str, notices: list[Notice]) -> str:
    """Return the text of content that does not support images."""
    return _read_content(content, path, MediaCollector(notices, accepts_images=False))


def read_message(
    role: MessageRole,
    content: Content,
    path: str,
    notices: list[Notice],
    *,
    call_id: str = "",
    is_last_user: bool = False,
) -> Message:
    media = MediaCollector(notices, is_last_user, accepts_images=role in ("user", "tool"))
    text = _read_content(content, path, media)
    return Message(role, text, call_id=call_id, images=tuple(media.images))


def _read_content(content: Content, path: str, media: MediaCollector) -> str:
    if not isinstance(content, list):
        return content or ""
    return "\n".join(_read_part(part, f"{path}[{index}]", media) for index, part in enumerate(content))


def read_assistant_content(content: Content, path: str, notices: list[Notice]) -> Message:
    """Convert assistant content to a message. Reasoning parts become its `reasoning`."""
    if not isinstance(content, list):
        return Message("assistant", content or "")
    content_parts = [
        (f"{path}[{index}]", part) for index, part in enumerate(content) if part.type not in _REASONING_PART_TYPES
    ]
    text = "\n".join(
        _read_part(part, part_path, MediaCollector(notices, accepts_images=False)) for part_path, part in content_parts
    )
    return Message(
        "assistant",
        text,
        join_paragraphs(*(part.reasoning_text for part in content if part.type in _REASONING_PART_TYPES)),
    )


def _read_part(part: ContentPart, path: str, media: MediaCollector) -> str:
    if _MEDIA_TYPES.get(part.type) == "image":
        image = part.image_url if isinstance(part.image_url, ImageUrl) else ImageUrl(part.image_url)
        return media.add_image(path, image.url, image.detail or part.detail)
    if _MEDIA_TYPES.get(part.type) == "file":
        file = part.file or FilePart(part.filename, part.file_data)
        if file.file_data and (file_text := _decode_text_file(file.file_data)) is not None:
            return f"{file.filename}\n{file_text}" if file.filename else file_text
    if part.type in _MEDIA_TYPES:
        return media.omit_media(_MEDIA_TYPES[part.type], path)
    if part.type in _REASONING_PART_TYPES:
        return part.reasoning_text
    # codex labels inter-agent messages as encrypted, but only OpenAI's server actually encrypts them.
    text = {"refusal": part.refusal, "encrypted_content": part.encrypted_content}.get(part.type, part.text)
    if text is None:
        raise RequestError(f"{path}: a part of type {part.type!r} has no text", param=path)
    if part.type == "encrypted_content" and text.startswith(_FERNET_PREFIX):
        media.notices.append(Notice("item_skipped", f"{path}: {part.type}"))
        return "[encrypted content omitted]"
    return text


def _decode_text_file(file_data: str) -> str | None:
    """Return the text of a file, or None if it is binary. The content decides, since clients often mislabel files."""
    header, _, payload = file_data.partition(",") if file_data.startswith("data:") else (";base64", "", file_data)
    try:
        is_base64 = header.lower().endswith(";base64")
        data = b64decode("".join(payload.split()), validate=True) if is_base64 else unquote_to_bytes(payload)
        text = data.decode(json.detect_encoding(data))  # UTF-8, UTF-16 or UTF-32, without its byte order mark
    except ValueError:
        return None
    return None if "\0" in text or text.startswith("%PDF-") else text


def has_media(content: Content) -> bool:
    return isinstance(content, list) and any(part.type in _MEDIA_TYPES for part in content)


class HistoryBuilder:
    """Accumulates the messages of a request, merging follow-up media into the preceding tool result."""

    def __init__(self) -> None:
        self._message_groups: list[list[Message]] = []  # each group is merged into one message

    @property
    def ends_with_tool_result(self) -> bool:
        return bool(self._message_groups) and self._message_groups[-1][0].role == "tool"

    def add_messages(self, *messages: Message) -> None:
        self._message_groups += [[message] for message in messages]

    def extend_tool_result(self, message: Message) -> None:
        self._message_groups[-1].append(message)

    def add_user_message(self, content: Content, path: str, notices: list[Notice], *, is_last_user: bool) -> None:
        if self.ends_with_tool_result and has_media(content):
            self.extend_tool_result(read_message("tool", content, path, notices))
        else:
            self.add_messages(read_message("user", content, path, notices, is_last_user=is_last_user))

    def build_messages(self) -> Iterable[Message]:
        return (merge_messages(*group) for group in self._message_groups)
