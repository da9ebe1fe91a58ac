"""The interface between a backend and an inference engine: the input is a `Job`, and the output a stream of `Step`s.

An engine has no knowledge of messages, tools or dialects. It completes a `Prompt`, and declares what it supports in one
`Capabilities` record, so that no other code depends on the engine's type.
"""

from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self, runtime_checkable

from tailrace.errors import RequestError
from tailrace.prompts.prompt import Media, Prompt


@dataclass(frozen=True, slots=True)
class Sampling:
    """Sampling parameters. None means unset, so the engine's default applies."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # below 1: no limit
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    extensions: Mapping[str, Any] = field(default_factory=dict)  # only those in `Capabilities.sampling_extensions`

    def merge_values(self, values: Mapping[str, Any], extension_names: Collection[str] = ()) -> Self:
        """Return a copy with `values` applied. Of the extensions in `values`, only `extension_names` are kept."""
        standard_values = {name: value for name, value in values.items() if not is_sampling_extension(name)}
        extensions = {name: value for name, value in values.items() if name in extension_names}
        return replace(self, **standard_values, extensions=extensions)

    def get_reported_values(self) -> dict[str, float]:
        """Return the parameters that are set, among those that a response can report."""
        names = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def is_sampling_extension(name: str) -> bool:
    return name not in Sampling.__dataclass_fields__


@dataclass(slots=True)
class StepBatching:
    """Allows an engine to merge up to `interval` tokens into a step. It and the stream's writer share this state."""

    interval: int
    max_delay_seconds: float
    has_output: bool = False  # set by the writer once the client has the first token; until then, no step may wait
    is_active: bool = False  # set by the engine once it delays steps, so that the writer does not delay them again


@dataclass(frozen=True, slots=True)
class Job:
    """One generation request: a prompt and its decoding options."""

    input: Prompt
    max_tokens: int  # at least 1, and known to fit the context
    sampling: Sampling = Sampling()
    end_tokens: Sequence[str] = ()  # the dialect's; the engine also stops on the model's own
    cache_salt: str = ""  # jobs share a cached prefix only if they share this
    priority: int = 0  # lower runs first
    lora: str = ""  # one of the model's LoRA adapters
    headers: Mapping[str, str] = field(default_factory=dict)  # the client's; affinity headers go upstream
    opening: str = ""  # the first user message, which every turn of a conversation repeats
    has_history: bool = False  # the conversation already has an assistant message
    grammar: str = ""  # in the engine's notation
    json_schema: Mapping[str, Any] | None = None  # for the entire output
    wants_ids: bool = False  # return sampled token ids, which some engines do only on request
    logprobs: int | None = None  # number of top alternatives per token; None disables logprobs
    has_requested_limit: bool = (
        True  # if False, `max_tokens` is the rest of the context, and an engine may stop earlier
    )
    scores_prompt: bool = False  # also return prompt logprobs
    step_batching: StepBatching | None = field(default=None, compare=False)  # None if each token is needed at once
    # Returns the token offsets at which later prompts may diverge. Lazy, because it renders the template several times.
    find_boundaries: Callable[[], Iterable[int]] = field(default=tuple, compare=False, repr=False)

    @property
    def by_token(self) -> bool:
        """Whether ids or logprobs are requested. Each step then has one token, so a reply can end after any token."""
        return self.wants_ids or self.logprobs is not None

    @property
    def prompt(self) -> str:
        """The text of `input`. Users' subclasses of `ScriptedEngine` read it by this name."""
        return self.input.text

    @property
    def prompt_ids(self) -> list[int]:
        """The token ids of `input`. Users' subclasses of `ScriptedEngine` read them by this name."""
        return self.input.token_ids


@dataclass(frozen=True, slots=True)
class Logprob:
    """One token's natural-log probability, before sampling parameters or a grammar are applied."""

    token_id: int | None  # None if the engine does not report it
    token_bytes: bytes  # may be a partial UTF-8 character
    value: float | None  # None if unknown, as for the first token of a prompt
    alternatives: Sequence["Logprob"] = ()  # the top tokens at this position, most probable first


@dataclass(slots=True)  # not frozen: one is created per token, and freezing would triple the cost
class Step:
    """One increment of engine output. `text` includes special tokens, except the end-of-turn token.

    `token_ids` are as sampled, so they include that token. They may run ahead of `text`, which buffers an incomplete
    UTF-8 character. Equality compares only `text`, the counts and `end`.
    """

    text: str = ""
    tokens: int = 0  # number of tokens sampled
    end: Literal["stop", "length"] | None = None  # set on the last step; the only proof of completion
    cached_tokens: int = 0  # prompt tokens reused from the cache; may be reported on any one step
    token_ids: Sequence[int] = field(default=(), compare=False)  # empty unless `Capabilities.gives_token_ids`
    logprobs: Sequence[Logprob] = field(default=(), compare=False)  # one per token, if requested
    prompt_logprobs: Sequence[Logprob] = field(default=(), compare=False)  # all in one step, by the first token
    timings: Mapping[str, Any] | None = field(default=None, compare=False)  # llama-server's, on the last step


_NEUTRAL_SAMPLING = Sampling(top_p=1, top_k=0, min_p=0, presence_penalty=0, frequency_penalty=0, repetition_penalty=1)


class Vision(Protocol):
    """The image properties of an engine that accepts `Prompt.media`, needed to build a job."""

    placeholder: str  # rendered for an image if the template has no image support; may be empty

    def count_tokens(self, image: Media) -> int:
        """Return the token count of `image`, which depends only on its size. May block, or reject the image."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    """The features that an engine supports."""

    name: str = "this engine"  # used in user-facing messages
    device: str = ""  # what it runs on, if it runs in this process

    # Structured output.
    notation: Literal["lark", "gbnf"] | None = "lark"  # the grammar syntax that it accepts
    takes_schema: bool = False  # a JSON Schema for the entire output
    grammar_waits_for_reasoning: bool = False  # it may apply a grammar only once reasoning has closed

    # Job options.
    unsupported: frozenset[str] = frozenset()  # the fields of `Sampling` and `Job` that it cannot apply
    sampling_extensions: frozenset[str] = frozenset()  # the engine-specific sampling fields that it applies
    reasons: Mapping[str, str] = field(default_factory=dict)  # why such a field is unsupported, where that helps
    default_sampling: Sampling = Sampling()  # the values that it uses for unset fields, where they are known
    loras: Sequence[str] = ()  # the names of its LoRA adapters
    vision: Vision | None = None  # None if it does not accept images
    vocabulary_size: int | None = None  # None if it checks token ids itself

    # Token input and output.
    takes_ids: bool = True  # if not, it is sent the prompt's text
    takes_end_ids: bool = False  # if not, we scan its text for end-of-turn tokens
    gives_token_ids: bool = False  # in its steps, at least on request
    gives_logprobs: bool = False
    scores_prompts: bool = False  # it can return prompt logprobs
    limits_context: bool = False  # to its own length, which the model's files do not give

    # The flags that an in-process engine supports.
    takes_any_device: bool = False  # if not, `--device` is auto or cpu
    takes_dtype: bool = False

    def find_unsupported_sampling(self, values: Mapping[str, Any]) -> list[str]:
        """Return the names in `values` that the engine cannot apply. Neutral values need no support."""
        return [name for name, value in values.items() if not self._supports_sampling_value(name, value)]

    def _supports_sampling_value(self, name: str, value: Any) -> bool:
        if is_sampling_extension(name):
            return not value or name in self.sampling_extensions
        return name not in self.unsupported or value in (None, getattr(_NEUTRAL_SAMPLING, name))

    def build_unsupported_error(self, name: str) -> RequestError:
        """Return the error for a request that sets the unsupported field `name`."""
        if reason := self.reasons.get(name):
            return RequestError(f"{name} cannot be honoured: {reason}", param=name)
        return RequestError(f"{name}: the engine behind this server does not support it", param=name)

    def validate_job(self, job: Job) -> None:
        """Raise `RequestError` if `logit_bias` has an out-of-range token id, or `cache_salt` is unsupported."""
        if (size := self.vocabulary_size) is not None:
            for token in job.sampling.logit_bias:
                if not 0 <= token < size:
                    message = f"logit_bias names token {token}, but the model's token ids range from 0 to {size - 1}"
                    raise RequestError(message, param="logit_bias")
        if job.cache_salt and "cache_salt" in self.unsupported:
            raise self.build_unsupported_error("cache_salt")


class Engine(Protocol):
    @property
    def capabilities(self) -> Capabilities:
        """The supported features, which are constant once the engine has started."""

    def generate(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Step]]:
        """Run `job`. Entering accepts it or raises `RequestError`. Exiting cancels any remaining work."""

    async def aclose(self) -> None:
        """Free connections and ports. Called once, on the serving loop, after the last job."""


@runtime_checkable
class TokenBytesProvider(Protocol):
    """An engine that can map token ids to bytes."""

    def get_token_bytes(self, token_ids: Sequence[int]) -> Sequence[bytes] | None:
        """Return the bytes of each token, or None if they are unavailable for this model. May block."""


@runtime_checkable
class TokenizingEngine(Protocol):
    """An engine that tokenizes a plain prompt as its library would. Both methods may block."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def decode(self, token_ids: Sequence[int]) -> str: ...


@runtime_checkable
class RemoteEngine(Protocol):
    """An engine that can become unavailable. An engine without `is_ready` is ready as soon as it is constructed."""

    async def is_ready(self) -> bool:
        """Return whether a job would be accepted now. Runs no inference, returns within seconds, and never raises."""
