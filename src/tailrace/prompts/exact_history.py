"""Implements `--exact-history`: earlier assistant turns appear in the prompt as the tokens that were sampled.

Each finished reply is cached as a *segment*: the tokens that its prompt added to the parent segment, then the sampled
tokens. A later request reuses the newest segment that matches its messages, and only the text after it is rendered:

    request    system  user | assistant   tool | assistant   tool
    prompt     segment 1 ............... segment 2 ......... bridge

A segment is looked up by a *key*, a hash of the request's settings and of all messages up to that turn. The key omits
what clients change unintentionally: reasoning, call ids, JSON formatting, and whitespace in assistant content. The
*digests* of each turn then detect whether reasoning or whitespace was edited rather than dropped.

Two replies to one prompt may differ only in what the client dropped. So a segment also has an *exact key*, which adds
the call ids that we assigned. If the client changed those too, the match is ambiguous and neither reply is used.
On a cache miss, the template renders the history as usual.
"""

import hashlib
import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tailrace.errors import PromptTooLongError, TemplateError
from tailrace.lru_cache import ThreadSafeLruCache
from tailrace.parsing.events import Notice, Text
from tailrace.parsing.reply import Reply
from tailrace.prompts.conversation import Conversation, HistoryToolCall, Message
from tailrace.prompts.history_notices import HistoryChanges, build_history_notices, deduplicate_notices
from tailrace.prompts.history_repair import drop_billing_line, pair_results
from tailrace.prompts.probe_conversations import contains_disable_phrase
from tailrace.prompts.prompt import Prompt
from tailrace.prompts.think_tags import extract_tagged_reasoning
from tailrace.prompts.token_escape import unescape_tokens
from tailrace.prompts.turn_bridge import SampledTurn, TurnBridge, get_stop_location, parse_call_number
from tailrace.templates.executor import yield_to_scheduler

_KEY_INDEX_DIVISOR = 16  # the key index gets 1/16 of the memory
_MAX_SEGMENTS_PER_KEY = 64  # segments per key
_ITEM_OVERHEAD_BYTES = 200
_TEXT_SUFFIX_CHARS = 256  # enough for any closing markup


class _TurnDigests(NamedTuple):
    """Hashes of the parts of an assistant turn that the key omits. An empty hash matches anything."""

    content: bytes
    reasoning: bytes

    def matches(self, sent: "_TurnDigests") -> bool:
        return self.content in (b"", sent.content) and sent.reasoning in (b"", self.reasoning)


class _HistoryKeys(NamedTuple):
    loose: bytes
    call_ids: bytes = b""  # a hash of all call ids so far

    @property
    def exact(self) -> bytes:
        return self.loose + self.call_ids


class SampledOutput(NamedTuple):
    """The model's full output for one reply, and the call ids that were sent to the client."""

    text: str
    token_ids: Sequence[int]
    in_reasoning: bool  # at its end
    call_ids: Sequence[str]


@dataclass(frozen=True, slots=True)
class _HistorySegment:
    parent_id: bytes  # the parent's id; empty for the first segment
    text: str  # escaped
    ids: "array[int]"
    notices: list[Notice]
    digests: tuple[_TurnDigests, ...]  # of the assistant turns after the parent's; the last is this segment's
    turn: SampledTurn

    @property
    def size_bytes(self) -> int:
        texts = (self.text, *(call.arguments for call in self.turn.calls), *(item.raw for item in self.notices))
        extras = len(self.digests) + len(self.notices) + len(self.turn.calls) + 4
        return (
            sum(text.__sizeof__() for text in texts) + self.ids.itemsize * len(self.ids) + _ITEM_OVERHEAD_BYTES * extras
        )


@dataclass(frozen=True, slots=True)
class HistoryLookup:
    """A prompt, and the state needed to cache a reply to it."""

    prompt: Prompt
    hits: int  # assistant turns that appear as their sampled tokens
    misses: int
    keys: _HistoryKeys | None  # of its messages; None if the reply continues the last message
    segment: _HistorySegment  # without the reply


class ExactHistory:
    """A cache of sampled turns. Any thread may call `render`; only one at a time may call `store_reply`."""

    def __init__(self, bridge: TurnBridge, max_bytes: int) -> None:
        """`max_bytes` is the memory limit of the cache."""
        self._bridge = bridge
        self._renderer = bridge.renderer
        self.dialect = bridge.renderer.dialect
        self._end_tokens = {id: token for token, id in bridge.end_tokens.items()}
        index_bytes = max_bytes // _KEY_INDEX_DIVISOR
        self._segment_ids = ThreadSafeLruCache[bytes, tuple[bytes, ...]](index_bytes)  # by key
        self._segments = ThreadSafeLruCache[bytes, _HistorySegment](max_bytes - index_bytes)

    def render(self, conversation: Conversation, limit: int, cache_salt: str, lora: str) -> HistoryLookup:
        """Render like `PromptRenderer.render`. If the cached turns make the prompt reach `limit`, re-render them."""
        changes = HistoryChanges()
        messages = pair_results(list(drop_billing_line(conversation.messages, changes)), changes)
        settings = cache_salt, lora, conversation.tools, repr(conversation.thinking), conversation.template_variables
        keys, turns = _HistoryKeys(_hash_text(json.dumps(settings, default=repr))), []  # (index, keys, digests)
        for index, message in enumerate(messages):
            yield_to_scheduler()
            keys, digests = self._hash_message(keys, message)
            if digests:
                turns.append((index, keys, digests))
        all_digests = tuple(digests for _, _, digests in turns)
        final_keys = None if conversation.continue_final_message else keys
        for count in range(len(turns), 0, -1):
            index, keys, _ = turns[count - 1]
            sent = all_digests[:count]
            if index + 1 == len(messages) or not (
                chain := self._find_chain(keys.exact, sent) or self._find_chain(keys.loose, sent)
            ):
                continue
            segment_id, segments = chain
            try:
                bridge_prompt = self._render_bridge(segments[-1].turn, messages, index, conversation, limit, cache_salt)
                prompt = self._join_segments(segments, bridge_prompt, messages, build_history_notices(changes))
            except (TemplateError, PromptTooLongError):
                break
            if prompt.length >= limit:
                break
            segment = _HistorySegment(
                segment_id,
                bridge_prompt.text,
                array("I", bridge_prompt.token_ids),
                bridge_prompt.notices,
                all_digests[count:],
                SampledTurn(),
            )
            return HistoryLookup(prompt, len(segments), len(turns) - len(segments), final_keys, segment)
        escaped_prompt = self._renderer.render_escaped(conversation, cache_salt=cache_salt)
        ids = self._renderer.token_cache.encode(escaped_prompt.text, limit, cache_salt)
        segment = _HistorySegment(
            b"", escaped_prompt.text, array("I", ids), escaped_prompt.notices, all_digests, SampledTurn()
        )
        return HistoryLookup(
            replace(escaped_prompt, text=unescape_tokens(escaped_prompt.text), token_ids=ids),
            0,
            len(turns),
            final_keys,
            segment,
        )

    def store_reply(self, lookup: HistoryLookup, reply: Reply, output: SampledOutput) -> None:
        """Cache the sampled tokens in `output`. `reply` is the parsed reply that was sent to the client."""
        text, ids = output.text, output.token_ids
        if lookup.keys is None or not ids:
            return
        calls = tuple(HistoryToolCall(call.id or "", call.name, call.arguments) for call in reply.calls)
        sent = tuple(replace(call, id=id) for call, id in zip(calls, output.call_ids, strict=False)) or calls
        keys, digests = self._hash_message(lookup.keys, Message("assistant", reply.content, reply.reasoning, sent))
        assert digests is not None
        if sum(isinstance(part, Text) for part in reply.parts) > 1:  # each API joins text parts differently
            digests = digests._replace(content=b"")
        end_token = self._end_tokens.get(ids[-1], "")
        turn = SampledTurn(
            tuple(
                item if call.status == "complete" else replace(item, arguments="{}")
                for item, call in zip(calls, reply.calls, strict=True)
            ),
            has_reasoning=bool(reply.reasoning.strip()),
            end_token_id=ids[-1] if end_token else None,
            stop_location=get_stop_location(reply, in_reasoning=output.in_reasoning),
            text_suffix=text[-_TEXT_SUFFIX_CHARS:],
        )
        prompt_segment = lookup.segment
        full_text = prompt_segment.text + text.removesuffix(end_token) + end_token
        segment = replace(
            prompt_segment,
            text=full_text,
            ids=prompt_segment.ids + array("I", ids),
            digests=(*prompt_segment.digests, digests),
            turn=turn,
        )
        segment_id = hashlib.sha256(prompt_segment.parent_id + keys.loose + segment.ids.tobytes()).digest()
        self._segments.put(segment_id, segment, segment.size_bytes)
        for key in {keys.loose, keys.exact}:
            segment_ids = tuple(dict.fromkeys((*(self._segment_ids.get(key) or ()), segment_id)))[
                -_MAX_SEGMENTS_PER_KEY - 1 :
            ]
            self._segment_ids.put(key, segment_ids, sum(item.__sizeof__() for item in segment_ids))
        for _ in self._iter_ancestors(segment_id):
            pass  # updates the LRU order, so that a segment is evicted before its ancestors

    def _hash_message(self, keys: _HistoryKeys, message: Message) -> tuple[_HistoryKeys, _TurnDigests | None]:
        """Return the keys after `message`, and its digests if it is an assistant message."""
        if message.role != "assistant":
            images = [(_hash_text(image.url).hex(), image.detail, bool(image.media)) for image in message.images]
            return _HistoryKeys(
                _hash_text(f"{keys.loose.hex()} {message.role} {images} {message.content}"), keys.call_ids
            ), None
        message = extract_tagged_reasoning(message, self._renderer.dialect)
        normalized_content = (
            "".join(message.content.split()),
            [(call.name, _canonicalize_json(call.arguments)) for call in message.calls],
        )
        normalized_reasoning = "".join(message.reasoning.split())
        digests = _TurnDigests(
            _hash_text(message.content.strip()), _hash_text(normalized_reasoning) if normalized_reasoning else b""
        )
        ids = [call.id for call in message.calls]
        call_ids = _hash_text(f"{keys.call_ids.hex()} {ids}") if ids else keys.call_ids
        return _HistoryKeys(
            _hash_text(f"{keys.loose.hex()} assistant {json.dumps(normalized_content)}"), call_ids
        ), digests

    def _find_chain(self, key: bytes, sent: Sequence[_TurnDigests]) -> tuple[bytes, list[_HistorySegment]] | None:
        """Return the id of the only matching segment and its chain from the root, or None if missing or ambiguous."""
        segment_ids, matches = self._segment_ids.get(key) or (), []
        if len(segment_ids) > _MAX_SEGMENTS_PER_KEY:
            return None
        for segment_id in segment_ids:
            segments = list(self._iter_ancestors(segment_id))[::-1]
            if not segments or segments[0].parent_id:
                return None  # an evicted segment may have been the match
            if all(map(_TurnDigests.matches, (digests for segment in segments for digests in segment.digests), sent)):
                matches.append((segment_id, segments))
        return matches[0] if len(matches) == 1 else None

    def _iter_ancestors(self, segment_id: bytes) -> Iterator[_HistorySegment]:
        while segment_id and (segment := self._segments.get(segment_id)):
            yield segment
            segment_id = segment.parent_id

    def _render_bridge(
        self,
        turn: SampledTurn,
        messages: Sequence[Message],
        index: int,
        conversation: Conversation,
        limit: int,
        salt: str,
    ) -> Prompt:
        """Render the bridge after `turn`. Results are in call order, and get the model's call ids if it wrote any."""
        calls = [
            replace(generated, id=generated.id or sent.id)
            for generated, sent in zip(turn.calls, messages[index].calls, strict=True)
        ]
        following = list(messages[index + 1 :])
        following[: len(calls)] = (
            replace(result, call_id=call.id) for result, call in zip(following, calls, strict=False)
        )
        number = parse_call_number(turn.calls[0].id) if turn.calls and "{n}" in self._renderer.dialect.call_id else None
        turn = replace(
            turn,
            calls=tuple(calls),
            calls_before=sum(len(message.calls) for message in messages[:index]) if number is None else number,
            has_disable_phrase=contains_disable_phrase(messages),
        )
        encode = partial(self._renderer.token_cache.encode, limit=limit, salt=salt)
        bridge_prompt = self._bridge.render_bridge(turn, replace(conversation, messages=tuple(following)), encode)
        # The operator enabled `--exact-history`, so keeping the history needs no notice.
        return replace(
            bridge_prompt, notices=[notice for notice in bridge_prompt.notices if notice.kind != "history_kept"]
        )

    def _join_segments(
        self,
        segments: Sequence[_HistorySegment],
        bridge_prompt: Prompt,
        messages: Sequence[Message],
        change_notices: list[Notice],
    ) -> Prompt:
        ids: list[int] = []
        for segment in segments:
            ids += segment.ids
        text = "".join(segment.text for segment in segments) + bridge_prompt.text
        notices = deduplicate_notices(
            [*(notice for segment in segments for notice in segment.notices), *bridge_prompt.notices, *change_notices]
        )
        escaped_prompt = Prompt(text, ids + bridge_prompt.token_ids, bridge_prompt.in_reasoning, notices)
        return replace(
            self._renderer.image_formatter.attach_media(escaped_prompt, messages, self._renderer.escaper),
            text=unescape_tokens(text),
        )


def _canonicalize_json(arguments: str) -> str:
    """Return a canonical serialization of the JSON `arguments`. JavaScript serializes 1.0 as 1."""
    try:
        return json.dumps(json.loads(arguments or "{}", parse_float=_parse_number), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


def _parse_number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def _hash_text(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
