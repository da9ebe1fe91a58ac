"""Parses a reply from its token ids, and maps each part to its token span."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from tailrace.engines.detokenizer import Detokenizer, create_bytes_lookup
from tailrace.parsing.events import CallArguments, CallEnd, CallStart, EndReason, Event, Reasoning, Text
from tailrace.parsing.parser import DialectParser
from tailrace.parsing.reply import Reply
from tailrace.training.results import TokenReply

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def parse_token_reply(parser: DialectParser, tokenizer: "Tokenizer", ids: Sequence[int], end: EndReason) -> TokenReply:
    """Decode `ids` as the server does and parse them. `parser` must track offsets; `ids` must have no end token."""
    detokenizer = Detokenizer(create_bytes_lookup(tokenizer), frozenset(), len(ids) + 1)
    texts = [detokenizer.decode_text(id) for id in ids]
    events = parser.feed("".join(texts)) + parser.finish(end)
    end_offsets = list(accumulate(map(len, texts)))  # a token with an incomplete UTF-8 sequence adds no text
    spans = []
    for group in _group_events_by_part(events):
        stretches = [parser.stretch_of(event) for event in group]
        start, stop = min(stretch.start for stretch in stretches), max(stretch.stop for stretch in stretches)
        first = bisect_right(end_offsets, start)
        while first and not texts[first - 1]:
            first -= 1
        spans.append(slice(first, min(bisect_left(end_offsets, stop) + 1, len(ids))))
    reply = Reply.from_events(events)
    return TokenReply(reply.parts, reply.notices, reply.finish_reason, spans)


def _group_events_by_part(events: Sequence[Event]) -> list[list[Event]]:
    """Group `events` into one list for each element of `Reply.parts`."""
    groups: list[list[Event]] = []
    calls: dict[int, list[Event]] = {}
    for event in events:
        if isinstance(event, Text | Reasoning):
            if not groups or type(groups[-1][0]) is not type(event):
                groups.append([])
            groups[-1].append(event)
        elif isinstance(event, CallStart):
            groups.append(calls.setdefault(event.index, [event]))
        elif isinstance(event, CallArguments | CallEnd):
            calls[event.index].append(event)
    return groups
