"""The public functions for dialect detection. Each imports its implementation lazily."""

import re
from collections.abc import Mapping
from typing import Any

from tailrace.errors import TemplateError
from tailrace.parsing.dialect import Dialect
from tailrace.templates.template import ChatTemplate

_MODEL_NAME_PATTERN = re.compile(r"[\w.:@~/\\-]{1,300}")


def detect(template_source: str, *, response_template: Mapping[str, Any] | None = None) -> Dialect | None:
    """Return the dialect that the server would use for a model, unless it would have to infer one.

    That is a registered dialect, with the template's own format variant first and a fine-tune's reasoning markers
    added. If none matches, it is the dialect that `response_template` describes.

    Args:
        template_source: The model's chat template, as Jinja source.
        response_template: The value of that name in the model's `tokenizer_config.json`, if it has one.

    Returns:
        The dialect, or None if none matches or the template cannot render. `learn` reports the reason.

    Raises:
        ValueError: `template_source` is a model's name or a path, and not a template.
        TypeError: `template_source` is not a string, or `response_template` is not a mapping.

    Example:
        With transformers, the template is `tokenizer.chat_template`. This small one writes calls as Mistral does:

        >>> template = (
        ...     "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        ...     "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
        ... )
        >>> detect(template).name
        'mistral'
    """
    from tailrace.dialect_detection.resolver import find_known_dialect

    try:
        return find_known_dialect(_build_chat_template(template_source, response_template))
    except TemplateError:
        return None


def learn(template_source: str, *, response_template: Mapping[str, Any] | None = None) -> Dialect:
    """Infer a new dialect from a model's templates, whether or not a registered one matches.

    `response_template` is used if possible. Otherwise the dialect is inferred from the chat template.

    Args:
        template_source: The model's chat template, as Jinja source. It may be empty if there is a response template.
        response_template: The value of that name in the model's `tokenizer_config.json`, if it has one.

    Returns:
        A dialect that is named `declared` if it came from the response template, and `learned` if not.

    Raises:
        ValueError: Neither template yields a dialect. The message gives the reason.
        TypeError: `template_source` is not a string, or `response_template` is not a mapping.

    Example:
        >>> template = (
        ...     "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        ...     "<use={{ c.function.name }}>{{ c.function.arguments | tojson }}</use>{% endfor %}{% endfor %}"
        ... )
        >>> frame = learn(template).calls[0]
        >>> frame.head, frame.body, frame.closer
        ('<use={name}>', Json(), '</use>')
    """
    from tailrace.dialect_detection.resolver import derive_dialect

    return derive_dialect(_build_chat_template(template_source, response_template)).dialect


def guess(text: str) -> list[Dialect]:
    """Return the registered dialects that could have produced a captured reply, best match first.

    The reply may be truncated, may start inside reasoning that its prompt opened, and may keep its end token. Many
    families share `<think>` or `<tool_call>`, so prefer `detect` if you have the model's chat template.

    Args:
        text: One reply as the model wrote it, with its special tokens.

    Returns:
        The dialects whose markup occurs in `text`. The list is empty for plain text.

    Raises:
        TypeError: `text` is not a string.

    Example:
        >>> guess('[TOOL_CALLS]tide[ARGS]{"port": "Wick"}')[0].name
        'mistral'
        >>> guess("High tide is at noon.")
        []
    """
    from tailrace.dialect_detection.output_matcher import guess_dialects

    if not isinstance(text, str):
        raise TypeError(f"text must be a str, not {type(text).__name__}")
    return [candidate.dialect for candidate in guess_dialects(text)]


def _build_chat_template(source: str, response_template: object) -> ChatTemplate:
    if not isinstance(source, str):
        raise TypeError(f"template_source must be a str of Jinja source, not {type(source).__name__}")
    if not (response_template is None or isinstance(response_template, Mapping)):
        raise TypeError(f"response_template must be a mapping, not {type(response_template).__name__}")
    if response_template is None and _MODEL_NAME_PATTERN.fullmatch(source.strip()):
        raise ValueError(
            f"template_source must be a chat template's Jinja source, but {source.strip()!r} looks like a model's name "
            "or a path: pass tokenizer.chat_template, or the text of chat_template.jinja"
        )
    return ChatTemplate(source.removeprefix("\ufeff"), response_template=response_template)
