"""A workload, embedded in the prompt, tells the mock upstream what to generate, so a client can verify its reply."""

import re
import time
from typing import Literal

import msgspec

Fault = Literal["refusal", "error event", "error and done", "garbage", "early end", "reset"]

CALL_PREFIX, CALL_SUFFIX = '<tool_call>\n{"name": "tool_0", "arguments": {"text": "', '"}}\n</tool_call>'
_SINGLE_TOKEN_WORDS = (" the", " gate", " opens", " when", " level", " in", " upper", " pool", " is", " low")
_TIMESTAMP_PATTERN = re.compile(r"@(\d+);")
_WORKLOAD_PATTERN = re.compile(r"ORDER (\{.*?\})")


class Workload(msgspec.Struct, frozen=True, omit_defaults=True):
    number: int  # unique within a run
    tokens: int
    interval: float = 0  # seconds between tokens
    in_step: bool = False  # tokens are synchronized with other streams, as in one batch
    as_call: bool = False  # the tokens are a call argument instead of text content
    has_ids: bool = False  # each event has a token id, as from vLLM, and so no timestamp
    padding: int = 0  # characters added to each token
    fault: Fault | None = None  # injected after half of the tokens, except "refusal"
    literal: str | None = None  # the complete reply, instead of the tokens; must not contain braces
    turns: int | None = None  # the mock rejects a prompt with a different turn count

    @staticmethod
    def parse_from_prompt(prompt: str) -> "Workload":
        return msgspec.json.decode(_WORKLOAD_PATTERN.findall(prompt)[-1], type=Workload)

    def format_as_text(self) -> str:
        return f"ORDER {msgspec.json.encode(self).decode()}"

    def make_token(self, index: int) -> str:
        """Return a token with the workload number, `index`, and a timestamp from the system-wide monotonic clock."""
        if self.has_ids:
            return self._make_word(index)
        return f"{self._make_word(index)}@{time.monotonic_ns() // 1000};"

    def verify_text(self, text: str, *, finished: bool) -> None:
        """Assert that `text` equals the expected reply if `finished`, or else is a prefix of it."""
        full_text = self.literal or "".join(self._make_word(index) for index in range(self.tokens))
        expected = f'{{"text": "{full_text}"}}' if self.as_call else full_text
        actual = _TIMESTAMP_PATTERN.sub("", text)
        assert actual == expected if finished else expected.startswith(actual), f"{self} got {text:.200}"

    def _make_word(self, index: int) -> str:
        if self.has_ids:
            return _SINGLE_TOKEN_WORDS[(self.number + index) % len(_SINGLE_TOKEN_WORDS)]
        return f" {self.number}.{index}{'x' * self.padding}"


def parse_send_times(text: str) -> list[float]:
    """Return the `time.monotonic` send time of each token in `text`."""
    return [int(stamp) / 1e6 for stamp in _TIMESTAMP_PATTERN.findall(text)]
