"""The events that a parser emits, in input order."""

from dataclasses import dataclass, field
from typing import Final, Literal

EndReason = Literal["stop", "length", "stop_sequence", "abort"]
CallStatus = Literal["complete", "cut", "invalid"]
FinishReason = Literal["stop", "tool_calls", "length"]

# Every notice kind, with its default message.
NOTICE_KINDS: Final = {
    # From the parser.
    "repair": "The arguments were malformed, and were repaired.",
    "drift": "The markup deviated from the dialect's format, and was parsed leniently.",
    "misfit": "A value does not have the type that its parameter declares, so it was left as a string.",
    "dropped": "Some of a call's text is not in its arguments.",
    "cut_call": "Generation ended in the middle of a call.",
    "invalid_call": "A call's arguments could not be parsed.",
    "extra_call": "A call was left out, because only one call was allowed.",
    "echoed_call": "A call was left out, because it only repeats an earlier call.",
    "unknown_tool": "The model called {raw}, which was not offered, so the call was left as text.",
    "not_a_call": "Some text began like a call but was not one, so it was left as text.",
    "quoted_call": "A call seemed to be quoted rather than made, so it was left as text.",
    "unclosed_reasoning": "The reply ended before the model closed its reasoning.",
    # From the repair of an upstream server's response.
    "upstream_fault": "The upstream's response had an error that could not be fully repaired.",
    "not_forwarded": "The upstream's response had {raw}, for which this API has no field.",
    "estimated": "The upstream did not count tokens, so {raw} is an estimate.",
    # From the server, about a request.
    "not_applied": "The request asked for {raw}, which had no effect.",
    "unknown_model": "There is no model called {raw}, so the model with the alias * answered.",
    "not_enforced": "The output was not constrained to {raw}.",
    "tool_skipped": "A vendor-hosted tool was omitted from the prompt ({raw}).",
    "item_skipped": "A vendor-specific input item was omitted from the prompt ({raw}).",
    "media_omitted": "The model does not support the media at {raw}, so it was replaced with a placeholder.",
    "history_arguments_dropped": "An earlier call had invalid arguments, and was rendered with empty arguments.",
    "history_repaired": "Text in the conversation was added, moved or omitted, so that the template could render it.",
    "history_adapted": "A part of the conversation was converted to a format that the model supports.",
    "history_kept": "The template would have rewritten an earlier turn, which was kept as the model saw it.",
    "turn_closed": "The model's last turn had no end token, so one was added.",
}

# Events are not frozen: one is made for every token, and freezing would double its cost.


@dataclass(slots=True)
class Text:
    """A content delta. Content is the text addressed to the user.

    Attributes:
        text: The text to append. It is never empty.
    """

    text: str


@dataclass(slots=True)
class Reasoning:
    """A reasoning delta. Reasoning is the chain of thought that precedes the answer.

    Attributes:
        text: The text to append. It is never empty.
    """

    text: str


@dataclass(slots=True)
class CallStart:
    """A call was accepted. Its arguments follow, and then its `CallEnd`.

    Attributes:
        index: The call's zero-based index in the reply.
        name: The tool's name, exactly as it is in `tools`.
        id: The id that the model wrote before the arguments, if any. It is ignored by `==`.
    """

    index: int
    name: str
    id: str | None = field(default=None, compare=False)


@dataclass(slots=True)
class CallArguments:
    """A delta of a call's arguments.

    Attributes:
        index: The index of the call.
        text: JSON text to append. It is never empty.
    """

    index: int
    text: str


@dataclass(slots=True)
class CallEnd:
    """A call has ended. Its arguments are valid JSON if and only if `status` is `complete`.

    Attributes:
        index: The index of the call.
        status: `complete` if it can be run, `cut` if generation ended inside it, and otherwise `invalid`.
        id: The id that the model wrote, if any. Some models write it after the arguments. It is ignored by `==`.
    """

    index: int
    status: CallStatus
    id: str | None = field(default=None, compare=False)


@dataclass(slots=True)
class Notice:
    """A diagnostic: something was repaired, rejected or omitted.

    Attributes:
        kind: A machine-readable identifier, such as `repair`. Later releases may add kinds.
        raw: The text or the request field that it concerns, which may be empty.
        message: One human-readable sentence. Its wording may change, so it is ignored by `==`.
        tool_name: For `cut_call`, `invalid_call` or `quoted_call`, the tool that a buffered call named.
            It is ignored by `==`.
    """

    kind: str
    raw: str
    message: str = field(default="", compare=False)
    tool_name: str = field(default="", compare=False, repr=False)

    def __post_init__(self) -> None:
        self.message = self.message or NOTICE_KINDS.get(self.kind, "").replace("{raw}", self.raw)


@dataclass(slots=True)
class Finish:
    """The last event of every reply.

    Attributes:
        reason: `length` if the reply or a call was truncated, else `tool_calls` if there is a call, else `stop`.
    """

    reason: FinishReason


Event = Text | Reasoning | CallStart | CallArguments | CallEnd | Notice | Finish
