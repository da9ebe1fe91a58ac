r"""Converts a checkpoint's `response_template` to a dialect.

A response template tells transformers what to extract from a reply, and transformers discards the rest. tailrace
discards nothing, so a dialect must also name the markup that the response template skips. For example, the field

    "tool_calls": {"open_pattern": "<use name=\"(?P<name>\\w+)\">", "close": "</use>", "content": "json", ...}

yields `Frame('<use name="{name}">', Json(), "</use>")`. If the model writes `<uses>` and `</uses>` around its calls,
those would leak into the content. So there are three steps:

1. The fields become spans and a frame, and the end tags that end a turn become end tokens.
2. If the chat template renders calls, the text that it renders around one completes the frame.
3. The result is kept only if it parses the chat template's turns back to their messages. With no such turns, it must
   round-trip the output of tailrace's writer.

For the `tool_calls` field, the parser determines the body, and the transform says where the name is:

| Parser | The name is | Body |
|---|---|---|
| `json` | in the object, or in each object of a list | `Envelope` |
| `json` | a group of the start tag | `Json`, `Gemma` if strings have a delimiter, `Envelope` if it starts an object |
| `xml-inline` | a group of the start tag | `Tags`, `NestedTags`, or `Python` if the start tag ends in `[name(` |
| `python-call-list` | in each call | `Python` |
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tailrace.dialect_detection.affixes import TAG
from tailrace.dialect_detection.body_inference import complete_body
from tailrace.dialect_detection.inference import VERIFICATION_CASES, add_turn_conventions, check_turn, verify_dialect
from tailrace.dialect_detection.marker_inference import build_per_call_frame, infer_frame
from tailrace.dialect_detection.probe_renderer import (
    PLAIN_CALL,
    PROBE_ANSWER,
    PROBE_REASONING,
    SECOND_CALL,
    ProbeRenderer,
    RenderedTurn,
    build_probe_tools,
)
from tailrace.dialect_detection.regex_expansion import expand_regex
from tailrace.dialect_detection.response_template import (
    ResponseTemplate,
    TemplateField,
    get_placeholder_path,
    parse_response_template,
    require_object,
)
from tailrace.dialect_detection.template_matcher import list_frame_markers
from tailrace.dialects.registry import DECLARED
from tailrace.dialects.writer import write_calls, write_reply
from tailrace.errors import DialectInferenceError
from tailrace.parsing.dialect import Body, Dialect, Envelope, Frame, Gemma, Json, NestedTags, Python, Span, Tags
from tailrace.parsing.markers import SLOT, Marker, get_canonical_marker, get_marker_variants
from tailrace.parsing.reply import Call

_GROUP = re.compile(r"\{(\w+)\}")
_ELEMENT = re.compile(r"<([A-Za-z][\w:.-]*)(?:[= ][^<>]*)?>\s*\Z")
_ENVELOPE_START = re.compile(r'\{\s*"(\w+)":\s*"\{name\}",\s*"(\w+)":\s*\Z')
_LIST_START = "[{name}("


def convert_calls_field(field: TemplateField) -> Frame:
    """Convert the `tool_calls` field to a frame. Raises `DialectInferenceError` if no frame can express it."""
    name, arguments = _get_transform_paths(field)
    wrapper = (
        Span(build_delimiter_marker(field.start_tags), build_delimiter_marker(field.end_tags))
        if get_marker_variants(tuple(field.start_tags))
        else None
    )
    if field.parser == "python-call-list":
        return Frame("{name}", Python(), wrapper=wrapper, layout="list", separator=", ")
    if field.parser not in ("json", "xml-inline"):
        raise DialectInferenceError(f"its calls are read by {field.parser!r}, which corresponds to no body type")
    if arguments == "content" and not field.is_list:
        return _build_named_frame(field, name)
    body = _build_envelope(field, name, arguments)
    if field.is_list:
        return Frame("", body, wrapper=wrapper, layout="list", separator=", ")
    return Frame("", body, wrapper=wrapper)


def extract_wrapper(frame: Frame) -> Frame:
    """Return `frame` with its outermost tag as a wrapper, and with the end tag that its header implies.

    transformers skips the text between a body's tags, so a response template often leaves `</function>` out.
    """
    if frame.wrapper or not isinstance(frame.head, str) or not isinstance(frame.closer, str):
        return frame
    frame = build_per_call_frame(frame.head, frame.body, frame.closer, frame.separator)
    element = _ELEMENT.search(get_canonical_marker(frame.head))
    lacks_end_tag = frame.wrapper is not None and not frame.closer
    if element and lacks_end_tag and frame.body._value_tags:
        return replace(frame, closer=f"</{element[1]}>") if SLOT.search(element[0]) else frame
    return frame


def build_delimiter_marker(texts: Iterable[str], slots: Mapping[str, str] | None = None) -> Marker:
    """Build a marker from a delimiter's variants. `slots` maps a group to its slot; any other group is `{id}`."""

    def replace_group(group: re.Match[str]) -> str:
        return (slots or {}).get(group[1]) or (group[0] if group[1] in ("n", "any") else "{id}")

    distinct: dict[str, str] = {}
    for text in texts:
        distinct.setdefault("".join(text.split()), _GROUP.sub(replace_group, text))
    if any(text.strip() not in ("", "{name}") and not SLOT.sub("", text).strip() for text in distinct.values()):
        raise DialectInferenceError("one of its delimiters has no fixed text")
    blank = distinct.pop("", None)
    marker = (*distinct.values(), *([""] if blank is not None else []))
    return marker if len(marker) > 1 else "".join(marker)


def _get_transform_paths(field: TemplateField) -> tuple[str, str]:
    """Return the paths from which the transform takes a call's name and arguments."""
    call = field.transform
    if isinstance(call, Mapping):
        call = call.get("function", call)
    if call is None or get_placeholder_path(call):
        root_path = get_placeholder_path(call) or "content"
        return f"{root_path}.name", f"{root_path}.arguments"
    if (
        isinstance(call, Mapping)
        and get_placeholder_path(call.get("name"))
        and get_placeholder_path(call.get("arguments"))
    ):
        return get_placeholder_path(call["name"]), get_placeholder_path(call["arguments"])
    raise DialectInferenceError("the transform of its calls does not give a name and arguments")


def _build_envelope(field: TemplateField, name: str, arguments: str) -> Envelope:
    """Build the envelope whose fields the paths name. In a list, a path is relative to the item."""
    call_id = get_placeholder_path(field.transform.get("id")) if isinstance(field.transform, Mapping) else ""
    path_pattern = re.compile(r"(\w+)" if field.is_list else r"content\.(\w+)")
    field_names = [match[1] if (match := path_pattern.fullmatch(path)) else "" for path in (name, arguments, call_id)]
    if not all(field_names[:2]):
        raise DialectInferenceError("a call's name and arguments are not fields of the same object")
    if field.parser != "json" or field.options.get("string_delims"):
        raise DialectInferenceError("a call's name is inside a body that is not JSON")
    return Envelope(field_names[0], field_names[1], field_names[2])


def _build_named_frame(field: TemplateField, group: str) -> Frame:
    """Build a frame whose start tag contains the name, in the regex group `group`."""
    headers = get_marker_variants(build_delimiter_marker(field.start_tags, {group: "{name}"}))
    if not headers or not all("{name}" in header for header in headers):
        raise DialectInferenceError(f"the start tag of its calls has no group named {group!r}")
    end_tags = get_marker_variants(build_delimiter_marker(field.end_tags))
    if headers[0].endswith(_LIST_START):
        wrapper = Span(headers[0].removesuffix(_LIST_START), "".join(end_tags[:1]).lstrip(")]"))
        return Frame("{name}", Python(), wrapper=wrapper if wrapper.opener else None, layout="list", separator=", ")
    if envelope_match := _ENVELOPE_START.search(headers[0]):
        wrapper = Span(headers[0][: envelope_match.start()], "".join(end_tags[:1]).lstrip().removeprefix("}"))
        return Frame(
            "",
            Envelope(envelope_match[1], envelope_match[2]),
            wrapper=wrapper if get_marker_variants(wrapper.opener) else None,
        )
    body = _build_json_body(field) if field.parser == "json" else _build_tag_body(field)
    if section_start_tag := _find_optional_affix(headers, at_start=True):
        section_end_tag = _find_optional_affix(end_tags, at_start=False)
        end_tag = build_delimiter_marker(end_tags[1:] if section_end_tag else end_tags)
        return Frame(headers[1], body, end_tag, wrapper=Span(section_start_tag, section_end_tag), layout="section")
    return Frame(headers if len(headers) > 1 else headers[0], body, build_delimiter_marker(field.end_tags))


def _find_optional_affix(texts: Sequence[str], *, at_start: bool) -> str:
    """Return the affix that only the first of two variants has. It occurs once per section, so it is a wrapper."""
    if len(texts) != 2:
        return ""
    part = texts[0].removesuffix(texts[1]) if at_start else texts[0].removeprefix(texts[1])
    return "" if part == texts[0] or SLOT.search(part) else part


def _build_json_body(field: TemplateField) -> Body:
    match field.options.get("string_delims") or []:
        case []:
            return Json()
        case [[str(start_tag), str(end_tag)]] if start_tag == end_tag and start_tag.strip():
            return Gemma(start_tag)
    raise DialectInferenceError("its strings do not start and end with one and the same delimiter")


def _build_tag_body(field: TemplateField) -> Body:
    expression = field.options.get("tag_pattern")
    if not isinstance(expression, str):
        raise DialectInferenceError("its calls have no tag_pattern")
    slots = {"key": "{key}"}
    if parser_selector := require_object(field.options.get("value_parser_by") or {}, "value_parser_by"):
        is_flag = set(require_object(parser_selector.get("parsers"), "parsers in value_parser_by")) <= {"true", "false"}
        slots[str(parser_selector.get("group"))] = "{string}" if is_flag else "{type}"
    tags = [text.partition("{value}") for text in expand_regex(expression)]
    if not tags or not all(match and "{key}" in start_tag for start_tag, match, _ in tags):
        raise DialectInferenceError("its tag_pattern does not have a group named key and then one named value")
    start_tag, _, end_tag = tags[0]
    is_stripped = re.search(r"\\s\*\??\(\?P?<value>", expression) is not None
    padding = "\n" if is_stripped or (start_tag.endswith("\n") and end_tag.startswith("\n")) else ""
    start_tags = build_delimiter_marker((text.removesuffix(padding) for text, _, _ in tags), slots)
    end_tags = build_delimiter_marker((text.removeprefix(padding) for _, _, text in tags if text.strip()), slots)
    if "{key}" in end_tag:
        return NestedTags(get_canonical_marker(start_tags), get_canonical_marker(end_tags))
    return Tags(start_tags, end_tags, padding)


def convert_response_template(response_template: object, renderer: ProbeRenderer | None) -> Dialect:
    """Return the dialect that `response_template` describes. It has no calls if the response template has none.

    Raises:
        CannotLearnError: It is malformed, a `Dialect` cannot express it, or the chat template contradicts it.
    """
    try:
        dialect = _build_from_fields(parse_response_template(response_template), renderer)
        if renderer:
            dialect = add_turn_conventions(dialect, renderer)
        if renderer and renderer.renders_calls and dialect.calls:
            return _adapt_to_chat_template(dialect, renderer)
        _verify_round_trip(dialect)
    except ValueError as error:  # includes a block's validation error for a marker
        raise DialectInferenceError(f"the response_template cannot be a dialect: {error}") from error
    return dialect


def _build_from_fields(template: ResponseTemplate, renderer: ProbeRenderer | None) -> Dialect:
    message_start = _find_message_start(template, renderer)
    end_tokens = _find_end_tokens(template, renderer)
    reasoning, content, calls = (
        field and _trim_delimiters(field, message_start, end_tokens)
        for field in (template.reasoning, template.content, template.calls)
    )
    frames = [convert_calls_field(calls)] if calls else []
    if message_start:  # a header is not a wrapper, and every message has the same end tag
        message_end = reasoning.end_tags[0] if reasoning and reasoning.end_tags else ""
        frames = [_apply_message_end(frame, message_end) for frame in frames]
    else:
        frames = [extract_wrapper(frame) for frame in frames]
    is_wrapped = content is not None and any(map(str.strip, content.start_tags))
    return Dialect(
        DECLARED,
        frames,
        reasoning=[_build_reasoning_span(reasoning)] if reasoning else [],
        answer=Span(build_delimiter_marker(content.start_tags), build_delimiter_marker(content.end_tags))
        if content and is_wrapped
        else None,
        message_start=message_start,
        end_tokens=end_tokens,
    )


def _find_message_start(template: ResponseTemplate, renderer: ProbeRenderer | None) -> str:
    """Return the start anchor if the model repeats it for each part of a reply, or else ""."""
    reasoning, content = template.reasoning, template.content
    if not (template.anchors and content and content.start_tags):
        return ""
    anchor = min(template.anchors, key=len)
    fields = [field for field in (reasoning, content, template.calls) if field]
    evidence = [text for field in fields for text in (*field.start_tags, *field.end_tags)]
    if renderer:
        evidence.append(
            renderer.render_turn(content=PROBE_ANSWER, reasoning=PROBE_REASONING).text.partition(PROBE_REASONING)[2]
        )
    last_tags = [TAG.findall(text)[-1:] for field in (reasoning, content) if field for text in field.start_tags[:1]]
    are_headers = len(last_tags) == 2 and last_tags[0] == last_tags[1] != []  # same last tag, e.g. `<|message|>`
    return anchor if anchor.strip() and (are_headers or any(anchor in text for text in evidence)) else ""


def _find_end_tokens(template: ResponseTemplate, renderer: ProbeRenderer | None) -> list[str]:
    """Return the content's end tags after which the model generates nothing."""
    if template.content is None:
        return []
    end_tags = [text.strip() for text in template.content.end_tags if TAG.fullmatch(text.strip())]
    others = [field for field in (template.reasoning, template.calls) if field]
    # The content also ends where a call or the next message starts.
    continuing = [text for field in others for text in field.start_tags]
    continuing += template.reasoning.end_tags if template.reasoning else []
    end_tokens = [end_tag for end_tag in end_tags if not any(text.lstrip().startswith(end_tag) for text in continuing)]
    if not template.content.start_tags or _find_message_start(template, renderer):
        return end_tokens
    return [end_tag for end_tag in end_tokens if renderer and end_tag == renderer.template.eos_token]


def _trim_delimiters(field: TemplateField, message_start: str, end_tokens: list[str]) -> TemplateField:
    """Strip `message_start` and the end tokens from the field's delimiters, since those are parsed separately."""

    def trim_end_tag(end_tag: str) -> str:
        for ending in (*end_tokens, message_start):
            end_tag = end_tag.removesuffix(ending)
        return end_tag

    start_tags = [start_tag.removeprefix(message_start) for start_tag in field.start_tags]
    end_tags = [text for text in map(trim_end_tag, field.end_tags) if text.strip()]
    return replace(field, start_tags=start_tags, end_tags=end_tags)


def _apply_message_end(frame: Frame, message_end: str) -> Frame:
    """Apply `message_end` to `frame`. The last message of a reply has an end token instead of its end tag."""
    end_tags = get_marker_variants(frame.closer)
    if end_tags and message_end not in end_tags:
        return replace(frame, separator=message_end)
    return replace(frame, closer=("", *end_tags) if end_tags else ("", message_end), separator=message_end)


def _build_reasoning_span(field: TemplateField) -> Span:
    start_tags = [start_tag for start_tag in field.start_tags if start_tag.strip()]
    if not start_tags:  # the prompt opens it, with the start tag that matches the end tag
        start_tags = [end_tag.replace("/", "", 1) for end_tag in field.end_tags if end_tag.strip()[1:2] == "/"]
    if not (start_tags and field.end_tags):
        raise DialectInferenceError("its reasoning has no start tag or no end tag")
    return Span(build_delimiter_marker(start_tags), build_delimiter_marker(field.end_tags))


def _adapt_to_chat_template(dialect: Dialect, renderer: ProbeRenderer) -> Dialect:
    """Return the first candidate form of `dialect` that parses the chat template's turns."""
    rendered = renderer.render_turn(PLAIN_CALL).text
    for token in dialect.end_tokens:
        rendered = rendered.partition(token)[0]
    frame = _complete_frame_body(dialect.calls[0], rendered)
    errors = []
    for completed in (frame, *_iter_wrapped_frames(frame, rendered)):
        candidate = replace(dialect, calls=[completed])
        try:
            verify_dialect(candidate, renderer)
        except DialectInferenceError as error:
            errors.append(error)
        else:
            return _adopt_rendered_whitespace(candidate, renderer)
    raise DialectInferenceError(f"it disagrees with the chat template: {errors[0]}")


def _complete_frame_body(frame: Frame, rendered: str) -> Frame:
    return replace(frame, body=complete_body(frame.body, rendered))


def _iter_wrapped_frames(frame: Frame, rendered: str) -> Iterator[Frame]:
    """Yield `frame` wrapped in the text rendered around one call: first around all calls, then around each."""
    wrapper = frame.wrapper or Span("")
    head = get_canonical_marker(wrapper.opener) + get_canonical_marker(frame.head)
    end_tag = get_canonical_marker(frame.closer) + get_canonical_marker(wrapper.closer)
    start, last = (
        rendered.find(SLOT.split(head)[0].strip()),
        rendered.rfind(get_canonical_marker(wrapper.closer or end_tag).strip()),
    )
    if start <= 0 or last < start or frame.layout != "each":
        return
    after = rendered[last:].removeprefix(get_canonical_marker(wrapper.closer or end_tag).strip())
    outer_span = Span(rendered[:start].replace(PLAIN_CALL[0], "{name}"), after)
    if "{name}" not in outer_span.opener:
        yield replace(frame, head=head, closer=end_tag, wrapper=outer_span, layout="section")
    yield replace(frame, head=head, closer=end_tag, wrapper=outer_span)


def _adopt_rendered_whitespace(dialect: Dialect, renderer: ProbeRenderer) -> Dialect:
    """Adopt the chat template's whitespace, which a pattern omits, so that a forced call starts as the model's does."""
    [frame] = dialect.calls
    try:
        learned = replace(dialect, calls=[infer_frame(renderer, split_anywhere=False)[0]])
        verify_dialect(learned, renderer)
    except ValueError:
        return dialect
    calls = [Call(name, json.dumps(arguments)) for name, arguments in (PLAIN_CALL, SECOND_CALL)]
    declared_text, learned_text = ("".join(write_calls(each, calls).split()) for each in (dialect, learned))
    if declared_text != learned_text:
        return dialect
    has_other_variants = any(len(get_marker_variants(marker)) > 1 for marker in list_frame_markers(frame))
    return replace(dialect, calls=[*learned.calls, frame]) if has_other_variants else learned


def _verify_round_trip(dialect: Dialect) -> None:
    for reasoning, content, probes in VERIFICATION_CASES:
        reasoning, calls = reasoning if dialect.reasoning else "", list(probes if dialect.calls else ())
        written_calls = [Call(name, json.dumps(arguments)) for name, arguments in calls]
        text = write_reply(dialect, reasoning=reasoning, content=content, calls=written_calls)
        check_turn(dialect, RenderedTurn("", text, "", build_probe_tools(calls)), reasoning, content, calls)
