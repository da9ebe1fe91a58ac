"""Adapts a request to what a chat upstream accepts, from its errors and never from its host name.

Each difference between providers is one `Adaptation`: the wording of an error, and a rewrite of the request body. When
the upstream rejects a request with 400 or 422, the first matching rewrite that changes the body is applied, and the
request is sent again. Each is tried at most once. If the request then succeeds, the `ModelProfile` of that model
remembers them for ten minutes, and later requests are rewritten before they are sent:

    request 1    reasoning_effort: "none"    400 "`reasoning_effort` must be one of ..."
                 without the field           200, with a notice
    request 2    without the field           200, with a notice

Except for the streaming fields, a top-level field that a Chat Completions client set is never removed.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b

from cachetools import TTLCache

from tailrace.backends.chat import history_rewrites
from tailrace.backends.chat.history_rewrites import omit_fields
from tailrace.backends.request import Request
from tailrace.engines.upstream.errors import UpstreamResponseError
from tailrace.parsing.events import Notice
from tailrace.repair.aggregation import Json, filter_objects
from tailrace.repair.choices import REASONING_FIELDS

_MAX_REMEMBERED_ADAPTATIONS = 256
_ADAPTATION_TTL_SECONDS = 600  # so that one client's invalid request cannot disable a feature permanently
_MAX_RETRIES = 12
# Removing one of these would change the meaning of the request, or its cache isolation.
_ESSENTIAL_FIELDS = frozenset(
    {"model", "messages", "tools", "tool_choice", "response_format", "stop", "temperature", "top_p", "cache_salt"}
    | {"max_tokens", "max_completion_tokens", "stream", "stream_options"}
)
_REQUIRED_WORDING = "missing|must be passed|is required"


@dataclass(slots=True)
class ModelProfile:
    """What the responses of one upstream model have shown about it."""

    reasoning_form: str = ""  # a name in `REASONING_FIELDS`, `THINKING_PARTS` or `THINK_TAGS`; empty if unknown
    adaptation_keys: TTLCache[str, bool] = field(
        default_factory=lambda: TTLCache(_MAX_REMEMBERED_ADAPTATIONS, _ADAPTATION_TTL_SECONDS)
    )


@dataclass(frozen=True, slots=True)
class Adaptation:
    key: str
    error_pattern: str  # a case-insensitive regex, searched for in the error's message and `param`
    rewrite_body: Callable[[Json], Json]
    notice: Notice | None = None  # if the rewrite loses or alters something
    is_remembered: bool = True


def _rewrite_messages(rewrite: Callable[[list[Json]], list[Json]]) -> Callable[[Json], Json]:
    return lambda body: body | {"messages": rewrite(body["messages"])}


def _create_removal_notice(name: str) -> Notice:
    return Notice("not_applied", name, f"The upstream rejects {name}, so the request was sent without it.")


def _remove_cache_control(body: Json) -> Json:
    body = omit_fields(body, "cache_control")
    body["messages"] = list(map(history_rewrites.remove_cache_control, body["messages"]))
    if "tools" in body:
        body["tools"] = [omit_fields(tool, "cache_control") for tool in body["tools"]]
    return body


def _rename_token_limit(body: Json) -> Json:
    return {"max_completion_tokens" if name == "max_tokens" else name: value for name, value in body.items()}


_STREAM_ADAPTATIONS = (
    Adaptation(
        "stream_options", r"\b(stream_options|include_usage)\b", lambda body: omit_fields(body, "stream_options")
    ),
    Adaptation(  # often rejected only together with another field
        "stream", r"\bstream(ing)?\b", lambda body: omit_fields(body, "stream", "stream_options"), is_remembered=False
    ),
)
_HISTORY_ADAPTATIONS = (
    Adaptation(  # DeepSeek, Moonshot
        "required reasoning",
        rf"^(?=.*reasoning_content)(?=.*({_REQUIRED_WORDING}))",
        _rewrite_messages(history_rewrites.fill_reasoning),
    ),
    Adaptation(  # Mistral, and many chat templates
        "late system message",
        r"role 'system' after role|system message must be at the beginning",
        _rewrite_messages(history_rewrites.convert_late_system_messages),
        Notice("not_applied", "a late system message", "The upstream rejects it, so it was sent as a user message."),
    ),
    Adaptation(  # Mistral
        "user after result",
        r"role 'user' after role 'tool'",
        _rewrite_messages(history_rewrites.separate_results_from_user),
        Notice(
            "not_applied",
            "a user message after a tool result",
            "The upstream rejects that order, so a short assistant message was inserted.",
        ),
    ),
    Adaptation("short ids", r"with a length of 9", _rewrite_messages(history_rewrites.shorten_call_ids)),  # Mistral
)
_PREFIX_ADAPTATION = Adaptation("prefix", r"assistant with prefix", _rewrite_messages(history_rewrites.mark_prefix))
_TOKEN_LIMIT_ADAPTATION = Adaptation("max_completion_tokens", r"\bmax_completion_tokens\b", _rename_token_limit)
# It matches any error, since a server that accepts only string content does not name `cache_control`.
_CACHE_CONTROL_ADAPTATION = Adaptation(
    "cache_control", "", _remove_cache_control, _create_removal_notice("cache_control")
)


class RequestAdapter:
    """Holds one request's `body`, and rewrites it until the upstream accepts it."""

    def __init__(self, request: Request, body: Json, profile: ModelProfile) -> None:
        self.body = body
        self.notices: list[Notice] = []
        self.profile = profile
        self._applied_keys: list[str] = []
        self._retry_count = 0
        self._untried = list(_iter_adaptations(request, body, profile.reasoning_form))
        self._untried = [
            adaptation
            for adaptation in self._untried
            if not (profile.adaptation_keys.get(adaptation.key) and self._apply_adaptation(adaptation))
        ]

    def adapt_to_error(self, error: UpstreamResponseError) -> bool:
        """Rewrite `body` to avoid `error`. Return whether it changed, in which case the request should be retried."""
        if error.status not in (400, 422) or error.is_context_overflow or self._retry_count == _MAX_RETRIES:
            return False
        self._retry_count += 1
        error_text = f"{error.message} {error.error_fields.get('param', '')}"
        for adaptation in self._untried:
            is_match = re.search(adaptation.error_pattern, error_text, re.IGNORECASE | re.DOTALL)
            if is_match and self._apply_adaptation(adaptation):
                self._untried.remove(adaptation)
                return True
        return False

    def remember_adaptations(self) -> None:
        """Record the applied adaptations in the profile. Call it once the upstream has accepted `body`."""
        keys = self.profile.adaptation_keys
        keys.update({key: True for key in self._applied_keys if key not in keys})  # use does not extend the TTL

    def get_marked_prefix(self) -> str:
        """Return the text of the prefill if it was marked with `prefix`, or else an empty string."""
        if _PREFIX_ADAPTATION.key not in self._applied_keys:
            return ""
        content = self.body["messages"][-1]["content"]
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)

    def _apply_adaptation(self, adaptation: Adaptation) -> bool:
        body = adaptation.rewrite_body(self.body)
        if body == self.body:
            return False
        self.body = body
        self.notices += [adaptation.notice] if adaptation.notice else []
        self._applied_keys += [adaptation.key] if adaptation.is_remembered else []
        return True


def _iter_adaptations(request: Request, body: Json, reasoning_form: str) -> Iterator[Adaptation]:
    """Yield the adaptations that may apply to `request`, in order of precedence."""
    yield from _STREAM_ADAPTATIONS
    if filter_objects(body["messages"]) == body["messages"]:
        yield from _HISTORY_ADAPTATIONS
        yield from (_create_reasoning_adaptation(name, reasoning_form) for name in REASONING_FIELDS)
    if not request.chat_body:
        yield _TOKEN_LIMIT_ADAPTATION
    if request.conversation.continue_final_message:
        yield _PREFIX_ADAPTATION
    for name in body:
        if name not in _ESSENTIAL_FIELDS and name not in (request.chat_body or ()):
            yield _create_field_adaptation(name, body[name])
    if not request.chat_body:
        yield _CACHE_CONTROL_ADAPTATION


def _create_reasoning_adaptation(name: str, reasoning_form: str) -> Adaptation:
    """Move reasoning from the rejected message field `name` to the upstream's own form, or remove it."""
    target_form = reasoning_form if reasoning_form not in ("", name) else None
    return Adaptation(
        f"messages.{name}",
        rf"^(?!.*({_REQUIRED_WORDING})).*\b{name}\b",
        _rewrite_messages(lambda messages: history_rewrites.move_reasoning(messages, name, target_form)),
        None if target_form else _create_removal_notice(f"messages[].{name}"),
    )


def _create_field_adaptation(name: str, value: object) -> Adaptation:
    """Remove a top-level field. The key includes its value, so that one invalid value does not disable all others."""
    field_text = ascii((name, None if name == "prompt_cache_key" else value))  # that key differs in each session
    return Adaptation(
        blake2b(field_text.encode(), digest_size=16).hexdigest(),
        rf"\b{re.escape(name)}\b",
        lambda body: omit_fields(body, name),
        _create_removal_notice(name),
    )
