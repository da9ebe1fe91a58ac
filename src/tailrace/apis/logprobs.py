"""Token ids and logprobs: the request options, and their format in a response."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from tailrace.apis.writer_utils import JsonObject
from tailrace.backends.generation_state import GenerationState
from tailrace.backends.token_log import Logprob, TokenLog
from tailrace.errors import EngineError

TopLogprobsCount = Annotated[int, Meta(ge=0, le=20)]  # the limit of OpenAI and vLLM

_MIN_LOGPROB = -9999.0  # OpenAI's substitute for -inf, which JSON cannot represent


@dataclass(frozen=True, slots=True)
class TokenOptions:
    """The token data that a client requested."""

    logprobs: int | None = None  # the number of top logprobs per token
    return_ids: bool = False  # `return_token_ids`
    return_tokens_as_ids: bool = False  # `return_tokens_as_token_ids`

    @property
    def needs_ids(self) -> bool:
        return self.return_ids or (self.return_tokens_as_ids and self.logprobs is not None)


class TokenWriter:
    """Writes each token of one response once, in the Chat Completions format."""

    def __init__(self, options: TokenOptions) -> None:
        self._options = options
        self._written_count = 0

    def build_prompt_fields(self, log: TokenLog) -> JsonObject:
        return {"prompt_token_ids": list(log.prompt_ids)} if self._options.return_ids else {}

    def build_output_fields(self, log: TokenLog) -> JsonObject:
        """Return the choice fields for the tokens generated since the last call."""
        if log.has_missing_ids and self._options.needs_ids:
            raise EngineError("the engine did not return the id of every token that it sampled", code="token_ids_lost")
        start, self._written_count = self._written_count, len(log)
        fields: JsonObject = {}
        if self._options.return_ids:
            fields["token_ids"] = log.ids[start:]
        if self._options.logprobs is not None:
            fields["logprobs"] = self.format_logprobs(log.logprobs[start:])
            if unscored := [index for index in range(start, len(log)) if log.logprobs[index].value is None]:
                fields["unscored_positions"] = unscored
        if forced := [index for index in log.forced_indexes if index >= start]:
            fields["forced_positions"] = forced
        return fields

    def format_logprobs(self, tokens: Sequence[Logprob]) -> JsonObject:
        return {"content": self.build_entries(tokens), "refusal": None}

    def build_entries(self, tokens: Sequence[Logprob]) -> list[JsonObject]:
        return [
            self._build_entry(token)
            | {"top_logprobs": [self._build_entry(alternative) for alternative in token.alternatives]}
            for token in tokens
        ]

    def format_token(self, token: Logprob) -> str:
        if self._options.return_tokens_as_ids and token.token_id is not None:
            return f"token_id:{token.token_id}"
        return token.token_bytes.decode(errors="replace")

    def _build_entry(self, token: Logprob) -> JsonObject:
        return {
            "token": self.format_token(token),
            "logprob": clamp_logprob(token.value),
            "bytes": list(token.token_bytes),
        }


def clamp_logprob(value: float | None) -> float:
    """Clamp a logprob to a finite range for JSON. None becomes 0, which does not affect a sum of logprobs."""
    if value is None:
        return 0.0
    return min(value, 0.0) if value > _MIN_LOGPROB else _MIN_LOGPROB  # any comparison with NaN is false


class ResponsesTokenWriter:
    def __init__(self, options: TokenOptions) -> None:
        self._writer = TokenWriter(options)
        self._log = TokenLog()
        self._content_length = 0  # characters of content so far
        self._written_count = 0  # content tokens already written

    def update_token_log(self, state: GenerationState) -> None:
        """Update the token log from `state`. Call this before writing the corresponding events."""
        if state.token_log is not None:
            self._log = state.token_log

    def build_text_logprobs(self, text: str) -> list[JsonObject]:
        """Return the logprobs of the tokens that start in `text`, the next content delta."""
        self._content_length += len(text)
        start, self._written_count = (
            self._written_count,
            bisect_left(self._log.content_tokens, (self._content_length, 0)),
        )
        return self._writer.build_entries(
            [self._log.logprobs[index] for _, index in self._log.content_tokens[start : self._written_count]]
        )

    def build_response_fields(self) -> JsonObject:
        fields = self._writer.build_prompt_fields(self._log) | self._writer.build_output_fields(self._log)
        if "logprobs" in fields:
            fields["logprobs"] = fields["logprobs"]["content"]
        return fields
