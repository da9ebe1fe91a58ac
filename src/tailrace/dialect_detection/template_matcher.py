r"""Detects which registered dialect a model generates, by matching what its chat template renders.

A model's name is unreliable, since a fine-tune may change the dialect. So the template renders one probe call:

    <tool_call>\n<function=probe_first>\n<parameter=akey>\navalue\n</parameter>\n...</function>\n</tool_call>

1. The candidates are the dialects that parse this back to the same call, with no notice and no text left over.
   Here that is `qwen3-coder`. `mimo` has the same tags, but would parse the newlines as part of the value.
2. If several remain, `_score_match` ranks them: by whether they serialize the call as the template did, then by which
   of their other markers the template contains, and last by the padding of values.

A template may render no call, or one with no marker. Then the candidates are the dialects whose markers appear in the
prompt's tool-calling instructions.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tailrace.dialect_detection.body_inference import has_same_body_padding, may_lose_quotes
from tailrace.dialect_detection.probe_renderer import (
    PLAIN_CALL,
    ProbeCall,
    ProbeRenderer,
    RenderedTurn,
    build_probe_tools,
)
from tailrace.dialects.registry import all_dialects
from tailrace.dialects.writer import write_calls
from tailrace.parsing.dialect import Dialect, Frame, Span
from tailrace.parsing.markers import SLOT, Marker, get_canonical_marker, get_marker_variants, is_word
from tailrace.parsing.reply import Call

# Some Python-style templates render strings without quotes, so only a number round-trips.
_NUMBER_CALL: ProbeCall = (PLAIN_CALL[0], {"akey": 7})

# For templates that neither render nor describe a call: the text that introduces their tool list.
_TOOL_LIST_SIGNATURES = {
    "lfm2": ("<|tool_list_start|>", "<|im_start|>system\nList of tools: ["),
    "phi4-mini": ("<|tool|>",),
}


def detect_dialect(renderer: ProbeRenderer) -> Dialect | None:
    dialects = all_dialects()
    turn = renderer.render_turn(PLAIN_CALL)
    candidates = list(_iter_matching_dialects(dialects, turn, PLAIN_CALL))
    if not candidates:
        pythonic = [dialect for dialect in dialects if any(may_lose_quotes(frame.body) for frame in dialect.calls)]
        candidates = list(_iter_matching_dialects(pythonic, renderer.render_turn(_NUMBER_CALL), _NUMBER_CALL))
    # If no call or no marker is rendered, the prompt's instructions are better evidence.
    if not renderer.renders_calls or turn.text.lstrip().startswith('{"'):
        candidates = [
            dialect for dialect in dialects if _has_prompt_signature(dialect, renderer.full_prompt)
        ] or candidates
    evidence = renderer.template.source + "".join(renderer.around_answer)
    return max(
        candidates, key=lambda dialect: _score_match(dialect, turn, renderer.full_prompt, evidence), default=None
    )


def can_parse_calls_of(dialect: Dialect, other: Dialect) -> bool:
    """Return whether `dialect` parses, with no repair, a call serialized in `other`."""
    turn = RenderedTurn("", _write_probe_call(other), "", build_probe_tools([PLAIN_CALL]))
    return any(_iter_matching_dialects([dialect], turn, PLAIN_CALL))


def prioritize_template_frame(dialect: Dialect, renderer: ProbeRenderer) -> Dialect:
    """Move the template's frame first. A dialect parses every version of its family, but writes its first frame."""
    turn, frames = renderer.render_turn(PLAIN_CALL), dialect.calls
    others = [
        replace(dialect, calls=(frames[index], *frames[:index], *frames[index + 1 :]))
        for index in range(1, len(frames))
    ]
    if not others:
        return dialect
    if renderer.renders_calls:
        return max(
            [dialect, *others],
            key=lambda each: (_matches_rendered_call(each, turn), _is_frame_in_text(each.calls[0], turn.text)),
        )
    prompt = renderer.full_prompt
    return max(
        [dialect, *others],
        key=lambda each: _is_frame_in_text(each.calls[0], prompt) or not _requires_instruction(each.calls[0]),
    )


def list_frame_markers(frame: Frame) -> list[Marker]:
    """Return a frame's markers in output order. Some may be empty."""
    wrapper = frame.wrapper or Span("")
    value_tags = frame.body._value_tags
    tags = [value_tags.opener, value_tags.closer] if value_tags else []
    return [wrapper.opener, frame.head, *tags, frame.closer, wrapper.closer]


def _requires_instruction(frame: Frame) -> bool:
    """Return whether the frame's marker is a plain word, which a model generates only if the prompt instructs it."""
    return frame.wrapper is not None and is_word(get_canonical_marker(frame.wrapper.opener))


def _matches_rendered_call(dialect: Dialect, turn: RenderedTurn) -> bool:
    """Return whether the dialect's first frame serializes the probe call as the template did."""
    return _is_marker_in_text(_write_probe_call(dialect), turn.text)


def _write_probe_call(dialect: Dialect) -> str:
    name, arguments = PLAIN_CALL
    return write_calls(dialect, [Call(name, json.dumps(arguments))])


def _iter_matching_dialects(dialects: Iterable[Dialect], turn: RenderedTurn, call: ProbeCall) -> Iterator[Dialect]:
    """Yield the dialects that parse `turn` to `call` with no repair and no remaining content."""
    name, arguments = call
    for dialect in dialects:
        if not any(_is_frame_in_text(frame, turn.text) for frame in dialect.calls):  # avoids compiling most dialects
            continue
        reply = turn.parse_reply(dialect)
        is_clean = not reply.notices and not reply.content.strip()
        is_expected_call = [(each.name, each.status) for each in reply.calls] == [(name, "complete")]
        if not (is_clean and is_expected_call):
            continue
        parsed_arguments = json.loads(reply.calls[0].arguments)
        if {key: str(value) for key, value in parsed_arguments.items()} == {
            key: str(value) for key, value in arguments.items()
        }:
            yield dialect


def _is_frame_in_text(frame: Frame, text: str) -> bool:
    markers = (frame.wrapper.opener if frame.wrapper else "", frame.head)
    return all(
        any(_is_marker_in_text(each, text) for each in get_marker_variants(marker) or [""]) for marker in markers
    )


def _has_prompt_signature(dialect: Dialect, prompt: str) -> bool:
    if any(signature in prompt for signature in _TOOL_LIST_SIGNATURES.get(dialect.name, ())):
        return True
    markers = _list_call_markers(dialect)
    return bool(markers) and all(_is_marker_in_text(marker, prompt) for marker in markers)


def _list_call_markers(dialect: Dialect) -> list[str]:
    if not dialect.calls:
        return []
    frame = dialect.calls[0]
    markers = [frame.wrapper.opener if frame.wrapper else "", frame.head]
    if tags := frame.body._value_tags:
        markers.append(tags.opener)
    return [text for text in map(get_canonical_marker, markers) if SLOT.sub("", text).strip()]


def _score_match(dialect: Dialect, turn: RenderedTurn, prompt: str, evidence: str) -> tuple[int, ...]:
    """Return a sort key for dialects that parse the same call: by its serialization, then by their other markers."""
    spans = [*dialect.reasoning[:1], *([dialect.answer] if dialect.answer else [])]
    markers = [*(get_canonical_marker(span.opener) for span in spans), *dialect.markup]
    missing = [marker for marker in markers if not _is_marker_in_text(marker, evidence)]
    return (
        _matches_rendered_call(dialect, turn),
        sum(len(marker) for marker in _list_call_markers(dialect) if _is_marker_in_text(marker, turn.text + prompt)),
        len(markers) - len(missing) + any(token in evidence for token in dialect.end_tokens),
        -len(missing),
        has_same_padding(dialect, turn.text + prompt),
    )


def has_same_padding(dialect: Dialect, text: str) -> bool:
    """Return whether `dialect` pads values as `text` does. Two dialects may differ only in this."""
    return not dialect.calls or has_same_body_padding(dialect.calls[0].body, text)


def _is_marker_in_text(marker: str, text: str) -> bool:
    compact_text = "".join(text.split())
    return all("".join(literal.split()) in compact_text for literal in SLOT.split(marker)[::2])
