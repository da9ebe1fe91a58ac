"""The failures that recovery detects, and the actions that it tries for each.

A grammar may repair syntax, and never meaning: after an unknown name it would make the model call a tool that it did
not intend, and after a missing value it would make the model invent one. So only `invalid_call` is rewound.

A `schema_violation` is resampled first, because a small model that is shown its failed call tends to copy it.
"""

from dataclasses import dataclass
from typing import Final, Literal

from tailrace.parsing.events import Notice
from tailrace.parsing.reply import Call

FailureKind = Literal[
    "wrong_type",
    "invalid_call",
    "ambiguous_call",
    "schema_violation",
    "unknown_tool",
    "unnamed_call",
    "no_answer",
    "empty_reply",
    "reasoning_loop",
    "reasoning_limit",
    "call_loop",
    "invalid_output",
    "truncated_call",
]
RetryAction = Literal["rewind", "feedback", "resample", "close_reasoning"]

# The actions for each failure, in order of preference. An action is skipped if the backend does not support it, or if
# it cannot change the outcome. Feedback works on every backend, so it is the last resort, and the only one repeated.
RETRY_ACTIONS: Final[dict[FailureKind, tuple[RetryAction, ...]]] = {
    "invalid_call": ("rewind", "feedback"),
    "ambiguous_call": ("feedback",),
    "schema_violation": ("resample", "feedback"),
    "unknown_tool": ("feedback",),
    "unnamed_call": ("feedback",),
    "no_answer": ("close_reasoning", "feedback"),
    "empty_reply": ("resample", "feedback"),
    "reasoning_loop": ("close_reasoning", "feedback"),
    "reasoning_limit": ("close_reasoning",),
    "invalid_output": ("resample", "feedback"),
}

# Each notice kind of recovery, with the action in its message. The `raw` of such a notice is a `FailureKind`.
_ACTION_DESCRIPTIONS: Final = {
    "conversion": "The value was converted.",
    "rewind": "The call was generated again under its grammar.",
    "feedback": "The model was told of the error, and replied again.",
    "resample": "The reply was generated again.",
    "close_reasoning": "The reasoning was closed, and generation continued.",
    "repeats_dropped": "The repeats were left out.",
    "placeholder": "It was sent with an error in place of its arguments.",
    "not_recovered": "No retry corrected it.",
}
RECOVERY_NOTICE_KINDS: Final = frozenset(_ACTION_DESCRIPTIONS)
PLACEHOLDER_ERROR_KEY: Final = "tailrace_error"  # the only argument of a placeholder call

_FAILURE_DESCRIPTIONS: Final[dict[FailureKind, str]] = {
    "wrong_type": "An argument of {tool} had the wrong JSON type.",
    "invalid_call": "The call to {tool} could not be parsed.",
    "ambiguous_call": "The call to {tool} had a value that contains markup, so its end was ambiguous.",
    "schema_violation": "The arguments of {tool} did not match its schema.",
    "unknown_tool": "The model called a tool that was not offered.",
    "unnamed_call": "The model started a call that had no readable name or arguments.",
    "no_answer": "The model reasoned, but gave no answer.",
    "empty_reply": "The model's reply was empty.",
    "reasoning_loop": "The model's reasoning repeated one passage.",
    "reasoning_limit": "The model's reasoning would have left no tokens for an answer.",
    "call_loop": "The model kept repeating a call.",
    "invalid_output": "The output did not satisfy the request's constraints.",
    "truncated_call": "The reply ended inside a call.",
}


@dataclass(frozen=True, slots=True)
class Failure:
    """Why an attempt cannot be sent as it is."""

    kind: FailureKind
    call: Call | None = None  # the failed call, if it has a name
    text: str = ""  # the raw text from the failed call onwards, if the parser left it as text
    detail: str = ""  # the error, for the model; it may quote output, so it is never logged
    later_tool_names: frozenset[str] = frozenset()  # of the calls withheld after it, with "" for an unknown name

    @property
    def description(self) -> str:
        """One sentence that quotes no output, other than the name of an offered tool."""
        return _FAILURE_DESCRIPTIONS[self.kind].format(tool=self.call.name if self.call else "a tool")

    def build_notice(self, action: str) -> Notice:
        """Return the notice that `action`, one of `RECOVERY_NOTICE_KINDS`, was taken for this failure."""
        return Notice(action, self.kind, f"{self.description} {_ACTION_DESCRIPTIONS[action]}")
