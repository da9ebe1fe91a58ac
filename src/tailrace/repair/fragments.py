"""Normalizes the text fragments of a stream: joins split surrogate pairs, and converts cumulative fragments."""

from tailrace.parsing.patterns import WHITESPACE

_VALUE_PREFIXES = (":", "[", ",")  # JSON punctuation that an object may follow


class SurrogateJoiner:
    """Joins a surrogate pair that an upstream with UTF-16 strings split between two fragments."""

    def __init__(self) -> None:
        self._high_surrogate = ""

    def feed(self, text: str) -> str:
        """Return `text` with pairs joined. A final high surrogate is buffered, since alone it is not a character."""
        if self._high_surrogate and text:
            pair = (self._high_surrogate + text[0]).encode("utf-16-le", "surrogatepass")
            text, self._high_surrogate = pair.decode("utf-16-le", "surrogatepass") + text[1:], ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._high_surrogate = text[:-1], text[-1]
        return text


class CumulativeFragmentFilter:
    """Converts argument fragments that each repeat all earlier text into increments.

    A fragment that starts with all earlier text is cumulative, unless an object may start at that offset:

        {"path"     {"path": "a     cumulative, since the concatenation is not JSON
        {"a":       {"a": 1}        ambiguous: it is buffered in `ambiguous_fragments`, and `}` would make it nested
    """

    def __init__(self) -> None:
        self.ambiguous_fragments: list[str] = []
        self._fragments: list[str] = []
        self._length = 0
        self._is_cumulative = False

    def feed(self, text: str) -> str:
        """Return the new text in the fragment `text`, with any buffered text that it shows to be incremental."""
        if self.ambiguous_fragments:
            if text.startswith(self.ambiguous_fragments[-1]):
                self.ambiguous_fragments.append(text)
                return ""
            return self.flush(is_cumulative=False) + self._append_text(text)
        if self._length and len(text) + self._is_cumulative > self._length:
            earlier_text = "".join(self._fragments)
            if text.startswith(earlier_text) and earlier_text.lstrip(WHITESPACE).startswith("{"):
                if not self._is_cumulative and earlier_text.rstrip(WHITESPACE).endswith(_VALUE_PREFIXES):
                    self.ambiguous_fragments.append(text)
                    return ""
                self._is_cumulative, text = True, text[self._length :]
        return self._append_text(text)

    def flush(self, *, is_cumulative: bool) -> str:
        """Remove `ambiguous_fragments`, which must not be empty, and return their new text."""
        fragments, self.ambiguous_fragments = self.ambiguous_fragments, []
        return self._append_text(fragments[-1][self._length :] if is_cumulative else "".join(fragments))

    def _append_text(self, text: str) -> str:
        self._fragments.append(text)
        self._length += len(text)
        return text
