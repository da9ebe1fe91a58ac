"""Validators, which find faults in a reply or between its streaming and non-streaming forms. They send no requests."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from jsonschema.validators import validator_for
from referencing import Registry

from tailrace.check import diagnoses
from tailrace.check.diagnoses import Diagnosis
from tailrace.check.faults import Fault, FaultBasis
from tailrace.check.probe_types import (
    MAX_EXCERPT_LENGTH,
    QUOTED_END,
    JsonObject,
    ProbeReply,
    ProbeRequest,
    ReplyPair,
    format_excerpt,
)

# Patterns for model markup. They are independent of the dialects, so that they do not share their bugs.
# These are the headers of a well-formed call to the tool NAME, in each family of dialects.
_CALL_HEADERS = (
    r'(?:\A|[>\]])[\s\[]*\{\s*"name":\s*"NAME",\s*"(?:arguments|parameters)":\s*\{',
    r"<function=NAME>\s*[<{]",
    r'invoke name="NAME">',
    r"<tool_call>NAME\s*<",
    r"\[TOOL_CALLS\]NAME(?:\[ARGS\]|\[CALL_ID\]|\{)",
    r"call:NAME\{",
    r"(?:to=|>)functions\.NAME\b",
    r"｜>NAME(?:<｜|\n```)",
    r"(?:\A|>)\s*\[NAME\((?:\w+=|\))",
)
CALL_START_TAG = re.compile(r"<(?!/)[^<>\s]{0,20}(?:tool|function|invoke)[^<>]{0,60}>|\[TOOL_CALLS\]", re.IGNORECASE)
MARKER = re.compile(
    r"<[|｜][^<>\s]{1,40}>|<[^<>\s]{1,40}[|｜]>"
    r"|</?(?:\w+:)?(?:think|tool_calls?|function(?:_calls)?|invoke|parameter|arg_key|arg_value|end_of_turn|s)>"
    r"|\[/?(?:THINK|ARGS|CALL_ID|INST)\]"
)
_MARKDOWN_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]*`", re.DOTALL)
_QUOTED_CALL_END = re.compile(re.escape(QUOTED_END) + r'(?:"\s*\}\s*\}|\s*</(?:parameter|arg_value)>)')

# More tokens than the markers that end reasoning and a turn can take, and fewer than any call takes.
MAX_MARKER_TOKENS = 12

# A key that occurs together with one of its values is only a symptom of that fault.
_EXPLAINED_BY = {
    Fault.CHOICE_IGNORED: (Fault.CALL_IN_CONTENT, Fault.CALL_LOST),
    Fault.EMPTY_TURN: (Fault.QUOTE_BROKEN, Fault.CALL_LOST, Fault.CHOICE_IGNORED),
    **dict.fromkeys(
        (Fault.CALL_IN_CONTENT, Fault.CALL_LOST, Fault.MARKUP_LEAKED, Fault.ARGUMENTS_INVALID), (Fault.QUOTE_BROKEN,)
    ),
}

type FaultIterator = Iterator[tuple[Fault, str]]
type ReplyValidator = Callable[[ProbeRequest, ProbeReply], FaultIterator]


@dataclass(frozen=True, slots=True)
class Finding:
    fault: Fault
    request: ProbeRequest
    evidence: tuple[str, ...]
    stream: bool  # the mode that reproduces it
    explicit_diagnosis: Diagnosis | None = None

    @property
    def diagnosis(self) -> Diagnosis:
        return self.explicit_diagnosis or diagnoses.get_default_diagnosis(self.fault)

    @property
    def is_policy(self) -> bool:
        return self.fault.basis is FaultBasis.POLICY


def validate_pair(request: ProbeRequest, pair: ReplyPair, validators: tuple[ReplyValidator, ...]) -> list[Finding]:
    non_streamed, streamed = (_validate_reply(request, reply, validators) for reply in pair)
    findings = []
    for fault in non_streamed | streamed:
        evidence, mode_faults = (
            (non_streamed[fault], non_streamed) if fault in non_streamed else (streamed[fault], streamed)
        )
        modes = "streamed" if fault not in non_streamed else "streamed or not" if fault in streamed else "not streamed"
        root_fault = next((other for other in _EXPLAINED_BY.get(fault, ()) if other in mode_faults), fault)
        findings.append(
            Finding(
                fault,
                request,
                (f"{modes}: {evidence}",),
                fault not in non_streamed,
                diagnoses.get_default_diagnosis(root_fault),
            )
        )
    if not (difference := _find_mode_difference(request, pair)):
        return findings
    # A fault in only one mode explains the difference, unless the difference is more severe than that fault.
    single_mode_diagnoses = [
        finding.diagnosis
        for finding in findings
        if not finding.is_policy and finding.fault in non_streamed.keys() ^ streamed.keys()
    ]
    diagnosis = max((*single_mode_diagnoses, difference.diagnosis), key=lambda diagnosis: diagnosis.severity)
    return [replace(difference, explicit_diagnosis=diagnosis), *findings]


def _validate_reply(
    request: ProbeRequest, reply: ProbeReply, validators: tuple[ReplyValidator, ...]
) -> dict[Fault, str]:
    selected = (
        (_check_error_status,)
        if reply.is_error
        else (_check_markup, _check_lost_call, _check_empty_turn, _check_tool_choice, _check_schemas, *validators)
    )
    return dict(observed for validator in selected for observed in validator(request, reply))


def compile_call_header(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(_CALL_HEADERS).replace("NAME", f"(?:{'|'.join(map(re.escape, names)) or '(?!)'})"))


def summarize_reply(reply: ProbeReply) -> dict[str, str]:
    if reply.is_error:
        return {"error": reply.error}
    calls = "; ".join(" ".join(call.canonical_form) for call in reply.calls)
    return {"reasoning": reply.reasoning, "content": reply.content, "calls": calls, "finish": reply.finish_reason}


def _find_mode_difference(request: ProbeRequest, pair: ReplyPair) -> Finding | None:
    if pair.non_streamed.is_error and pair.streamed.is_error:
        return None
    non_streamed, streamed = map(summarize_reply, pair)
    if not (non_streamed.get("finish") and streamed.get("finish")):  # a missing one is a wire fault
        non_streamed["finish"] = streamed["finish"] = ""
    parts = {part: (non_streamed.get(part, ""), streamed.get(part, "")) for part in non_streamed | streamed}
    if not (differing := {part: texts for part, texts in parts.items() if texts[0] != texts[1]}):
        return None
    evidence = []
    for part, texts in differing.items():
        mismatches = (index for index, (one, other) in enumerate(zip(*texts, strict=False)) if one != other)
        start = max(0, next(mismatches, min(map(len, texts))) - MAX_EXCERPT_LENGTH // 2)
        for mode, text in zip(("not streamed:", "streamed:    "), texts, strict=True):
            evidence.append(f"{mode} {part} {format_excerpt(text, start)!r}")
    is_whitespace_only = all(one.split() == other.split() for one, other in differing.values())
    fault = Fault.WHITESPACE_DIFFERS if is_whitespace_only else Fault.MODES_DIFFER
    return Finding(fault, request, tuple(evidence), stream=True, explicit_diagnosis=_diagnose_difference(pair, fault))


def _diagnose_difference(pair: ReplyPair, fault: Fault) -> Diagnosis:
    """Diagnose a mode difference. Severity depends on whether an agent would act differently, not on its size."""
    if any(reply.is_error for reply in pair):
        return diagnoses.SERVER_FAILS
    non_streamed, streamed = (
        [call.canonical_form for call in reply.calls if call.parsed_arguments is not None or not reply.is_truncated]
        for reply in pair
    )
    if non_streamed != streamed:
        return diagnoses.CALLS_DIFFER
    return (
        diagnoses.TRUNCATED_TEXT_DIFFERS
        if any(reply.is_truncated for reply in pair)
        else diagnoses.get_default_diagnosis(fault)
    )


def _check_error_status(request: ProbeRequest, reply: ProbeReply) -> FaultIterator:
    """Yield faults for an error status. A failed next turn has its own probe; an unparsable reply is a wire fault."""
    if request.answered_call or Fault.UNREADABLE in reply.wire_faults:
        return
    if reply.status >= 500:
        yield Fault.SERVER_ERROR, format_excerpt(reply.error)
    elif (
        request.tool_choice != "auto"
        or request.single_call
        or request.schema
        or any(tool.get("strict") for tool in request.tools)
    ):
        yield Fault.OPTION_REFUSED, format_excerpt(reply.error)


def _check_markup(request: ProbeRequest, reply: ProbeReply) -> FaultIterator:
    """Yield faults for markup in content. Malformed markup may be the model's error, so it is not a server fault."""
    content_text = (
        _MARKDOWN_CODE.sub(lambda code: "`" * len(code[0]), reply.content) if request.custom_body else reply.content
    )
    call = compile_call_header(request.callable_names).search(content_text)
    start_tag, marker = (  # a model may echo its prompt
        next((match for match in pattern.finditer(content_text) if match[0] not in request.prompt), None)
        for pattern in (CALL_START_TAG, MARKER)
    )
    if not (match := call or start_tag or marker):
        return
    if reply.is_truncated:
        fault = Fault.CUT_TEXT_SHOWN
    elif call:
        fault = Fault.CALL_IN_CONTENT
    else:
        fault = Fault.UNREAD_CALL_SHOWN if call or start_tag else Fault.MARKUP_LEAKED
    yield fault, f"the text is {format_excerpt(reply.content, max(0, match.start() - 20))!r}"


def _check_lost_call(request: ProbeRequest, reply: ProbeReply) -> FaultIterator:
    if reply.calls:
        return
    may_withhold = (
        request.tool_choice == "none" or request.has_named_tool_choice
    )  # the model may have written a call that was forbidden
    if reply.finish_reason == "tool_calls":
        yield Fault.CALL_LOST, "the finish reason is tool_calls, but there is no call"
    elif (
        is_output_missing(reply) and not reply.reasoning and not may_withhold and reply.token_count < request.max_tokens
    ):
        yield Fault.CALL_LOST, f"the model wrote {reply.token_count} tokens, and the reply is empty"


def _check_empty_turn(request: ProbeRequest, reply: ProbeReply) -> FaultIterator:
    # If the limit is meant to truncate, a finish reason of `stop` is the fault, which `truncation` reports.
    if reply.finish_reason == "stop" and not (reply.calls or reply.content.strip() or request.expects_truncation):
        reasoning = format_excerpt(reply.reasoning.strip())
        yield Fault.EMPTY_TURN, f"the reply has only the reasoning {reasoning!r}" if reasoning else "the reply is empty"


def is_output_missing(reply: ProbeReply) -> bool:
    """Return whether the model generated over `MAX_MARKER_TOKENS` and finished, yet the reply has no text or call."""
    return not (reply.calls or reply.content.strip() or reply.is_truncated) and reply.token_count > MAX_MARKER_TOKENS


def _check_tool_choice(request: ProbeRequest, reply: ProbeReply) -> FaultIterator:
    names = [call.name for call in reply.calls]
    if request.single_call and len(names) > 1:
        yield Fault.ONE_CALL_IGNORED, f"it sent {len(names)} calls"
    if request.tool_choice == "none":
        is_ignored = bool(names)
    elif names:
        is_ignored = request.has_named_tool_choice and set(names) != {request.tool_choice}
    else:
        is_ignored = request.tool_choice != "auto" and not reply.is_truncated
    if is_ignored:
        text = f"only the text {format_excerpt(reply.content)!r}" if reply.content else "and no text"
        yield Fault.CHOICE_IGNORED, f"it sent a call to {' and '.join(names)}" if names else f"it sent no call, {text}"


def _check_schemas(request: ProbeRequest, reply: ProbeReply) -> FaultIterator:
    if reply.finish_reason not in ("stop", "tool_calls"):
        return
    if (
        request.schema
        and reply.content
        and not reply.calls
        and (violation := _describe_schema_violation(reply.content, request.schema))
    ):
        yield Fault.SCHEMA_IGNORED, f"the answer is {violation}"
    if request.expects_truncation:  # `truncation` reports a partial call that appears complete
        return
    tools = {tool["name"]: tool for tool in request.tools if tool["parameters"]}  # a custom tool has no schema
    for call in reply.calls:
        tool = tools.get(call.name)
        if tool and (violation := _describe_schema_violation(call.arguments or "{}", tool["parameters"])):
            if tool.get("strict"):
                yield Fault.STRICT_IGNORED, f"the strict tool {call.name} got {violation}"
            else:
                yield Fault.ARGUMENTS_INVALID, f"{call.name} got {violation}"


def _describe_schema_violation(json_text: str, schema: JsonObject) -> str:
    try:
        value = json.loads(json_text)
    except (ValueError, RecursionError):
        return f"{format_excerpt(json_text)!r}, which is not JSON"
    try:  # with an empty registry, a reference is never fetched
        error = next(validator_for(schema)(schema, registry=Registry()).iter_errors(value), None)
    except Exception:  # a malformed schema can raise any exception, and proves nothing about the server
        return ""
    return f"{format_excerpt(json_text)!r}, where {format_excerpt(error.message)}" if error else ""


def collect_strings(reply: ProbeReply) -> list[str]:
    values = (value for call in reply.calls for value in (call.parsed_arguments or {}).values())
    return [reply.content, *(value for value in values if isinstance(value, str))]


def create_encoding_validator(expected: str) -> ReplyValidator:
    """Create a validator for signs of split UTF-8 or Latin-1 decoding, which a model's copy errors do not produce."""
    mojibake = (re.escape(character.encode().decode("latin-1")) for character in expected if not character.isascii())
    corruption_pattern = re.compile("|".join(("[\ufffd\ud800-\udfff]", *mojibake)))

    def validate_encoding(request: ProbeRequest, reply: ProbeReply) -> FaultIterator:
        for text in () if reply.is_truncated else collect_strings(reply):
            if corruption_pattern.search(text):
                yield Fault.TEXT_GARBLED, f"{format_excerpt(text)!r} for {expected!r}"

    return validate_encoding


def has_file(reply: ProbeReply, expected: str) -> bool:
    return any(expected in str(value) for call in reply.calls for value in (call.parsed_arguments or {}).values())


def has_file_in_content(reply: ProbeReply, expected: str) -> bool:
    """Return whether the content contains a complete call with the file `expected`, or the end of one."""
    is_all_or_end = expected in reply.content or "write_file" not in reply.content
    return is_all_or_end and bool(_QUOTED_CALL_END.search(reply.content))


def create_file_validator(expected: str) -> ReplyValidator:
    """Create a validator that requires the file `expected`, which the model is known to have generated."""

    def validate_file(request: ProbeRequest, reply: ProbeReply) -> FaultIterator:
        if not reply.is_truncated and not has_file(reply, expected):
            calls, content = format_excerpt(summarize_reply(reply)["calls"]), format_excerpt(reply.content)
            yield Fault.QUOTE_BROKEN, f"the model wrote the file, but the calls are {calls!r} and the text {content!r}"

    return validate_file
