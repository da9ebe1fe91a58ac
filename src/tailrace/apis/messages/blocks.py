"""Converts Anthropic messages, which are lists of content blocks, to internal `Message` objects.

Anthropic puts tool results inside a user turn, whereas chat templates expect one message per result. A user turn
of `[tool_result, tool_result, text]` therefore becomes two tool messages and a user message. An assistant turn becomes
one message. Each block is paired with its path in the request, for use in errors and notices.
"""

from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from tailrace.apis.content_parts import HistoryBuilder, MediaCollector
from tailrace.apis.request_fields import OutputFormat, build_past_call
from tailrace.apis.request_limits import BoundedList
from tailrace.apis.writer_utils import decode_reasoning
from tailrace.errors import RequestError
from tailrace.parsing.events import Notice
from tailrace.prompts.conversation import Message
from tailrace.repair.signed_reasoning import split_signed_payload

_TOOL_CHANGE_TYPES = ("tool_addition", "tool_removal")
_SYSTEM_BLOCK_TYPES = ("text", *_TOOL_CHANGE_TYPES)


class BlockSource(Struct):
    type: str | None = None
    data: str | None = None
    media_type: str | None = None
    url: str | None = None
    content: "str | BoundedList[ContentBlock] | None" = None


class ContentBlock(Struct):
    """The union of the fields of all block types, so that a history with unknown block types still decodes."""

    type: str
    text: str | None = None
    thinking: str | None = None
    reasoning: str | None = None
    signature: str | None = None
    data: Any = None  # redacted_thinking
    cache_control: dict[str, Any] | None = None

    # tool_use
    id: str | None = None
    name: str | None = None
    input: Any = None

    # tool_result, and tool_reference within one
    tool_use_id: str | None = None
    content: "str | BoundedList[ContentBlock] | ContentBlock | None" = None
    is_error: bool | None = None
    status: str | None = None
    tool_name: str | None = None

    tool: Any = None  # tool_addition and tool_removal

    # image, document and search_result
    source: BlockSource | str | None = None
    title: str | None = None
    context: str | None = None


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class AnthropicMessage(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | BoundedList[ContentBlock] | None = None
    clear_at: str | None = None
    output_config: OutputConfig | None = None


_Content = str | list[ContentBlock] | ContentBlock | None
_BlocksWithPaths = list[tuple[str, ContentBlock]]  # (path in the request, block)


def read_messages(system: _Content, turns: list[AnthropicMessage], notices: list[Notice]) -> list[Message]:
    last_user_index = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    history = HistoryBuilder()
    history.add_messages(*_read_system_blocks(_attach_paths(system, "system"), notices))
    for index, turn in enumerate(turns):
        blocks = _attach_paths(turn.content, f"messages[{index}].content")
        if turn.output_config and turn.output_config.effort:
            notices.append(Notice("not_applied", f"messages[{index}].output_config"))
        if turn.role == "assistant":
            history.add_messages(_read_assistant_blocks(blocks, notices))
        elif turn.role == "user":
            _read_user_blocks(blocks, history, notices, is_last_user=index == last_user_index)
        else:
            has_expired = turn.clear_at == "next_user_message" and index < last_user_index
            if not has_expired:
                history.add_messages(*_read_system_blocks(blocks, notices))
    return list(history.build_messages())


def find_tool_changes(system: _Content, turns: list[AnthropicMessage]) -> _BlocksWithPaths:
    """Return the `tool_addition` and `tool_removal` blocks of the system messages, in order."""
    blocks = _attach_paths(system, "system")
    for index, turn in enumerate(turns):
        if turn.role == "system":
            blocks += _attach_paths(turn.content, f"messages[{index}].content")
    return [(path, block) for path, block in blocks if block.type in _TOOL_CHANGE_TYPES]


def _attach_paths(content: _Content, path: str) -> _BlocksWithPaths:
    if isinstance(content, list):
        return [(f"{path}[{index}]", block) for index, block in enumerate(content)]
    return [(path, content if isinstance(content, ContentBlock) else ContentBlock("text", text=content or ""))]


def _get_cache_control(blocks: _BlocksWithPaths) -> dict[str, Any] | None:
    return next(filter(None, (block.cache_control for _, block in reversed(blocks))), None)


def _build_skipped_block_notice(path: str) -> Notice:
    return Notice("not_applied", path, f"The block at {path} was not shown to the model, because of its type.")


def _read_system_blocks(blocks: _BlocksWithPaths, notices: list[Notice]) -> list[Message]:
    notices += [_build_skipped_block_notice(path) for path, block in blocks if block.type not in _SYSTEM_BLOCK_TYPES]
    text = _read_text([(path, block) for path, block in blocks if block.type == "text"], MediaCollector(notices))
    return [Message("system", text, cache_control=_get_cache_control(blocks))] if text else []


def _read_assistant_blocks(blocks: _BlocksWithPaths, notices: list[Notice]) -> Message:
    """Convert an assistant turn. Text blocks are joined with no separator: they are slices of one text."""
    texts, reasoning_parts, calls, signed_fields = [], [], [], ""
    for path, block in blocks:
        encoded_reasoning, block_signed_fields = split_signed_payload(
            block.data if isinstance(block.data, str) else block.signature
        )
        signed_fields = block_signed_fields or signed_fields
        if block.type == "text":
            texts.append(require_field(block.text, f"{path}.text"))
        elif block.type in ("thinking", "reasoning"):
            reasoning_parts.append(
                block.thinking or block.reasoning or block.text or decode_reasoning(encoded_reasoning)
            )
        elif block.type == "tool_use":
            calls.append(build_past_call(block.id, require_field(block.name, f"{path}.name"), block.input))
        elif block.type != "redacted_thinking":  # ours contains only signed fields; Anthropic's is opaque
            notices.append(_build_skipped_block_notice(path))
    return Message(
        "assistant",
        "".join(texts),
        "".join(reasoning_parts),
        tuple(calls),
        signed_fields=signed_fields,
        cache_control=_get_cache_control(blocks),
    )


def _read_user_blocks(
    blocks: _BlocksWithPaths, history: HistoryBuilder, notices: list[Notice], *, is_last_user: bool
) -> None:
    # Content next to a tool result may also be tool output. The user cannot remove it, so it must not be rejected.
    is_next_to_result = history.ends_with_tool_result or any(block.type == "tool_result" for _, block in blocks)
    if not blocks:
        history.add_messages(Message("user"))
    for are_results, grouped in groupby(blocks, key=lambda entry: entry[1].type == "tool_result"):
        group = list(grouped)
        if are_results:
            history.add_messages(*(_read_tool_result(block, path, notices) for path, block in group))
        elif history.ends_with_tool_result and all(block.type in ("image", "document") for _, block in group):
            history.extend_tool_result(
                _read_text_and_images(group, notices)
            )  # results can contain images here, so text is the user's
        else:
            history.add_messages(
                _read_text_and_images(group, notices, is_last_user=is_last_user and not is_next_to_result)
            )


def _read_tool_result(block: ContentBlock, path: str, notices: list[Notice]) -> Message:
    message = _read_text_and_images(_attach_paths(block.content, f"{path}.content"), notices)
    text = message.content
    has_failed = block.is_error or block.status == "failed"
    if has_failed and not text.lower().startswith("error"):
        text = f"Error: {text}" if text else "Error"  # templates have no `is_error` field
    return Message(
        "tool",
        text,
        call_id=block.tool_use_id or "",
        images=message.images,
        cache_control=block.cache_control or message.cache_control,
    )


def _read_text_and_images(blocks: _BlocksWithPaths, notices: list[Notice], *, is_last_user: bool = False) -> Message:
    """Convert the blocks of a user turn or a tool result to a message with text and images."""
    media = MediaCollector(notices, is_last_user)
    text = _read_text(blocks, media)
    return Message("user", text, images=tuple(media.images), cache_control=_get_cache_control(blocks))


def _read_text(blocks: _BlocksWithPaths, media: MediaCollector) -> str:
    return "\n".join(text for path, block in blocks for text in _extract_block_texts(block, path, media) if text)


def _extract_block_texts(block: ContentBlock, path: str, media: MediaCollector) -> list[str | None]:
    def read_nested_text(content: _Content, field_name: str) -> str:
        return _read_text(_attach_paths(content, f"{path}.{field_name}"), media)

    match block:
        case ContentBlock(type="text"):
            return [require_field(block.text, f"{path}.text")]
        case ContentBlock(type="document", source=BlockSource(type="text", data=text)):
            return [block.title, block.context, text]
        case ContentBlock(type="document", source=BlockSource(type="content", content=content)):
            return [block.title, block.context, read_nested_text(content, "source.content")]
        case ContentBlock(type="search_result", source=str(url)):
            return [block.title, url, read_nested_text(block.content, "content")]
        case ContentBlock(type="tool_reference"):
            return [block.tool_name]
        case ContentBlock(type="image", source=BlockSource(data=str(data), media_type=media_type)):
            return [media.add_image(path, f"data:{media_type or ''};base64,{data}")]
        case ContentBlock(type="image", source=source):
            return [media.add_image(path, source.url if isinstance(source, BlockSource) else source)]
    return [media.omit_media(block.type, path)]


def require_field(value: str | None, path: str) -> str:
    if value is None:
        raise RequestError(f"{path}: this field is required", param=path)
    return value
