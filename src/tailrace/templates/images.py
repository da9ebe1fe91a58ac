"""Detects how a chat template renders an image, by rendering probe conversations.

A multimodal template expects message content as a list of parts, and writes a *placeholder* for each image. The engine
later replaces it with the image tokens. The placeholder is the text that a second image adds to the output:

    one image     user: probebefore<image>probeafter
    two images    user: probebefore<image><image>probeafter

>>> from tailrace.templates.template import ChatTemplate
>>> source = "{% for m in messages %}{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}{% endfor %}"
>>> detect_image_capabilities(ChatTemplate(source)).placeholder
'<image>'
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tailrace.templates.probes import PROBE_TOOLS, TemplateProber, build_probe_messages
from tailrace.templates.template import ChatTemplate

_IMAGE_PARTS: tuple[Mapping[str, Any], ...] = ({"type": "image"}, {"type": "image_url", "image_url": {"url": "image"}})
_BEFORE, _AFTER = "probebefore", "probeafter"
_TAGS_PATTERN = re.compile(r"<.*>|\[.*\]", re.DOTALL)
_PART_REPR_PATTERN = re.compile(r"""type["']?:""")  # the template does not support parts and printed the list


@dataclass(frozen=True, slots=True)
class ImageCapabilities:
    placeholder: str
    part: Mapping[str, Any] | None = None  # the image content part; None if the placeholder is written as text
    in_results: bool = True  # renders images in tool results


def detect_image_capabilities(template: ChatTemplate) -> ImageCapabilities | None:
    """Return how `template` renders images, or None if it does not support them."""
    without_tools = TemplateProber(template, template.capabilities_without_tools.message_format, ())
    with_tools = TemplateProber(
        template, template.capabilities.message_format, PROBE_TOOLS if template.capabilities.tools else ()
    )
    for part in _IMAGE_PARTS:
        if placeholder := _extract_placeholder(
            _render_with_images(without_tools, "user", [part]), _render_with_images(without_tools, "user", [part, part])
        ):
            results = (
                _render_with_images(prober, "user call result", [part]) for prober in (without_tools, with_tools)
            )
            return ImageCapabilities(
                placeholder, part, all(_has_one_placeholder(result, placeholder) for result in results)
            )
    return None


def _render_with_images(prober: TemplateProber, script: str, images: list[Mapping[str, Any]]) -> str:
    """Render `script` with `images` between two probe words in the last message."""
    *earlier, last = build_probe_messages(script)
    content = [{"type": "text", "text": _BEFORE}, *images, {"type": "text", "text": _AFTER}]
    return prober.render([*earlier, {**last, "content": content}])


def _extract_placeholder(one_image: str, two_images: str) -> str:
    """Return the text that `two_images` adds to `one_image`.

    A repeated substring matches at several offsets. Prefer the whole text between the probe words, then complete tags.
    """
    size = len(two_images) - len(one_image)
    if size <= 0 or _AFTER not in one_image:
        return ""
    candidates = [
        two_images[offset : offset + size].strip()
        for offset in range(len(one_image) + 1)
        if two_images[:offset] + two_images[offset + size :] == one_image
    ]
    between = one_image.partition(_BEFORE)[2].partition(_AFTER)[0].strip()
    placeholder = between if between in candidates else next(filter(_TAGS_PATTERN.fullmatch, candidates), "")
    return "" if _PART_REPR_PATTERN.search(placeholder) else placeholder


def _has_one_placeholder(rendering: str, placeholder: str) -> bool:
    return rendering.count(placeholder) == 1 and _BEFORE in rendering and _AFTER in rendering
