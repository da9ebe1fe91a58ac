"""The probes. Each records its findings in the session, or raises `InconclusiveError` with a reason."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tailrace.check import diagnoses, probe_types
from tailrace.check.faults import Fault
from tailrace.check.probe_session import CheckSession, InconclusiveError
from tailrace.check.probe_types import JsonObject, ProbeReply, ProbeRequest, ReplyPair, format_excerpt
from tailrace.check.truncation import Region, find_token_boundaries
from tailrace.check.validators import (
    MAX_MARKER_TOKENS,
    Finding,
    collect_strings,
    create_encoding_validator,
    create_file_validator,
    has_file,
    has_file_in_content,
    is_output_missing,
)

NONDETERMINISTIC_REASON = "the model's replies vary at temperature 0"
_NO_CALL_REASON = "no call came"
_SAFE_ID = "a1B2c3D4e"  # nine letters and digits, which even Mistral's templates accept


@dataclass(frozen=True, slots=True)
class Probe:
    name: str
    run: Callable[[CheckSession], None]
    cost: int = 2  # approximate number of short replies with --quick, for the time estimate
    is_quick: bool = True
    is_required: bool = False  # the check cannot pass without it
    needs_determinism: bool = True
    full_cost: int = 0  # without --quick, if higher


def _probe_determinism(session: CheckSession) -> None:
    session.warm_up()
    session.send_uncached(request := session.primary_request, stream=False)
    session.check_repeatable(request, stream=False)


def _probe_plain_reply(session: CheckSession, prompt: str) -> None:
    session.send_and_validate(session.build_request(prompt))


def _probe_call(session: CheckSession, prompt: str) -> None:
    _require_calls(_check_lost_tokens(session, session.build_request(prompt)))


def _probe_custom_request(session: CheckSession) -> None:
    _check_lost_tokens(session, session.primary_request)


def _check_lost_tokens(session: CheckSession, request: ProbeRequest) -> ReplyPair:
    pair = session.send_and_validate(request)
    reply = pair.streamed
    if is_output_missing(reply) and reply.reasoning.strip():
        truncated_request = request.truncate_at(reply.token_count - MAX_MARKER_TOKENS)
        if reply.reasoning.strip() in session.send_cached(truncated_request, stream=True).reasoning:
            evidence = (
                f"the reasoning is over by token {truncated_request.max_tokens} of {reply.token_count}, "
                "and nothing comes after it"
            )
            session.record_finding(Finding(Fault.TOKENS_LOST, request, (evidence,), stream=True))
            session.findings.pop((Fault.EMPTY_TURN, diagnoses.EMPTY_TURNS), None)  # a symptom of the lost tokens
    return pair


def _require_calls(pair: ReplyPair, minimum: int = 1) -> None:
    if (call_count := max(len(reply.calls) for reply in pair)) < minimum:
        raise InconclusiveError("only one call came" if call_count else _NO_CALL_REASON)


def _probe_two_calls(session: CheckSession, *, single_call: bool) -> None:
    request = session.build_request(probe_types.READ_TWO_PROMPT)
    unlimited = session.send_in_both_modes(request)
    session.send_and_validate(replace(request, single_call=single_call))
    _require_calls(unlimited, 2)


def _probe_unknown_tool(session: CheckSession) -> None:
    for single_call in (False, True):
        session.send_and_validate(
            replace(session.build_request(probe_types.UNKNOWN_TOOL_PROMPT), single_call=single_call)
        )


def _probe_truncation(session: CheckSession, *regions: Region, single_call: bool = False) -> None:
    request = session.primary_request
    untruncated = session.send_cached(request, stream=True)
    if session.is_nondeterministic:
        raise InconclusiveError(NONDETERMINISTIC_REASON)
    if not untruncated.calls or untruncated.calls[0].parsed_arguments is None:
        raise InconclusiveError("the model made no complete call to truncate")
    if regions == ("reasoning",) and not untruncated.reasoning:
        raise InconclusiveError("the model does not reason")
    boundaries = find_token_boundaries(session, request, untruncated)
    if single_call:  # a server may constrain this mode with a grammar, which can change the untruncated reply
        constrained = session.send_and_validate(request := replace(request, single_call=True)).streamed
        if constrained != untruncated or constrained.token_count != untruncated.token_count:
            _require_calls(ReplyPair(constrained, constrained))
            boundaries = find_token_boundaries(session, request, constrained)
    limits = [
        limit for region in regions for limit in boundaries.get_token_limits(region, quick=session.quick or single_call)
    ]
    if not limits:
        raise InconclusiveError("no token limit falls in this region")
    for limit in limits:
        session.send_and_validate(request.truncate_at(limit), boundaries.validate_reply)


def _probe_single_call_truncation(session: CheckSession) -> None:
    regions: list[Region] = ["name", "arguments"] if session.quick else ["name", "arguments", "after"]
    _probe_truncation(session, *regions, single_call=True)


def _probe_copy(session: CheckSession, prompt: str, expected: str, *, with_tools: bool = True) -> None:
    request = replace(session.build_request(prompt), tools=probe_types.TOOLS if with_tools else ())
    pair = session.send_and_validate(request, create_encoding_validator(expected))
    if with_tools:
        _require_calls(pair)
    if any(expected in text for reply in pair for text in collect_strings(reply)):
        return
    if with_tools and (altered := _find_altered_value(session, request, pair.non_streamed, expected, (4, 11, 18))):
        session.record_finding(altered)
    raise InconclusiveError(
        f"the model may not have copied the text: {format_excerpt(collect_strings(pair.non_streamed)[-1])!r}"
    )


def _probe_quoted_markup(session: CheckSession, expected: str) -> None:
    """Probe a file that quotes markup. Small models seldom copy it, so first require evidence that this one did."""
    if not all(reply.calls for reply in session.send_in_both_modes(session.build_request(probe_types.WRITE_INDENTED))):
        raise InconclusiveError("no call came even for a file without markup")
    request = session.build_request(probe_types.WRITE_QUOTED.format(expected))
    pair = session.send_in_both_modes(request)
    if any(has_file(reply, expected) or has_file_in_content(reply, expected) for reply in pair):
        session.send_and_validate(request, create_file_validator(expected))
        return
    appears_complete = any(call.parsed_arguments for call in pair.non_streamed.calls)
    if not (appears_complete and (altered := _find_altered_value(session, request, pair.non_streamed, expected, (8,)))):
        raise InconclusiveError("no reply shows that the model wrote the file as it was given")
    session.record_finding(replace(altered, explicit_diagnosis=diagnoses.QUOTES_MISREAD))


def _find_altered_value(
    session: CheckSession, request: ProbeRequest, untruncated: ProbeReply, expected: str, token_offsets: tuple[int, ...]
) -> Finding | None:
    """Detect an altered value. A call truncated near its end is often returned raw, revealing the model's output."""
    start = expected[: len(expected) * 2 // 3]
    if any(start in text for text in collect_strings(untruncated)):
        return None
    variants = (start, json.dumps(start)[1:-1], json.dumps(start, ensure_ascii=False)[1:-1])
    for limit in (untruncated.token_count - tokens for tokens in token_offsets if tokens < untruncated.token_count):
        for stream in (False, True):
            truncated_reply = session.send_cached(truncated_request := request.truncate_at(limit), stream=stream)
            raw = truncated_reply.content + "".join(call.arguments for call in truncated_reply.calls)
            if any(variant in raw for variant in variants) and session.check_repeatable(
                truncated_request, stream=stream
            ):
                evidence = (
                    f"truncated at {limit} tokens: {format_excerpt(raw)!r}",
                    f"untruncated: {format_excerpt(collect_strings(untruncated)[-1])!r}",
                )
                return Finding(Fault.TEXT_ALTERED, request, evidence, stream=False)
    return None


def _probe_next_turn(session: CheckSession) -> None:
    request = session.build_request(probe_types.READ_PROMPT)
    replies = {stream: session.send_cached(request, stream=stream) for stream in (False, True)}
    calls = {stream: reply.calls[0] for stream, reply in replies.items() if reply.calls and reply.calls[0].id}
    if not calls:
        raise InconclusiveError("there is no call with an id to answer")
    for stream, call in calls.items():
        turn = replace(request, max_tokens=16, answered_call=call)
        if (error_reply := session.send_uncached(turn, stream=False)).is_error:
            if session.send_uncached(replace(turn, answered_call=replace(call, id=_SAFE_ID)), stream=False).is_error:
                session.record_finding(
                    Finding(Fault.RESULT_REFUSED, turn, (format_excerpt(error_reply.error),), stream=False)
                )
                return
            id_evidence = (
                f"the {'stream' if stream else 'response'} gave {format_excerpt(call.id)!r}; {_SAFE_ID!r} is accepted"
            )
            session.record_finding(
                Finding(Fault.ID_REFUSED, turn, (id_evidence, format_excerpt(error_reply.error)), stream=False)
            )


def _probe_tool_choice(session: CheckSession, prompt: str, choice: str) -> None:
    """Probe `tool_choice`, with a `prompt` that would lead an unconstrained model to violate `choice`."""
    if all(map(is_output_missing, session.send_in_both_modes(session.build_request(probe_types.READ_PROMPT)))):
        raise InconclusiveError("replies are empty even without tool_choice")
    request = session.build_request(prompt)
    if not any(reply.calls for reply in session.send_and_validate(replace(request, tool_choice=choice))):
        raise InconclusiveError("the token limit came before any call")


def _probe_tool_choice_none(session: CheckSession) -> None:
    """Probe `tool_choice="none"`. A server that ignores it repeats its earlier call, so a short limit suffices."""
    request = session.build_request(probe_types.READ_PROMPT)
    unconstrained = session.send_in_both_modes(request)
    is_brief = session.quick and unconstrained.non_streamed.token_count and not unconstrained.non_streamed.reasoning
    session.send_and_validate(
        replace(
            request,
            tool_choice="none",
            max_tokens=unconstrained.non_streamed.token_count + MAX_MARKER_TOKENS if is_brief else request.max_tokens,
        )
    )
    _require_calls(unconstrained)


def _probe_answer_schema(session: CheckSession) -> None:
    request = replace(session.build_request(probe_types.GREET_PROMPT), tools=(), schema=probe_types.GREETING_SCHEMA)
    if all(reply.is_truncated for reply in session.send_and_validate(request)):
        raise InconclusiveError("the token limit came before the answer ended")


def _probe_tool_schema(session: CheckSession, prompt: str, tool: JsonObject) -> None:
    _require_calls(session.send_and_validate(replace(session.build_request(prompt), tools=(tool,))))


def _create_truncation_probe(name: str, region: Region, cost: int) -> Probe:
    return Probe(
        name,
        lambda session: _probe_truncation(session, region),
        cost,
        is_required=region == "arguments",
        full_cost=3 * cost,
    )


def _create_copy_probe(
    name: str, prompt: str, expected: str, *, is_quick: bool = True, with_tools: bool = True
) -> Probe:
    return Probe(name, partial(_probe_copy, prompt=prompt, expected=expected, with_tools=with_tools), 3, is_quick)


_DETERMINISM = Probe("determinism", _probe_determinism, 3, is_required=True)
_TRUNCATION_PROBES = (
    _create_truncation_probe("cut in reasoning", "reasoning", 1),
    _create_truncation_probe("cut in the name", "name", 8),
    _create_truncation_probe("cut in the arguments", "arguments", 2),
    _create_truncation_probe("cut after the arguments", "after", 3),
)
PROBES = (
    _DETERMINISM,
    Probe("plain reply", partial(_probe_plain_reply, prompt=probe_types.GREET_PROMPT), 1),
    Probe("call", partial(_probe_call, prompt=probe_types.READ_PROMPT), 1, is_required=True),
    Probe("call with no arguments", partial(_probe_call, prompt=probe_types.TIME_PROMPT), is_quick=False),
    *_TRUNCATION_PROBES,
    Probe("two calls", partial(_probe_two_calls, single_call=False), 4),
    Probe("one-call mode", partial(_probe_two_calls, single_call=True), 3),
    Probe("one-call mode, cut", _probe_single_call_truncation, 5),
    Probe("tool not offered", _probe_unknown_tool, 4, is_quick=False),
    _create_copy_probe("non-ASCII arguments", probe_types.WRITE_NON_ASCII, probe_types.NON_ASCII_VALUE),
    _create_copy_probe(
        "non-ASCII content", probe_types.ECHO_NON_ASCII, probe_types.NON_ASCII, is_quick=False, with_tools=False
    ),
    _create_copy_probe("indentation", probe_types.WRITE_INDENTED, probe_types.INDENTED),
    _create_copy_probe(
        "leading indentation", probe_types.WRITE_INDENTED_FIRST, probe_types.INDENTED_FIRST, is_quick=False
    ),
    Probe("file that quotes markup", partial(_probe_quoted_markup, expected=probe_types.QUOTED_TAGS), 6),
    Probe(
        "file that quotes a call", partial(_probe_quoted_markup, expected=probe_types.QUOTED_CALL), 10, is_quick=False
    ),
    Probe("call id on the next turn", _probe_next_turn, needs_determinism=False),
    Probe(
        "tool_choice required",
        partial(_probe_tool_choice, prompt=probe_types.GREET_PROMPT, choice="required"),
        needs_determinism=False,
    ),
    Probe(
        "tool_choice named",
        partial(_probe_tool_choice, prompt=probe_types.READ_PROMPT, choice="get_time"),
        needs_determinism=False,
    ),
    Probe("tool_choice none", _probe_tool_choice_none, needs_determinism=False),
    Probe("answer with a schema", _probe_answer_schema, needs_determinism=False),
    Probe(
        "typed arguments",
        partial(_probe_tool_schema, prompt=probe_types.ALARM_PROMPT, tool=probe_types.TYPED_TOOL),
        4,
        needs_determinism=False,
    ),
    Probe(
        "strict tool",
        partial(_probe_tool_schema, prompt=probe_types.PAINT_PROMPT, tool=probe_types.STRICT_TOOL),
        4,
        needs_determinism=False,
    ),
)
# A custom request need not produce a call, so no truncation probe is required.
CUSTOM_REQUEST_PROBES = (
    _DETERMINISM,
    Probe("your request", _probe_custom_request, 1, is_required=True),
    *(replace(probe, is_required=False) for probe in _TRUNCATION_PROBES),
)
