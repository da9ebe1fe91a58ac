"""The API-independent representation of a client request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tailrace.backends.shared_preparation import SharedPreparation
from tailrace.engines.protocol import StepBatching as StepBatching  # the server does not import engines
from tailrace.parsing.events import Notice
from tailrace.parsing.parser import CallMode
from tailrace.parsing.tools import AUTO_TOOL_CHOICE, ToolChoice
from tailrace.prompts.conversation import Conversation


@dataclass(frozen=True, slots=True)
class PlainPrompt:
    """A raw prompt from the client. Special tokens in it are tokenized as control tokens."""

    content: str | list[int]
    echo: bool = False  # prepend the prompt to the response
    add_special_tokens: bool = True  # such as BOS; applies only to a text prompt


@dataclass(frozen=True, slots=True)
class TextFormat:
    """A constraint on the answer that is not a JSON Schema."""

    kind: Literal["regex", "choice", "grammar"]
    sources: tuple[str, ...]  # the choices, or else one pattern or GBNF grammar
    param: str  # the request field that set it


@dataclass(frozen=True, slots=True)
class Request:
    """Built by each API's request reader, independently of the model. The server adds values from HTTP headers."""

    conversation: Conversation
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the sampling fields and extensions that are set
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    tool_choice: ToolChoice = AUTO_TOOL_CHOICE
    strict_tools: frozenset[str] = frozenset()
    parallel_tool_calls: bool = True
    answer_schema: Mapping[str, Any] | None = None
    answer_param: str = "response_format"  # the API's name for the `answer_schema` field
    answer_text: TextFormat | None = None  # excludes `answer_schema`
    thinking_budget: int | None = None  # in tokens
    wants_ids: bool = False  # return prompt and output token ids in `GenerationState.token_log`
    logprobs: int | None = None  # the number of top logprobs per token; None disables logprobs
    plain_prompt: PlainPrompt | None = None  # replaces the conversation; only then may `max_tokens` be 0
    chat_body: Mapping[str, Any] | None = None  # replaces the conversation, if `Backend.accepts_chat_body`
    reasoning_fields: tuple[str, ...] = ()  # response fields for reasoning, in addition to the upstream's
    yields_every_step: bool = False  # also yield steps with no events, for live display of the raw text
    step_batching: StepBatching | None = field(default=None, compare=False)  # for `--stream-interval`
    sample_index: int = 0  # index among the `n` choices for this prompt
    shared_preparation: SharedPreparation | None = field(default=None, compare=False)  # set if `n` is above 1
    calls: CallMode | None = None  # None uses the server default
    max_retries: int | None = None  # lowers the server's limit, and enables recovery despite a token log
    model: str = ""  # as sent by the client
    cache_salt: str = ""
    prompt_cache_key: str = ""  # forwarded to a chat upstream
    tools_cache_control: dict[str, Any] | None = None  # a cache breakpoint after the tools, for a chat upstream
    priority: int = 0
    headers: Mapping[str, str] = field(default_factory=dict)  # with lower-case names, without credentials
    notices: tuple[Notice, ...] = ()  # for requested options that will not be applied

    @property
    def has_answer_format(self) -> bool:
        return self.answer_schema is not None or self.answer_text is not None

    @property
    def needs_token_log(self) -> bool:
        return self.wants_ids or self.logprobs is not None

    def merge_sampling(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return `sampling` merged over `defaults`, with the seed offset by `sample_index`."""
        values = {**defaults, **self.sampling}
        if self.sample_index and values.get("seed") is not None:
            values["seed"] += self.sample_index
        return values
