"""Moves a conversation's images to where the template can render them, or replaces them with an omission note.

Message content has an `IMAGE_SENTINEL` for each image, so every history repair moves images along with their text.
Just before rendering, the sentinels become content parts, and the template writes its placeholder for each. For a
template that does not support images in tool results:

    input     user, assistant (call), result "Saved. IMAGE"
    output    user, assistant (call), result "Saved. [image in the next message]", user "Images from ...: IMAGE"
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from tailrace.errors import RequestError, TemplateError
from tailrace.parsing.events import Notice
from tailrace.prompts.conversation import IMAGE_SENTINEL, Image, Message, split_at_images
from tailrace.prompts.history_notices import HistoryChanges
from tailrace.prompts.history_repair import pair_results
from tailrace.prompts.prompt import Prompt
from tailrace.prompts.token_escape import ControlTokenEscaper, apply_trust_markers, escape_for_text_engine, wrap_trusted
from tailrace.templates.images import ImageCapabilities

_MOVED_IMAGE_TEXT = "[image in the next message]"
_RESULT_IMAGES_HEADER = "Images from the tool results above:"


def omit_media_part(media_type: str, path: str, notices: list[Notice], *, newest_user: bool) -> str:
    """Return the text that replaces an unsupported media part. Raises `RequestError` if `is_last_user` is true.

    Rejecting a part in an older message would make every later request in the conversation fail.
    """
    if newest_user:
        raise RequestError(f"{path}: this server reads only text, not {media_type} parts", param=path)
    notices.append(Notice("media_omitted", path))
    return f"[{media_type} omitted]"


def omit_images(message: Message, notices: list[Notice]) -> Message:
    """Return `message` without the images that were not loaded."""
    if not message.images:
        return message

    def get_replacement(image: Image) -> str:
        return (
            IMAGE_SENTINEL if image.media else omit_media_part("image", image.path, notices, newest_user=image.is_new)
        )

    first, *rest = message.content.split(IMAGE_SENTINEL)
    content = first + "".join(get_replacement(image) + text for image, text in zip(message.images, rest, strict=True))
    return replace(message, content=content, images=tuple(image for image in message.images if image.media))


class ImageFormatter:
    def __init__(self, capabilities: ImageCapabilities) -> None:
        self._capabilities = capabilities
        self.placeholder = capabilities.placeholder
        # The first tag is escaped like a control token, so request text cannot contain the whole placeholder.
        self.marker = (
            "".join(capabilities.placeholder.partition(">")[:2])
            if capabilities.placeholder[:1] == "<"
            else capabilities.placeholder
        )

    def arrange_images(self, messages: list[Message], changes: HistoryChanges) -> list[Message]:
        """Return `messages` with the images in the order in which they will be rendered."""
        if not any(message.images for message in messages):
            return messages
        paired = pair_results(messages, changes)
        return paired if self._capabilities.in_results else list(_move_images_after_results(paired, changes))

    def build_content(self, text: str) -> str | list[Mapping[str, Any]]:
        """Convert message text to template input: a taint-tracked string, or content parts if it has images."""
        if IMAGE_SENTINEL not in text:
            return apply_trust_markers(text)
        texts = split_at_images(text)
        if self._capabilities.part is None:
            return apply_trust_markers(wrap_trusted(self.placeholder).join(texts))
        parts = [
            part
            for item in texts
            for part in (self._capabilities.part, {"type": "text", "text": apply_trust_markers(item)})
        ]
        return [part for part in parts[1:] if part.get("text") != ""]

    def attach_media(self, prompt: Prompt, messages: Sequence[Message], escaper: ControlTokenEscaper) -> Prompt:
        """Return `prompt`, whose text is still escaped, with the images of `messages` attached."""
        media = tuple(image.media for message in messages for image in message.images if image.media)
        if not media:
            return prompt
        texts = tuple(map(escape_for_text_engine, prompt.text.split(self.placeholder)))
        if len(texts) != len(media) + 1:
            raise TemplateError(f"the chat template renders {len(texts) - 1} of the {len(media)} images")
        return replace(prompt, media=media, around_media=texts, placeholder_ids=escaper.encode(self.placeholder))


def _move_images_after_results(messages: Sequence[Message], changes: HistoryChanges) -> Iterator[Message]:
    for are_results, group in groupby(messages, key=lambda message: message.role == "tool"):
        grouped_messages = list(group)
        if are_results and (images := tuple(image for result in grouped_messages for image in result.images)):
            changes.add("images_moved")
            yield from (
                replace(item, content=item.content.replace(IMAGE_SENTINEL, _MOVED_IMAGE_TEXT), images=())
                for item in grouped_messages
            )
            yield Message("user", _RESULT_IMAGES_HEADER + IMAGE_SENTINEL * len(images), images=images)
        else:
            yield from grouped_messages
