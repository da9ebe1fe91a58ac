"""Converts events to Completions chunks, and generated tokens to this API's logprobs format."""

import time
from codecs import getincrementaldecoder
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tailrace.apis.logprobs import TokenOptions, TokenWriter, clamp_logprob
from tailrace.apis.writer_utils import JsonObject, build_notices_field, generate_random_id
from tailrace.backends.token_log import Logprob, TokenLog
from tailrace.parsing.events import Event, Finish, Notice, Text


class CompletionWriter:
    """Writes one choice. The non-streaming body has the same schema as a chunk."""

    def __init__(self, model: str) -> None:
        self._common_fields = {
            "id": f"cmpl-{generate_random_id(24)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._notices: list[Notice] = []

    def chunks(self, events: Iterable[Event]) -> list[JsonObject]:
        texts, reason = [], None
        for event in events:
            if isinstance(event, Text):
                texts.append(event.text)
            elif isinstance(event, Notice):
                self._notices.append(event)
            elif isinstance(event, Finish):
                reason = event.reason
        choice = {"index": 0, "text": "".join(texts), "logprobs": None, "finish_reason": reason}
        if reason:
            return [{**self._common_fields, "choices": [choice], **build_notices_field(self._notices)}]
        return [{**self._common_fields, "choices": [choice]}] if texts else []

    def usage_chunk(self, usage: Mapping[str, Any]) -> JsonObject:
        return {**self._common_fields, "choices": [], "usage": dict(usage)}

    def body(self, events: Iterable[Event]) -> JsonObject:
        (chunk,) = self.chunks(events)
        return chunk


class CompletionLogprobsWriter(TokenWriter):
    """Writes logprobs as parallel lists, one per property. The tokens of an echoed prompt come first."""

    def __init__(self, options: TokenOptions) -> None:
        super().__init__(options)
        self._echoed_logprobs: Sequence[Logprob] = ()
        self._utf8_decoder = getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def build_prompt_fields(self, log: TokenLog) -> JsonObject:
        self._echoed_logprobs = log.prompt_logprobs
        return super().build_prompt_fields(log)

    def format_logprobs(self, tokens: Sequence[Logprob]) -> JsonObject:
        tokens, self._echoed_logprobs = [*self._echoed_logprobs, *tokens], ()
        return {
            "tokens": [self.format_token(token) for token in tokens],
            "token_logprobs": [None if token.value is None else clamp_logprob(token.value) for token in tokens],
            "top_logprobs": [None if token.value is None else self._build_top_logprobs(token) for token in tokens],
            "text_offset": [self._advance_offset(token) for token in tokens],
        }

    def _build_top_logprobs(self, token: Logprob) -> dict[str, float]:
        """Return the top logprobs, always including `token`. Of tokens with the same text, the most likely is kept."""
        top_logprobs: dict[str, float] = {}
        for candidate in (*token.alternatives, token):
            top_logprobs.setdefault(self.format_token(candidate), clamp_logprob(candidate.value))
        return top_logprobs

    def _advance_offset(self, token: Logprob) -> int:
        start = self._offset
        self._offset += len(self._utf8_decoder.decode(token.token_bytes))
        return start
