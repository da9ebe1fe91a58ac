"""Tokenizes through the upstream, when there is no local tokenizer. It adds one round trip to each request."""

from collections.abc import Mapping, Sequence

from tailrace.engines.upstream.adapters.base import UpstreamAdapter
from tailrace.engines.upstream.errors import UpstreamError


class RemoteTokenizer:
    def __init__(self, adapter: UpstreamAdapter, added_tokens: Mapping[str, bool]) -> None:
        self._adapter = adapter
        self._control_tokens = [token for token, is_control in added_tokens.items() if is_control]

    def encode_apart(self, pieces: Sequence[str]) -> list[int]:
        """Return the token ids of the concatenated `pieces`, such that no token spans two pieces.

        A control token that does not occur in the text is inserted as a separator, and removed from the ids.
        """
        if len(pieces) == 1:
            return self.encode(pieces[0])
        joined = "\n".join(pieces)
        separator = next((token for token in reversed(self._control_tokens) if token not in joined), None)
        if separator is None:
            return [id for piece in pieces for id in self.encode(piece)]
        ids = self.encode(f"{separator}\n")
        # SentencePiece adds a space after a control token. A newline, which is also removed, absorbs it.
        separator, separator_ids = (f"{separator}\n", ids) if len(ids) > 2 else (separator, ids[:1])
        kept_ids: list[int] = []
        skip_count = 0
        for id in self.encode(separator.join(pieces)):
            if id == separator_ids[0]:
                skip_count = len(separator_ids)
            if skip_count:
                skip_count -= 1
            else:
                kept_ids.append(id)
        return kept_ids

    def encode(self, text: str) -> list[int]:
        if (ids := self._adapter.tokenize(text)) is None:
            raise UpstreamError("the upstream did not tokenize the prompt")
        return ids
