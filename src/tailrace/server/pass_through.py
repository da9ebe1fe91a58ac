"""The routes that are forwarded unchanged to the server that runs the model."""

import re
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Raw

from tailrace.apis.chat_proxy import read_model_name
from tailrace.apis.request_fields import SamplingFields
from tailrace.apis.request_limits import MAX_BIASES, MAX_CHOICES, ChoiceCount, check_count, read_stop_strings
from tailrace.apis.serialization import decode_json, encode_openai_error_event
from tailrace.backends.deadline import Deadline
from tailrace.backends.media_urls import find_media_urls
from tailrace.errors import ReplyError
from tailrace.parsing.events import Notice
from tailrace.server.limits import ServerLimits
from tailrace.server.response import AsgiResponseWriter, build_write_timeout_error

# The upstream path comes from this list, never from the client, so the upstream's admin routes are unreachable.
PASS_THROUGH_ROUTES = ("/v1/embeddings", "/v1/completions", "/v1/rerank", "/infill", "/tokenize", "/detokenize")

_PROMPT_LIST_PATTERN = re.compile(rb'\[\s*["[{]')  # a list of numbers is one prompt


_TopLogprobsCount = Annotated[int, Meta(le=1024)]


class _CompletionFields(SamplingFields, kw_only=True):
    """The fields of a proxied completion that have limits. Those that chat also has are limited in the same way."""

    logit_bias: (
        Annotated[dict[str, Raw], Meta(max_length=MAX_BIASES)]
        | Annotated[list[Raw], Meta(max_length=MAX_BIASES)]
        | None
    ) = None  # type: ignore[assignment]
    stop: str | list[str] | None = None
    logprobs: _TopLogprobsCount | bool | None = None
    n_probs: _TopLogprobsCount | None = None
    prompt: Raw = Raw()
    n: ChoiceCount | None = None
    n_cmpl: ChoiceCount | None = None  # llama-server's alias of `n`
    best_of: ChoiceCount | None = None


@dataclass(frozen=True, slots=True)
class PassThroughRequest:
    """A pass-through request. Only the model name and the fields that the limits need are decoded."""

    text: bytes
    model: str
    fields: Mapping[str, Raw]
    media_urls: Sequence[tuple[str, str]]
    choice_count: int

    @classmethod
    def from_json(cls, route: str, text: bytes) -> "PassThroughRequest":
        model, fields = read_model_name(text), decode_json(text, dict[str, Raw])
        choice_count = 1
        if route in ("/v1/completions", "/infill"):
            completion = decode_json(text, _CompletionFields)
            read_stop_strings([completion.stop] if isinstance(completion.stop, str) else completion.stop or (), "stop")
            choice_count = _count_choices(completion)
        return cls(text, model, fields, list(find_media_urls(fields)), choice_count)


def _count_choices(request: _CompletionFields) -> int:
    prompt_count = (
        len(decode_json(bytes(request.prompt), list[Raw])) if _PROMPT_LIST_PATTERN.match(request.prompt) else 1
    )
    choice_count = prompt_count * max(request.n or 1, request.n_cmpl or 1, request.best_of or 1)
    check_count(choice_count, MAX_CHOICES, "choices", "prompt")
    return choice_count


async def relay_response(
    content_type: str,
    chunks: AsyncIterator[bytes],
    notices: Sequence[Notice],
    writer: AsgiResponseWriter,
    limits: ServerLimits,
) -> None:
    """Relay the upstream's body unmodified, with the kind of each notice in a `tailrace-notice` header."""
    await writer.start_stream(
        _encode_stream_error, content_type, [("tailrace-notice", notice.kind) for notice in notices]
    )
    async for chunk in chunks:
        async with Deadline(limits.client_timeout_seconds, build_write_timeout_error(limits)):
            await writer.write_chunk(chunk)


def _encode_stream_error(error: ReplyError) -> bytes:
    """Encode an SSE error event. After a partial JSON body, it ensures that the body does not parse as complete."""
    return b"\n\n" + encode_openai_error_event(error)
