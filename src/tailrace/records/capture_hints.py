"""Hints about a capture as a whole: it is in another dialect, or it was altered before it was parsed.

Each of these makes the rest of the parse meaningless, so at most one is reported, and no other hint with it.
"""

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec import Struct

from tailrace.dialect_detection.output_matcher import (
    DialectGuess,
    contains_dialect_tag,
    find_better_guess,
    find_candidate_tools,
    guess_dialects,
)
from tailrace.dialect_detection.template_matcher import has_same_padding
from tailrace.dialects.registry import get_dialect
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.parser import DialectParser
from tailrace.parsing.reply import Call, Reply
from tailrace.records.schema import RecordedContent, RecordedReply, RecordedToolCall

# The best-known models that use each dialect, where its name does not identify them.
_MODELS_BY_DIALECT = {
    "cohere": "Command A, Command R7B",
    "deepseek-dsml": "DeepSeek V3.2, V4",
    "deepseek-v3": "DeepSeek V3, R1",
    "deepseek-v3.1": "DeepSeek V3.1",
    "gemma4": "Gemma 4",
    "glm": "GLM 4.5 and later",
    "granite3": "Granite 3",
    "harmony": "gpt-oss",
    "hermes": "Qwen 2.5, Qwen 3, Granite 4",
    "hy3": "Hunyuan 3",
    "kimi-k2": "Kimi K2",
    "llama3-json": "Llama 3",
    "mistral": "Mistral, Devstral, Magistral",
    "pythonic": "Llama 4",
    "qwen3-coder": "Qwen3-Coder, Qwen 3.5, Nemotron 3",
}
# What remains of a dialect's markup if the detokenizer skips its special tokens.
_STRIPPED_MARKUP_PATTERNS = {
    "harmony": re.compile(
        r"assistant(?:final|commentary|analysis)|(?:commentary|analysis|assistant) ?to=functions\.[\w.-]"
    ),
    "gemma4": re.compile(r"call:[\w.-]{1,128}\{(?:\w{1,128}:|\})"),
    "kimi-k2": re.compile(r"functions\.[\w.-]{1,128}:\d{1,4}\{"),
    "deepseek-v3": re.compile(r"function[\w.-]{1,128}\n```json\n\{"),
}
_MARKUP_START_PATTERN = re.compile(r"[<\[{◁]")
# Where a call with no tag may start: a leading list or object, or an object after a newline, a `[` or a `>`.
_UNTAGGED_CALL_PATTERN = re.compile(r"\A\s*+(?:```\w*+\s*+)?[\[{]|[\n\[>]\s{0,16}+\{")
_ESCAPED_MARKUP_PATTERN = re.compile(r'\\"\\n|>\\n|\\n<|\{\\"|\|\\"\||\\u003[cC]|<\\u[fF]{2}5[cC]')
_STRING_OR_ESCAPED_NEWLINE_PATTERN = re.compile(r'"(?:\\.|[^"\\])*"?|\\n')
_ADVICE = "Capture the output with skip_special_tokens set to false, or with llama-server's --special."
_MAX_RANKED_CHARACTERS = 1_000_000  # ranking parses the text once per dialect


class Hint(Struct):
    message: str
    action: str = ""  # the label of the inspector's button
    changes: dict[str, Any] = {}  # which that button applies to the parser settings or the text


def get_dialect_label(name: str) -> str:
    return f"{name} ({_MODELS_BY_DIALECT[name]})" if name in _MODELS_BY_DIALECT else name


def find_capture_hint(text: str, dialect: Dialect, tool_names: list[str], reply: RecordedReply) -> Hint | None:
    """Return the reason why `dialect` cannot parse `text` as the model intended, or None. `reply` is its result."""
    calls = [part for part in reply.parts if isinstance(part, RecordedToolCall)]
    unparsed_text = "".join(part.text for part in reply.parts if not isinstance(part, RecordedToolCall))
    has_escapes_only_in_calls = bool(calls) and not (reply.notices or r"\n" in unparsed_text or text.startswith('"'))
    hint = None if has_escapes_only_in_calls else _check_json_escapes(text)
    if not hint and not calls:
        hint = _check_stripped_markup(text)
    if not hint and len(text) <= _MAX_RANKED_CHARACTERS:
        if any(call.status == "invalid" for call in calls) or _may_contain_markup(reply):
            hint = _check_markers(text, dialect)
        if not hint and calls and not has_same_padding(dialect, text):
            hint = _check_padding(text, dialect)
    return hint or (None if calls else _check_unmarked_calls(text, tool_names))


def _may_contain_markup(reply: RecordedReply) -> bool:
    """Return whether another dialect may find markup in the text of `reply`. Most source code has none."""
    return any(
        _MARKUP_START_PATTERN.search(part.text)
        and (
            contains_dialect_tag(part.text)
            or (isinstance(part, RecordedContent) and _UNTAGGED_CALL_PATTERN.search(part.text))
        )
        for part in reply.parts
        if not isinstance(part, RecordedToolCall)
    )


def _check_json_escapes(text: str) -> Hint | None:
    line = text.strip()
    if "\n" in line or not _ESCAPED_MARKUP_PATTERN.search(line) or (decoded_text := _decode_escapes(line)) == line:
        return None
    message = (
        r"The text has JSON escapes, such as a literal \n, so it was probably copied from a JSON log. "
        "Decode them to get the text that the model wrote."
    )
    return Hint(message, "Decode the escapes", {"text": decoded_text})


def _decode_escapes(line: str) -> str:
    """Decode `line` as a JSON string, with or without its quotes. Failing that, decode newlines outside quotes."""
    for literal in (line.removesuffix(","), f'"{line}"'):
        with suppress(ValueError):
            if literal.startswith('"'):
                return str(json.loads(literal)).encode(errors="replace").decode()  # replaces a lone surrogate
    return _STRING_OR_ESCAPED_NEWLINE_PATTERN.sub(lambda match: "\n" if match[0] == r"\n" else match[0], line)


@lru_cache(maxsize=4)  # moving a slider analyzes the same text many times
def _check_markers(text: str, dialect: Dialect) -> Hint | None:
    if not (guess := find_better_guess(text, dialect)) or guess.dialect == dialect:
        return None
    return _suggest_dialect(guess, f"Read as {dialect.name}, its markers are only text.")


@lru_cache(maxsize=4)
def _check_padding(text: str, dialect: Dialect) -> Hint | None:
    """Detect a dialect that has the same markers as `dialect`, but other whitespace around its values."""
    for guess in guess_dialects(text)[:1]:
        if has_same_padding(guess.dialect, text) and _parse_calls(text, guess.dialect) != _parse_calls(text, dialect):
            return _suggest_dialect(guess, f"Read as {dialect.name}, its values have the wrong newlines around them.")
    return None


def _parse_calls(text: str, dialect: Dialect) -> list[Call]:
    parser = DialectParser(dialect, find_candidate_tools(text), unknown_tools="call")
    return list(Reply.from_events(parser.feed(text) + parser.finish()).calls)


def _suggest_dialect(guess: DialectGuess, consequence: str) -> Hint:
    name = guess.dialect.name
    changes = {"dialect": name, "in_reasoning": guess.in_reasoning}
    return Hint(f"This looks like {get_dialect_label(name)}. {consequence}", f"Switch to {name}", changes)


def _check_stripped_markup(text: str) -> Hint | None:
    for name, pattern in _STRIPPED_MARKUP_PATTERNS.items():
        call_tokens = (token for token in get_dialect(name).special_tokens if "think" not in token)
        if pattern.search(text) and not any(token in text for token in call_tokens):
            return Hint(f"This looks like {get_dialect_label(name)} with its special tokens stripped. {_ADVICE}")
    return None


def _check_unmarked_calls(text: str, tool_names: list[str]) -> Hint | None:
    """Detect a stripped call in a dialect whose markup is only special tokens, which leaves `name{...}`."""
    for name in tool_names:
        if f'{name}{{"' in text and not re.search(rf"[>\]]{re.escape(name)}\{{", text.replace("</think>", "")):
            return Hint(f"A call to {name} has no markers, so its special tokens were probably stripped. {_ADVICE}")
    return None
