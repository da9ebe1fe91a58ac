"""Detects which message structures a chat template supports, by rendering probe conversations.

Templates expect different message formats, and many silently drop input that they do not support. Their source is too
varied to analyze, so we render small conversations in which every text is a unique word. A word that is missing from
the output was dropped. There are two stages:

1. Detect the `MessageFormat`: try each format of content, tools, calls and reasoning, and keep the first that renders.
2. With that format, run one probe for each flag of `TemplateCapabilities`. `prompts/` adapts histories to the flags.

The script `system user` is two messages, whose texts are `probesystem0` and `probeuser1`. This template renders only
the second, so it does not support system messages:

>>> from tailrace.templates.template import ChatTemplate
>>> template = ChatTemplate("{% for m in messages if m.role == 'user' %}[{{ m.content }}]{% endfor %}")
>>> template.render(build_probe_messages("system user"))
'[probeuser1]'
>>> detect_capabilities(template, with_tools=False).system
False
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from tailrace.errors import TemplateError
from tailrace.templates.message_format import MessageFormat, ReasoningLocation, RenderableTemplate, Tools
from tailrace.templates.probes import PROBE_TOOLS, TemplateProber, build_probe_messages
from tailrace.templates.reasoning_controls import ReasoningControls, detect_reasoning_controls

_TOOL_NAME = PROBE_TOOLS[0]["function"]["name"]


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    """Each flag is true if the template renders that structure without an error and without dropping text."""

    message_format: MessageFormat
    reasoning_controls: ReasoningControls
    unescaped_quote: str | None  # around `value` in `f(key=value)`, if the template does not escape it

    tools: bool
    tools_without_system: bool

    system: bool
    late_system: bool  # rendered in position, not moved to the top
    system_alone: bool
    system_in_tool_loop: bool  # rendered when the history ends with a result
    assistant_first: bool
    blank_first: bool
    repeated_roles: bool
    blank_answers: bool
    prompts_after_system: bool  # a history that ends with this role gets a generation prompt
    prompts_after_text: bool
    prompts_after_calls: bool

    calls: bool
    old_calls: bool  # calls before the last user message
    parallel_calls: bool
    call_ids: bool
    long_call_ids: bool
    text_beside_calls: bool  # rendered before the calls' results
    text_before_calls: bool  # as a separate assistant message
    joins_text_to_calls: bool  # such a message is joined to the next without a separator
    reasoning: bool  # in any position, with thinking enabled if necessary
    reasoning_beside_calls: bool
    old_reasoning: bool

    results: bool
    blank_results: bool
    results_after_text: bool  # after a message whose calls are serialized in its content
    user_after_results: bool


def detect_capabilities(template: RenderableTemplate, *, with_tools: bool) -> TemplateCapabilities:
    """Probe `template` and return its capabilities. Raises `TemplateError` if it cannot render one user message."""
    prober = _detect_reasoning_format(
        _detect_call_format(_detect_tool_format(_detect_content_format(template, PROBE_TOOLS if with_tools else ())))
    )
    calls = prober.renders_all("user call result")
    turn = "call" if calls else "text"
    results = prober.renders_all(f"user {turn} result")
    late_system = _supports_late_system(prober, f"{turn} result" if results else "text")
    ending_in_system = ["system", "user system"] if late_system else ["system"]
    reasoning_controls = detect_reasoning_controls(prober)
    return TemplateCapabilities(
        message_format=prober.message_format,
        reasoning_controls=reasoning_controls,
        unescaped_quote=_detect_unescaped_quote(prober),
        tools=_renders_tools(prober, "system user") or _renders_tools(prober, "user"),
        tools_without_system=_renders_tools(prober, "user"),
        system=prober.renders_all("system user"),
        late_system=late_system,
        system_alone=prober.renders_all("system"),
        system_in_tool_loop=not results or "probesystem0" in prober.render(f"system user {turn} result"),
        assistant_first=prober.renders_all("text user", "call result user" if calls else "text user"),
        blank_first=bool(prober.render([{"role": "user", "content": ""}])),
        repeated_roles=prober.renders_all("user user", "user text text user"),
        blank_answers=prober.renders_all("user blank user"),
        prompts_after_system=all(_has_generation_prompt(prober, script, "user") for script in ending_in_system),
        prompts_after_text=_has_generation_prompt(prober, "user text", "user"),
        prompts_after_calls=_has_generation_prompt(prober, "user text", "user")
        and _has_generation_prompt(prober, f"user {turn}", "result"),
        calls=calls,
        old_calls=prober.renders_all("user call result text user"),
        parallel_calls=prober.renders_all("user call+call result result"),
        call_ids=build_probe_messages("result")[0]["tool_call_id"] in prober.render("user call result"),
        long_call_ids=_supports_long_call_ids(prober),
        text_beside_calls=_renders_text_beside_calls(prober),
        text_before_calls=prober.renders_all("user text call result text"),
        joins_text_to_calls=_joins_text_to_calls(prober),
        reasoning="probethought1"
        in _render_with_reasoning(prober) + _render_with_reasoning(prober, reasoning_controls.enable_variables),
        reasoning_beside_calls=prober.renders_all("user thought+call result thought+call result"),
        old_reasoning=prober.renders_all("user thought+call result text user"),
        results=results,
        blank_results=_renders_blank_results(prober),
        results_after_text=prober.renders_all("user text result text user"),
        user_after_results=prober.renders_all(f"user {turn} result user"),
    )


def _detect_content_format(template: RenderableTemplate, tools: Tools) -> TemplateProber:
    default_prober = TemplateProber(template, MessageFormat(), tools)
    format_flags = ("content_as_parts", "tools_always_listed", "tools_as_text")
    for script in ("system user text user", "user text user", "user"):
        for prober in (default_prober, *(default_prober.replace_format(**{name: True}) for name in format_flags)):
            if prober.renders_all(script):
                return prober
    if tools:  # the tools may be the only input that it rejects
        return _detect_content_format(template, ())
    template.render(build_probe_messages("user"))  # raises the template's own error, if any
    raise TemplateError("the chat template does not render the user message")


def _detect_tool_format(prober: TemplateProber) -> TemplateProber:
    candidates = [prober, prober.replace_format(tools_as_text=True), prober.replace_format(tools_on_system=True)]
    return next(
        (
            candidate
            for candidate in candidates
            if _renders_tools(candidate, "system user") or _renders_tools(candidate, "user")
        ),
        prober,
    )


def _detect_call_format(prober: TemplateProber) -> TemplateProber:
    script = "user call result"
    arguments = build_probe_messages(script)[1]["tool_calls"][0]["function"]["arguments"]
    for as_object in (prober, prober.replace_format(null_beside_calls=True)):
        as_text = as_object.replace_format(arguments_as_text=True)
        rendering = as_object.render(script)
        is_garbled = repr(arguments) in rendering or "&#34;" in rendering
        takes_text = json.dumps(arguments) in as_text.render(script)
        if takes_text and (is_garbled or not as_object.renders_all(script)):
            return as_text
        if as_object.renders_all(script):
            return as_object
    return prober


def _detect_reasoning_format(prober: TemplateProber) -> TemplateProber:
    for location in get_args(ReasoningLocation):
        candidate = prober.replace_format(reasoning_in=location)
        rendering = _render_with_reasoning(candidate)
        is_repr = any(f"{quote}probethought1{quote}" in rendering for quote in "'\"")  # the repr of a list of parts
        if "probethought1" in rendering and (location == "fields" or not is_repr):
            return candidate
    return prober


def _render_with_reasoning(prober: TemplateProber, variables: Mapping[str, Any] | None = None) -> str:
    beside_calls = prober.render("user thought+call result", variables)
    return beside_calls + prober.render("user thought+text", variables, add_generation_prompt=False)


def _renders_tools(prober: TemplateProber, script: str) -> bool:
    return _TOOL_NAME in prober.render(script)


def _supports_late_system(prober: TemplateProber, reply: str) -> bool:
    scripts = ["system system user", "user text system user", "system user text user system"]
    once, twice = (prober.render(script).count(_TOOL_NAME) for script in ("system user", "system user system"))
    return (
        prober.renders_in_order(*scripts, f"system user {reply} system user")
        and _has_standard_generation_prompt(prober, "user system")
        and once == twice  # some templates repeat the tools in every system message
    )


def _has_standard_generation_prompt(prober: TemplateProber, script: str) -> bool:
    """Return whether the generation prompt after `script` is the same as after a user message."""
    generation_prompt = prober.render("user").removeprefix(prober.render("user", add_generation_prompt=False))
    return "probeuser0" in generation_prompt or prober.render(script).endswith(generation_prompt)


def _has_generation_prompt(prober: TemplateProber, script: str, next_step: str) -> bool:
    """Return whether `script` gets a generation prompt: text that would not also precede a `next_step` message."""
    if not prober.render_after_last_text("user") or not prober.renders_all(f"{script} {next_step}"):
        return True  # the template has no generation prompt, or the history will be rearranged anyway
    ending = prober.render_after_last_text(script).rstrip()
    return not prober.render_after_last_text(script, followed_by=next_step).startswith(ending)


def _renders_text_beside_calls(prober: TemplateProber) -> bool:
    script = "user text+call result"
    is_before_result = "probetext1" in prober.render(script).partition("proberesult2")[0]
    return is_before_result and prober.renders_all(script, f"{script} text+call result text user")


def _joins_text_to_calls(prober: TemplateProber) -> bool:
    user, text, turn, result = build_probe_messages("user text call result")
    separate_rendering = prober.render([user, text, turn, result])
    return text["content"] in separate_rendering and separate_rendering.replace(text["content"], "") == prober.render(
        [user, turn, result]
    )


def _detect_unescaped_quote(prober: TemplateProber) -> str | None:
    user, turn, result = build_probe_messages("user call result")
    turn["tool_calls"][0]["function"]["arguments"] = {"word": (value := "a'b\"c\\d")}
    rendering = prober.render([user, turn, result])
    if f"(word={value})" in rendering:
        return ""
    return next((quote for quote in "'\"" if quote + value + quote in rendering), None)


def _renders_blank_results(prober: TemplateProber) -> bool:
    user, turn, result = build_probe_messages("user call result")
    return not prober.render([user, turn]).startswith(prober.render([user, turn, {**result, "content": ""}]))


def _supports_long_call_ids(prober: TemplateProber) -> bool:
    user, turn, result = build_probe_messages("user call result")
    turn["tool_calls"][0]["id"] = result["tool_call_id"] = "call_0123456789abcdef"
    return bool(prober.render([user, turn, result])) or not prober.render("user call result")
