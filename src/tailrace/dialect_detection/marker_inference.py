"""Infers a dialect's markers from renderings: the frame of a call, and the spans around reasoning and the answer.

A frame is inferred from the text around two calls: what repeats belongs to a call, and the rest to the section.
"""

import re
from dataclasses import replace

from tailrace.dialect_detection.affixes import (
    TAG,
    find_common_prefix,
    find_common_suffix,
    match_prefix_ignoring_whitespace,
)
from tailrace.dialect_detection.body_inference import find_call
from tailrace.dialect_detection.probe_renderer import (
    CALL_IDS,
    PLAIN_CALL,
    PROBE_ANSWER,
    PROBE_REASONING,
    SECOND_CALL,
    ProbeRenderer,
)
from tailrace.dialects.registry import all_dialects
from tailrace.errors import DialectInferenceError
from tailrace.parsing.dialect import Body, Frame, Span
from tailrace.parsing.markers import get_canonical_marker, starts_with_markup


def infer_frame(renderer: ProbeRenderer, *, split_anywhere: bool) -> tuple[Frame, str]:
    """Return the frame, and any text after it that ends the turn. `split_anywhere` allows splits inside a marker."""
    text = renderer.render_turn(PLAIN_CALL, SECOND_CALL).text
    has_two_calls = SECOND_CALL[0] in text
    text = text if has_two_calls else renderer.render_turn(PLAIN_CALL).text
    if PLAIN_CALL[0] not in text:
        raise DialectInferenceError("the template renders no tool call")
    for call_id in CALL_IDS:
        text = text.replace(call_id, "{id}")
    first = find_call(renderer, text, PLAIN_CALL, 0, split_anywhere=split_anywhere)
    before, after_name = text[: first.start], first.after_name
    if has_two_calls:
        second = find_call(renderer, text, SECOND_CALL, first.end, split_anywhere=split_anywhere)
        after_name, _ = _insert_counter_slots(after_name, second.after_name)
        before, between = _insert_counter_slots(before, text[first.end : second.start])
        after = text[second.end :]
    else:
        after = text[first.end :]
        between = ", " if before.rstrip().endswith("[") else after + before

    head_start = find_common_suffix(before, between, split_anywhere=split_anywhere)
    between = between.removesuffix(head_start)
    end_tag = find_common_prefix(after, between, split_anywhere=split_anywhere)
    if between.removeprefix(end_tag).strip() not in ("", ",", ";"):
        end_tag = between
    separator = between.removeprefix(end_tag) + head_start[: len(head_start) - len(head_start.lstrip())]
    start_tag, rest = (
        before.removesuffix(head_start),
        after.removeprefix(find_common_prefix(after, end_tag, split_anywhere=True)),
    )
    head = head_start.lstrip() + ("" if first.body._contains_name else "{name}" + after_name)

    if not start_tag.strip():
        return build_per_call_frame(head, first.body, end_tag, separator), rest
    is_list = start_tag.rstrip().endswith("[") and rest.lstrip().startswith("]")
    if is_list:
        start_tag, rest = start_tag.rstrip()[:-1], rest.lstrip()[1:]
    wrapper = Span(start_tag, rest) if start_tag.strip() else None
    frame = Frame(head, first.body, end_tag, wrapper=wrapper, layout="section", separator=separator)
    return replace(frame, layout="list") if is_list else frame, ""


def build_per_call_frame(head: str, body: Body, end_tag: str, separator: str) -> Frame:
    """Build a frame whose outermost tag is a per-call wrapper, which a model may then omit."""
    outer = TAG.match(head)
    if not outer or "{" in outer[0]:
        return Frame(head, body, end_tag, separator=separator)
    inner_head = head[outer.end() :].lstrip()
    last = re.search(rf"\s*(?:{TAG.pattern})\s*\Z", end_tag)
    outer_closer = last[0] if last else end_tag
    wrapper = Span(head.removesuffix(inner_head), outer_closer)
    return Frame(inner_head, body, end_tag.removesuffix(outer_closer), wrapper=wrapper, separator=separator)


def _insert_counter_slots(first: str, second: str) -> tuple[str, str]:
    """Replace a number that increments from the `first` call's text to the `second`'s with the slot `{n}`."""
    for start in (0, 1):
        first_template, second_template = (
            _replace_number_with_slot(first, start),
            _replace_number_with_slot(second, start + 1),
        )
        if "{n}" in find_common_suffix(first_template, second_template, split_anywhere=True):
            return first_template, second_template
    return first, second


def _replace_number_with_slot(text: str, number: int) -> str:
    before, match, after = text.rpartition(str(number))
    return before + "{n}" + after if match else text


def infer_reasoning_span(renderer: ProbeRenderer) -> Span | None:
    return _infer_rendered_reasoning(renderer) or _infer_unrendered_reasoning(renderer)


def infer_answer_span(renderer: ProbeRenderer, reasoning: Span | None) -> Span | None:
    before, after = renderer.around_answer
    call = renderer.render_turn(PLAIN_CALL)
    if PLAIN_CALL[0] not in call.text:
        return None
    start_tag = before.removeprefix(find_common_prefix(before, call.prompt_prefix + call.text))
    if reasoning:
        start_tag = re.split(
            "|".join(re.escape(get_canonical_marker(each).strip()) for each in vars(reasoning).values()), start_tag
        )[-1]
    start_tag = (
        start_tag.removeprefix(find_common_prefix(start_tag, call.text))
        if start_tag.strip() not in call.prompt_prefix
        else ""
    )
    return Span(start_tag, after.removesuffix(call.suffix)) if start_tag.strip() else None


def _infer_rendered_reasoning(renderer: ProbeRenderer) -> Span | None:
    """Infer the span from turns that reason and then answer or call. Their common text after it is the end tag."""
    answer_turn = renderer.render_turn(content=PROBE_ANSWER, reasoning=PROBE_REASONING)
    call_turn = renderer.render_turn(PLAIN_CALL, reasoning=PROBE_REASONING)
    thinking = [turn for turn in (answer_turn, call_turn) if PROBE_REASONING in turn.text]
    if not thinking:
        return None
    before, _, end_tag = (thinking[0].prompt_prefix + thinking[0].text).partition(PROBE_REASONING)
    if len(thinking) == 2:
        end_tag = find_common_prefix(end_tag, call_turn.text.partition(PROBE_REASONING)[2])
    elif thinking[0] is call_turn:
        end_tag = end_tag.removesuffix(find_common_suffix(end_tag, renderer.render_turn(PLAIN_CALL).text))
    end_tag = end_tag.partition(PROBE_ANSWER)[0]
    prompt = renderer.render_generation_prompt(renderer.thinking.enable_variables)
    start_tag = _strip_header(renderer, before) or _strip_header(renderer, prompt)
    if not start_tag and (tags := list(TAG.finditer(before))):  # every turn opens it
        start_tag = before[tags[-1].start() :]
    return Span(start_tag, end_tag) if start_tag and end_tag.strip() else None


def _infer_unrendered_reasoning(renderer: ProbeRenderer) -> Span | None:
    """Infer the span if the template never renders reasoning, but opens it in the prompt or strips it from history."""
    source, thinking = renderer.template.source, renderer.thinking
    prompts = [
        renderer.render_generation_prompt(variables).rstrip()
        for variables in (thinking.enable_variables, thinking.disable_variables)
    ]
    for span in [span for dialect in all_dialects() if not dialect.message_start for span in dialect.reasoning]:
        start_tag, end_tag = get_canonical_marker(span.opener).strip(), get_canonical_marker(span.closer).strip()
        is_opened = any(prompt.endswith((start_tag, end_tag)) for prompt in prompts)
        if is_opened or (starts_with_markup(start_tag) and start_tag in source and end_tag in source):
            return span
    tags = dict.fromkeys(TAG.findall(source + "".join(prompts)))
    for end_tag in [tag for tag in tags if "/" in tag]:
        start_tag = end_tag.replace("/", "", 1)
        history_text = renderer.render_in_history(start_tag + PROBE_REASONING + end_tag + PROBE_ANSWER)
        is_skipped = prompts[1].endswith(end_tag) and prompts[1].removesuffix(end_tag).rstrip().endswith(start_tag)
        is_skipped |= prompts[1].endswith(end_tag) and not prompts[0].endswith(end_tag)
        if is_skipped or (PROBE_ANSWER in history_text and PROBE_REASONING not in history_text):
            return Span(start_tag, end_tag)
    opened = _strip_header(renderer, prompts[0])
    return Span(opened, "</" + opened[1:]) if re.fullmatch(r"<\w[^<>\s]*>", opened) else None


def _strip_header(renderer: ProbeRenderer, text: str) -> str:
    return text.removeprefix(
        match_prefix_ignoring_whitespace(renderer.header, text) or find_common_prefix(text, renderer.header)
    ).lstrip()
