"""Decodes an upstream's stream events into steps: by packet (`StreamDecoder`) or by token. It does no I/O.

The adapter converts each event's JSON to a `StreamUpdate`. The decoder is in one of three states:

- Generating. Text accumulates until `pop_step`. A finish reason or an end token sets `end`.
- Ended. Only counts are read, since some upstreams send the usage after the finish reason.
- Overran. More text arrived after the end, because the upstream does not stop on that token. Its counts now include
  tokens that the client never receives, so nothing more is read.

For example, from an upstream that does not accept stop token ids:

    data: {"choices": [{"text": "Hi"}]}         generating: "Hi" is accumulated
    data: {"choices": [{"text": ".<|end|>"}]}   ended: "." is accumulated, and `end` is "stop"
    data: {"choices": [{"text": "user"}]}       overran: the engine disconnects

If events have token ids, those are decoded instead of the text. They distinguish an end token from the same literal
text, and vLLM's text loses the characters that Mistral's tokenizer splits into bytes.

`UpstreamStream` decides from these states whether the reply succeeded.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from tailrace.engines.llamacpp_tokens import attach_tokens
from tailrace.engines.protocol import Logprob, Step
from tailrace.engines.upstream.adapters.base import StreamUpdate, TokenUpdate
from tailrace.engines.upstream.errors import UpstreamError
from tailrace.engines.upstream.sse import SseParser
from tailrace.engines.upstream.stream_state import StreamState

_MAX_TOKENS = 2**31


class StreamDecoder:
    """Accumulates output in `feed`, and returns it from `pop_step`.

    Args:
        stops_on_end_tokens: Whether the upstream stops on the end tokens.
        emitted_end_tokens: The end tokens that it may emit as text despite stopping on them.
        decode: Decodes each token incrementally, if we have the tokenizer.
        convert_event: Converts an event of another route to the format that `parse_event` expects.
        max_tokens: The token count after which the stream is cut, if the upstream was sent no limit.
    """

    def __init__(
        self,
        parse_event: Callable[[bytes], StreamUpdate],
        end_tokens: Mapping[str, int],
        *,
        stops_on_end_tokens: bool,
        emitted_end_tokens: Collection[str] = (),
        decode: Callable[[int], str] | None = None,
        convert_event: Callable[[bytes], bytes] | None = None,
        max_tokens: int | None = None,
    ) -> None:
        self._max_tokens = max_tokens or _MAX_TOKENS
        self.end: Literal["stop", "length"] | None = None
        self.last_payload = b""  # the latest event that was not plain text, which is the final one at the end
        self.has_overrun = False  # the upstream continued after an end-of-turn token
        self.feed = SseParser(
            (lambda event: self._process_event(convert_event(event))) if convert_event else self._process_event
        ).feed
        self._parse_event = parse_event
        self._end_tokens = end_tokens
        self._end_token_pattern = re.compile("|".join(map(re.escape, end_tokens)) or "(?!)")
        self._end_ids = frozenset(end_tokens.values())
        self._stops_on_end_tokens = stops_on_end_tokens
        self._emitted_end_tokens = emitted_end_tokens
        self._decode = decode
        self._has_ids = False
        self._texts: list[str] = []
        self._ids: list[int] = []
        self._last_ids: tuple[int, ...] = ()  # the end-of-turn token
        self._token_count = self._popped_count = self._cached_tokens = 0

    def get_state(self) -> StreamState:
        if not self.end:
            return StreamState.GENERATING
        return StreamState.CLOSED if self.has_overrun else StreamState.FINISHED

    def get_token_count(self) -> int:
        return self._token_count

    def pop_step(self) -> Step | None:
        if not self._texts:
            return None
        step = Step("".join(self._texts), self._token_count - self._popped_count)
        self._texts.clear()
        if self._has_ids:
            step.token_ids, self._ids = self._ids, []
        self._popped_count = self._token_count
        return step

    def build_final_step(self, prompt_tokens: int = _MAX_TOKENS) -> Step:
        tokens = self._token_count - self._popped_count + len(self._last_ids)
        return Step("", tokens, self.end, min(self._cached_tokens, prompt_tokens), self._last_ids)

    def _process_event(self, payload: bytes) -> None:
        text, finish_reason, tokens, cached, ids = self._parse_event(payload)
        if self._token_count >= self._max_tokens and text and not self.end:
            self.end, self.has_overrun = "length", True
        is_plain_text = not (finish_reason or cached or ids or self._has_ids or self.end)
        if (
            is_plain_text and text and (self._stops_on_end_tokens or not self._end_token_pattern.search(text))
        ):  # fast path
            is_counted = type(tokens) is int and self._token_count <= tokens < _MAX_TOKENS
            self._token_count = (is_counted and tokens) or self._token_count + 1
            self._texts.append(text)
            return
        if self.has_overrun or (self.end and (text or ids)):
            self.has_overrun = True
            return
        self.last_payload = payload
        if cached and is_valid_count(cached):
            self._cached_tokens = cached
        if not self.end and finish_reason not in (None, "stop", "length"):
            raise UpstreamError(f"the upstream aborted the reply: its finish reason is {finish_reason!r:.40}")
        if ids or self._has_ids:
            self._process_ids(ids or (), text, finish_reason)
        else:
            self._process_text(text, finish_reason, tokens if tokens and is_valid_count(tokens) else 0)
        if finish_reason and not self.end:
            self.end = "stop" if finish_reason == "stop" else "length"

    def _process_ids(self, ids: Sequence[int], text: str, finish_reason: str | None) -> None:
        self._has_ids = True
        for count, id in enumerate(ids, 1):
            if id in self._end_ids or (finish_reason == "stop" and count == len(ids)):
                self.end, self._last_ids = "stop", (id,)
                break
            self._ids.append(id)
            self._token_count += 1
            self._texts.append(self._decode(id) if self._decode else "")
        if text and not self._decode:
            self._texts.append(text)

    def _process_text(self, text: str, finish_reason: str | None, tokens: int) -> None:
        """Accumulate `text`. An end token arrives in one event, so a match across events is text: no buffering."""
        is_one_token = tokens == self._token_count + 1
        # Until the upstream gives its own count, an event with text is one token.
        self._token_count = max(tokens, self._popped_count) if tokens else self._token_count + bool(text)
        if self._stops_on_end_tokens:
            if finish_reason and (
                token := self._find_final_end_token(text, finish_reason, is_one_token, is_counted=bool(tokens))
            ):
                text, self.end = text.removesuffix(token), "stop"
        elif match := self._end_token_pattern.search(text):
            text, self.end = text[: match.start()], "stop"
        if text:
            self._texts.append(text)

    def _find_final_end_token(self, text: str, finish_reason: str, is_one_token: bool, *, is_counted: bool) -> str:
        """Return the end token that ends the last event, or "" if there is none or it is text of several tokens."""
        token = next(filter(text.endswith, self._end_tokens), "")
        is_single_token = is_one_token if is_counted else text == token
        return token if is_single_token or (finish_reason == "stop" and token in self._emitted_end_tokens) else ""


def is_valid_count(value: object) -> bool:
    """Return whether `value` is a usable token count. Some upstreams send -1 for unknown, which is ignored."""
    return type(value) is int and 0 < value < _MAX_TOKENS


class TokenStreamDecoder(StreamDecoder):
    """Returns one step per token from `pop_step`, for a job that requests token ids or logprobs."""

    def __init__(self, parse_token_update: Callable[[bytes], TokenUpdate], *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._parse_token_update = parse_token_update
        self._has_ids = True  # routes every event to `_process_ids`
        self._token_update = TokenUpdate([])
        self._steps: deque[Step] = deque()
        self._last_logprobs: Sequence[Logprob] = ()  # the end-of-turn token

    def pop_step(self) -> Step | None:
        if not self._steps:
            return None
        self._popped_count += self._steps[0].tokens
        return self._steps.popleft()

    def build_final_step(self, *arguments: int) -> Step:
        return replace(super().build_final_step(*arguments), logprobs=self._last_logprobs)

    def _process_event(self, payload: bytes) -> None:
        self._token_update = self._parse_token_update(payload)
        super()._process_event(payload)

    def _process_ids(self, ids: Sequence[int], text: str, finish_reason: str | None) -> None:
        tokens, total = self._token_update
        if self.end:
            return
        for count, id in enumerate(ids, 1):
            logprobs = tokens[count - 1 : count]
            if id in self._end_ids or (finish_reason == "stop" and count == len(ids)):
                self.end, self._last_ids, self._last_logprobs = "stop", (id,), logprobs
                return
            token_text = self._decode(id) if self._decode else (text if count == len(ids) else "")
            self._append_step(Step(token_text, 1, token_ids=(id,), logprobs=logprobs))
        if not ids:
            self._process_event_without_ids(
                text, tokens, total - self._token_count if total and is_valid_count(total) else len(tokens)
            )

    def _process_event_without_ids(self, text: str, tokens: Sequence[Logprob], count: int) -> None:
        """Handle an event from an upstream that sends one token per event, possibly after omitted tokens."""
        if not (text or tokens):
            self._token_count += max(count, 0)
            return
        step = attach_tokens(Step(text, max(count, 1)), tokens)
        if not (match := self._end_token_pattern.search(text)):
            self._append_step(step)
        elif match.start():
            self.end = "stop"
            self._append_step(replace(step, text=text[: match.start()]))
        else:
            self.end, self._last_ids, self._last_logprobs = "stop", tuple(step.token_ids), tokens
            self._token_count += step.tokens - len(self._last_ids)

    def _append_step(self, step: Step) -> None:
        self._token_count += step.tokens
        self._steps.append(step)
