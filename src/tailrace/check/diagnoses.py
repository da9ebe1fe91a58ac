"""Diagnoses: the severity of each fault for the user of an agent, and its remedies.

A fault is what a validator observed, and one server bug often produces several. So the report groups them by diagnosis.
A server that does not parse calls leaves one in the content, and appears to ignore `tool_choice`: two faults, one bug.

A remedy names tailrace only where tailrace fixes the bug. Proxying a chat route, it sees only the server's parsed
output, so it can repair misplaced or malformed fields, but nothing that was lost or not enforced.
"""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, auto

from tailrace.check.faults import Fault


class Severity(IntEnum):
    LOW = auto()  # cosmetic; no work is lost
    MEDIUM = auto()  # the agent fails or is misled, but only with some clients or options, or only in its text
    HIGH = auto()  # the agent acts incorrectly, or cannot continue


# Remedies that use tailrace.
_PROXY_REMEDY = "tailrace repairs this as a proxy: `tailrace serve --upstream {url} --upstream-kind chat`."
_PARSER_REMEDY = (
    "tailrace avoids this when it runs the model (`tailrace serve MODEL`), or takes over from your server's chat "
    "route (add `--upstream URL`). It cannot do so for a hosted API."
)
_GRAMMAR_REMEDY = (
    "tailrace enforces this when it runs the model (`tailrace serve MODEL`), or takes over from the chat route of "
    "llama-server, vLLM or SGLang (add `--upstream URL`). It cannot do so for a hosted API."
)
_RECOVERY_REMEDY = (
    "tailrace detects this and retries the turn, when it runs the model (`tailrace serve MODEL`) or is in front of "
    "your server (add `--upstream URL`)."
)
_TAILRACE_SERVER_REMEDY = (
    "This server is tailrace. As a proxy for a chat route, it cannot repair every upstream fault, so give it the "
    "model or a raw completions route. If it has one of those, look for a notice in its log, and report the fault."
)
_RETRY_LIMIT_REMEDY = (
    "This server is tailrace, so its retries are disabled or exhausted. Check `--calls` and `--max-retries`."
)
_KNOWN_OWNERS = ("llamacpp", "vllm", "sglang", "library")  # "library" is Ollama


@dataclass(frozen=True, slots=True, eq=False)
class Diagnosis:
    id: str
    severity: Severity
    title: str
    consequence: str
    faults: tuple[Fault, ...] = ()  # those that it is the default diagnosis for
    flags: Mapping[str, str] = field(default_factory=dict)  # by `owned_by` in the server's list of models
    advice: str = ""  # for any server
    tailrace_remedy: str = ""

    def get_remedies(self, url: str, owner: str) -> list[str]:
        """Return the remedies for the server at `url`. If `owner` is unknown, every server's flags are included."""
        flags = [
            self.flags.get(each, "") for each in ([owner] if owner in (*_KNOWN_OWNERS, "tailrace") else _KNOWN_OWNERS)
        ]
        tailrace_remedy = self.tailrace_remedy.format(url=shlex.quote(url))
        if tailrace_remedy and owner == "tailrace":
            tailrace_remedy = _RETRY_LIMIT_REMEDY if tailrace_remedy == _RECOVERY_REMEDY else _TAILRACE_SERVER_REMEDY
        return [remedy for remedy in (*flags, self.advice, tailrace_remedy) if remedy]


CALLS_UNPARSED = Diagnosis(
    "calls_unparsed",
    Severity.HIGH,
    "Tool calls arrive as text",
    "Your agent does not run the tool. It shows you the call as if that were the answer, and stops.",
    (Fault.CALL_IN_CONTENT,),
    flags={
        "vllm": "Start vLLM with `--enable-auto-tool-choice --tool-call-parser NAME`.",
        "sglang": "Start SGLang with `--tool-call-parser NAME`.",
        "llamacpp": "Start llama-server with `--jinja`, and give the model's own template with `--chat-template-file`.",
        "library": "In Ollama, give the model a `TEMPLATE` in its Modelfile that shows how it writes a call.",
        "tailrace": "If tailrace is in front of a chat route and the call has no tag, give it the model's `--dialect`.",
    },
    advice="Check that the server's chat template and tool parser are the ones for this model.",
    tailrace_remedy=f"{_PROXY_REMEDY} If the call has no tag before it, add the model's `--dialect`.",
)
CALLS_LOST = Diagnosis(
    "calls_lost",
    Severity.HIGH,
    "Tool calls are lost",
    "The model writes a call and your agent gets nothing. It stops in the middle of its task, with no error.",
    (Fault.CALL_LOST, Fault.TOKENS_LOST),
    advice="Check that the server's tool parser is the one for this model.",
    tailrace_remedy=_PARSER_REMEDY,
)
EMPTY_TURNS = Diagnosis(
    "empty_turns",
    Severity.HIGH,
    "A turn ends with no call, no answer and no error",
    "Your agent treats the empty reply as the end of its task, and stops with no error.",
    (Fault.EMPTY_TURN,),
    advice="If the reply has reasoning, check that the server's reasoning parser is the one for this model. "
    "Otherwise, make your client retry an empty reply.",
    tailrace_remedy=_RECOVERY_REMEDY,
)
CALLS_DIFFER = Diagnosis(
    "calls_differ",
    Severity.HIGH,
    "Streaming changes the tool calls",
    "In one of the two modes, your agent misses a call, runs it twice, or runs it with other arguments.",
    advice="If one mode is right in what was seen, make your client use that mode.",
    tailrace_remedy=_PARSER_REMEDY,
)
VALUES_DAMAGED = Diagnosis(
    "values_damaged",
    Severity.HIGH,
    "The server changes what the model wrote",
    "Files are saved with wrong characters or wrong indentation, and your agent reports success.",
    (Fault.TEXT_GARBLED, Fault.TEXT_ALTERED),
    tailrace_remedy=_PARSER_REMEDY,
)
QUOTES_MISREAD = Diagnosis(
    "quotes_misread",
    Severity.HIGH,
    "Tool-call markup inside a file breaks the call that writes it",
    "When your agent writes a chat template, a parser test or notes on tool calls, the file is damaged or not saved.",
    (Fault.QUOTE_BROKEN,),
    tailrace_remedy=_PARSER_REMEDY,
)
TRUNCATION_HIDDEN = Diagnosis(
    "cuts_hidden",
    Severity.HIGH,
    "A reply that ran out of tokens looks finished",
    "Your agent is not told that the reply was truncated. It may save half a file, or stop as if its work were done.",
    (Fault.CUT_AS_COMPLETE, Fault.CUT_UNREPORTED),
    advice="Raise your client's token limit, so that fewer replies are truncated.",
    tailrace_remedy=_PARSER_REMEDY,
)
RESULTS_REJECTED = Diagnosis(
    "results_refused",
    Severity.HIGH,
    "The server rejects the result of its own tool call",
    "Your agent runs its first tool, and the next request fails. Trying again fails in the same way.",
    (Fault.ID_REFUSED, Fault.RESULT_REFUSED),
    advice="The error that was seen may name a rule of the chat template. If so, give the server another template.",
    tailrace_remedy=_PARSER_REMEDY,
)
CHOICE_IGNORED = Diagnosis(
    "choice_ignored",
    Severity.HIGH,
    "The server accepts tool_choice and does not obey it",
    "A program that requires or forbids a tool call gets the opposite, or another tool, with no error. Frameworks "
    "use tool_choice for structured output and for routing. An agent that leaves it at auto is not affected.",
    (Fault.CHOICE_IGNORED,),
    advice="Offer only the tools that may be called, and check the name of each call before you run it.",
    tailrace_remedy=_GRAMMAR_REMEDY,
)
SCHEMA_IGNORED = Diagnosis(
    "schema_ignored",
    Severity.HIGH,
    "The server accepts a JSON schema and does not enforce it",
    "A program that trusts the schema gets text that does not parse, or values that it ruled out, with no error.",
    (Fault.SCHEMA_IGNORED, Fault.STRICT_IGNORED),
    advice="Describe the schema in your prompt too, validate each reply, and retry when one is invalid.",
    tailrace_remedy=_GRAMMAR_REMEDY,
)
CALLS_MISFRAMED = Diagnosis(
    "calls_misframed",
    Severity.HIGH,
    "Tool calls are streamed in a form that some clients misread",
    "Those clients lose the call, or run it with the wrong arguments, and may show no error.",
    (Fault.NO_CALL_INDEX, Fault.NAME_SPLIT, Fault.PLACEHOLDER_ARGUMENTS, Fault.COPIES_DIFFER),
    advice="Turn streaming off, if your client allows that.",
    tailrace_remedy=_PROXY_REMEDY,
)
SERVER_FAILS = Diagnosis(
    "server_fails",
    Severity.MEDIUM,
    "The server fails on a valid request",
    "Your agent gets an error in place of a reply. Trying again fails in the same way.",
    (Fault.SERVER_ERROR, Fault.UNREADABLE),
    advice="Read the server's log, and send its maintainers the request below.",
)
ARGUMENTS_INVALID = Diagnosis(
    "arguments_invalid",
    Severity.MEDIUM,
    "The server returns calls that violate their tool's schema",
    "The model may be the cause, but the server does not catch it. An agent that validates arguments loses a turn, "
    "and one that does not runs the tool with a missing or mistyped value.",
    (Fault.ARGUMENTS_INVALID,),
    advice="Validate each call before you run it, and return the error to the model as the tool's result.",
    tailrace_remedy=_RECOVERY_REMEDY,
)
ONE_CALL_IGNORED = Diagnosis(
    "one_call_ignored",
    Severity.MEDIUM,
    "The server sends several calls when the client allows one",
    "A client that turns parallel calls off may run only the first, or run calls that should have waited for a result.",
    (Fault.ONE_CALL_IGNORED,),
    advice="Make your client answer every call in a reply.",
    tailrace_remedy=f"{_PROXY_REMEDY} It passes on only the first call.",
)
MARKUP_SHOWN = Diagnosis(
    "markup_shown",
    Severity.MEDIUM,
    "The model's markup is left in its answers",
    "You see tags such as <think> in the chat, and a program that reads the answer has to remove them.",
    (Fault.MARKUP_LEAKED,),
    flags={
        "vllm": "If the markup is reasoning, start vLLM with `--reasoning-parser NAME`.",
        "sglang": "If the markup is reasoning, start SGLang with `--reasoning-parser NAME`.",
        "llamacpp": "If the markup is reasoning, start llama-server with `--reasoning-format deepseek`.",
    },
    tailrace_remedy=f"If the markup is reasoning or a call's tag, {_PROXY_REMEDY}",
)
TEXT_DIFFERS = Diagnosis(
    "text_differs",
    Severity.MEDIUM,
    "Streaming changes the answer",
    "The calls are the same, but in one of the two modes some of the text is lost, added or moved.",
    (Fault.MODES_DIFFER,),
    advice="If one mode is right in what was seen, make your client use that mode.",
    tailrace_remedy=_PARSER_REMEDY,
)
FIELDS_REPEATED = Diagnosis(
    "fields_repeated",
    Severity.MEDIUM,
    "The stream repeats fields that should come once",
    "Some clients join the repeats, and then send back a role such as assistantassistant, or a doubled id or name.",
    (Fault.ROLE_REPEATED, Fault.ID_REPEATED, Fault.NAME_REPEATED),
    advice="Turn streaming off, if your client is one of those named.",
    tailrace_remedy=_PROXY_REMEDY,
)
WIRE_FORMAT = Diagnosis(
    "wire_format",
    Severity.MEDIUM,
    "Replies depart from the API's format",
    "The clients named here raise an error, or miss part of the reply. Others may work.",
    tailrace_remedy=_PROXY_REMEDY,
)
TRUNCATED_TEXT_DIFFERS = Diagnosis(
    "cut_text_differs",
    Severity.LOW,
    "A reply that runs out of tokens is not always shown in the same way",
    "Some of its text is missing, or depends on streaming. The reply was unfinished anyway, and no call that your "
    "agent could run is changed.",
    (Fault.PROSE_LOST,),
    advice="No action is needed. A higher token limit makes it rarer.",
)
SPACING_DIFFERS = Diagnosis(
    "spacing_differs",
    Severity.LOW,
    "Streaming changes the spaces around the answer",
    "You are unlikely to notice. It can fail a test that compares replies, or cost the next turn its prompt cache.",
    (Fault.WHITESPACE_DIFFERS,),
    advice="No action is needed.",
)

# At equal severity, the earlier definition is reported first.
DIAGNOSES = tuple(value for value in globals().values() if isinstance(value, Diagnosis))


def get_default_diagnosis(fault: Fault) -> Diagnosis:
    """Return the default diagnosis for `fault`. A validator with more context may choose another."""
    return next((diagnosis for diagnosis in DIAGNOSES if fault in diagnosis.faults), WIRE_FORMAT)
