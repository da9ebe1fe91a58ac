"""The Completions request schema, and its conversion to one internal `Request` per prompt."""

from typing import Annotated, Any

from msgspec import Meta

from tailrace.apis.chat.reader import StreamOptions
from tailrace.apis.logprobs import TokenOptions, TopLogprobsCount
from tailrace.apis.request_fields import NO_LIMIT, CommonFields, OutputFormat, reject_fields
from tailrace.apis.request_limits import MAX_CHOICES, ChoiceCount, check_count, read_stop_strings
from tailrace.apis.serialization import convert_value
from tailrace.backends.request import PlainPrompt, Request
from tailrace.prompts.conversation import Conversation

_DEFAULT_MAX_TOKENS = 16  # the default in OpenAI's specification
_TokenIds = list[Annotated[int, Meta(ge=0)]]


class CompletionsRequest(CommonFields, kw_only=True):
    """The request body. Unknown fields are ignored, and null is equivalent to an absent field."""

    prompt: str | list[Any]
    max_tokens: Annotated[int, Meta(ge=NO_LIMIT)] | None = None
    stop: str | list[str] | None = None
    stream_options: StreamOptions | None = None
    n: ChoiceCount | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    logprobs: TopLogprobsCount | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    # Unsupported: declared only so that they can be rejected.
    suffix: str | None = None
    best_of: int | None = None
    prompt_logprobs: int | None = None
    response_format: OutputFormat | None = None

    def get_token_options(self) -> TokenOptions:
        return TokenOptions(self.logprobs, bool(self.return_token_ids), bool(self.return_tokens_as_token_ids))


def read_requests(api_request: CompletionsRequest) -> list[Request]:
    output_format = api_request.get_output_format({"response_format": api_request.response_format})
    reject_fields(
        ("suffix", api_request.suffix, "not supported; use /infill, or write the model's own infill tokens in prompt"),
        (
            "best_of",
            api_request.best_of not in (None, api_request.n or 1),
            "not supported; ask for n choices with logprobs",
        ),
        ("prompt_logprobs", api_request.prompt_logprobs is not None, "not supported; send echo and logprobs"),
        (
            output_format.param,
            output_format.schema is not None or output_format.text,
            "not supported on this route; use /v1/chat/completions",
        ),
    )
    limit = _DEFAULT_MAX_TOKENS if api_request.max_tokens is None else api_request.max_tokens
    stops = read_stop_strings(
        [api_request.stop] if isinstance(api_request.stop, str) else api_request.stop or [], "stop"
    )
    sampling = api_request.get_sampling_params()
    return [
        Request(
            conversation=Conversation(()),
            plain_prompt=PlainPrompt(prompt, bool(api_request.echo), api_request.add_special_tokens is not False),
            sampling=sampling,
            max_tokens=None if limit == NO_LIMIT else limit,
            stop=stops,
            wants_ids=api_request.get_token_options().needs_ids,
            logprobs=api_request.logprobs,
            model=api_request.model or "",
            cache_salt=api_request.cache_salt or "",
            priority=api_request.priority or 0,
            notices=tuple(api_request.report_ignored_fields()),
        )
        for prompt in _read_prompts(api_request.prompt, api_request.n or 1)
    ]


def _read_prompts(prompt: str | list[Any], choice_count: int) -> list[str | list[int]]:
    """Return the list of prompts. `prompt` is a string, a list of token ids, or a list of either."""
    if isinstance(prompt, str):
        return [prompt]
    if not prompt or isinstance(prompt[0], int):
        return [convert_value(prompt, _TokenIds, "prompt")]
    check_count(len(prompt) * choice_count, MAX_CHOICES, "choices", "prompt")
    return [
        item if isinstance(item, str) else convert_value(item, _TokenIds, f"prompt[{index}]")
        for index, item in enumerate(prompt)
    ]
