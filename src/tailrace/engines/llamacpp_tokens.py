"""Token ids and logprobs from llama.cpp, in-process or upstream.

Its stream includes ids only with probabilities. It also omits a token that ends inside a UTF-8 character, so a
three-token character arrives as one entry, with the last token's id and logprob and all of the character's bytes:

    sampled      E2 (id 233)    82 (id 137)    AC (id 179)
    streamed                                   {"id": 179, "bytes": [226, 130, 172], "logprob": -3.9}

Its running token count shows how many were omitted. We tokenize the text, and use those ids if their count and the
last id match the stream. The logprobs of omitted tokens remain unknown.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from msgspec import Struct, convert

from tailrace.engines.protocol import Job, Logprob, Step


class LlamaLogprobEntry(Struct):
    """One token in the Chat Completions logprobs format. Ollama uses the same format without `id`."""

    id: int | None = None
    token: str = ""
    bytes: list[int] | None = None
    logprob: float | None = None
    top_logprobs: "list[LlamaLogprobEntry] | None" = None

    def convert_to_logprob(self, top_count: int) -> Logprob:
        token_bytes = self.token.encode() if self.bytes is None else bytes(byte % 256 for byte in self.bytes)
        top_logprobs = [other.convert_to_logprob(0) for other in (self.top_logprobs or ())[:top_count]]
        return Logprob(self.id, token_bytes, self.logprob, top_logprobs)


class _LlamaLogprobs(Struct):
    content: list[LlamaLogprobEntry]


class _LlamaChoice(Struct):
    logprobs: _LlamaLogprobs | None = None


class _Timings(Struct):
    predicted_n: int | None = None


class LlamaChunk(Struct):
    """The token-related fields of a stream chunk."""

    choices: list[_LlamaChoice] = []
    timings: _Timings | None = None

    def get_logprobs(self, top_count: int) -> list[Logprob]:
        return [
            entry.convert_to_logprob(top_count)
            for choice in self.choices
            if choice.logprobs
            for entry in choice.logprobs.content
        ]


class _LlamaTokenPiece(Struct):
    id: int
    piece: str | list[int]  # byte values, if they are not valid UTF-8


def build_llama_token_fields(job: Job) -> dict[str, Any]:
    """Return the request fields for logprobs. For ids only, post-sampling probabilities avoid a vocabulary sort."""
    if not job.by_token:
        return {}
    return {"n_probs": job.logprobs or 1, "post_sampling_probs": job.logprobs is None, "timings_per_token": True}


def attach_tokens(step: Step, tokens: Sequence[Logprob]) -> Step:
    step.logprobs, step.token_ids = tokens, [token.token_id for token in tokens if token.token_id is not None]
    return step


class LlamaTokenizerClient:
    """A blocking client for llama.cpp's tokenizer routes. `post_json` posts a body to a route and returns its JSON."""

    def __init__(self, post_json: Callable[[str, dict[str, Any]], Any]) -> None:
        self._post_json = post_json

    def recover_omitted_tokens(self, reported: Sequence[Logprob], count: int) -> list[Logprob]:
        """Return all `count` tokens of a character, of which llama.cpp reported only the last."""
        if len(reported) != 1 or count <= 1:
            return list(reported)
        (last,) = reported
        # The newline absorbs the leading space that some tokenizers add.
        pieces = self._tokenize_with_pieces("\n" + last.token_bytes.decode(errors="replace"))
        *omitted, (last_id, last_bytes) = pieces[-count:]
        bytes_match = b"".join(token_bytes for _, token_bytes in pieces[-count:]) == last.token_bytes
        if len(pieces) > count and bytes_match and last_id == last.token_id:
            return [
                *(Logprob(id, token_bytes, None) for id, token_bytes in omitted),
                replace(last, token_bytes=last_bytes),
            ]
        return [*[Logprob(None, b"", None)] * (count - 1), last]

    def get_token_bytes(self, token_ids: Sequence[int]) -> list[bytes]:
        bytes_by_id = dict(self._tokenize_with_pieces(self.decode(token_ids)))
        return [bytes_by_id[id] if id in bytes_by_id else self.decode([id]).encode() for id in token_ids]

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        body = {"content": text, "add_special": add_special_tokens, "parse_special": True}
        return convert(self._post_json("/tokenize", body)["tokens"], list[int])

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._post_json("/detokenize", {"tokens": list(token_ids)})["content"])

    def _tokenize_with_pieces(self, text: str) -> list[tuple[int, bytes]]:
        response = self._post_json("/tokenize", {"content": text, "parse_special": True, "with_pieces": True})
        pieces = convert(response["tokens"], list[_LlamaTokenPiece])
        return [
            (token.id, token.piece.encode() if isinstance(token.piece, str) else bytes(token.piece)) for token in pieces
        ]
