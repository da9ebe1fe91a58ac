"""A vocabulary of single bytes and a dialect's special tokens, for matching and sampling grammars."""

import random
import re
from functools import cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from tailrace.structured_output.compiler import build_reply_grammar
from tailrace.structured_output.lark import LarkBuilder

EOS_TOKEN_ID = 256
_VALUE_TERMINATORS = b"\"'}])<>,\n"  # bytes that end values, so that a random walk terminates


class WalkLimitError(AssertionError):
    pass


class ByteVocabulary:
    def __init__(self, special_tokens):
        self.ids = {token: EOS_TOKEN_ID + 1 + index for index, token in enumerate(special_tokens)}
        self.token_bytes = [bytes([byte]) for byte in range(256)] + [b""] + [token.encode() for token in self.ids]
        self.tokens = [
            *self.token_bytes[:EOS_TOKEN_ID],
            b"\xff<end>",
            *(b"\xff" + each for each in self.token_bytes[EOS_TOKEN_ID + 1 :]),
        ]
        self.eos_token_id, self.bos_token_id = EOS_TOKEN_ID, None
        self.special_token_ids = [EOS_TOKEN_ID, *self.ids.values()]
        self._tokenizer = LLTokenizer(TokenizerWrapper(self), slices=[])

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())

    def create_matcher(self, grammar):
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def find_rejected_suffix(self, grammar, text):
        """Return the suffix of `text` that the grammar rejects, or None if it accepts the text."""
        pieces = re.split("(" + "|".join(map(re.escape, sorted(self.ids, key=len, reverse=True) or ["\0"])) + ")", text)
        tokens = [token for piece in pieces for token in ([self.ids[piece]] if piece in self.ids else piece.encode())]
        matcher = self.create_matcher(grammar)
        consumed_count = matcher.try_consume_tokens(tokens)
        return (
            None
            if consumed_count == len(tokens) and matcher.is_accepting()
            else self._decode_tokens(tokens[consumed_count:])
        )

    def sample_text(self, grammar, seed, *, markers=(), limit=20_000):
        """Sample a random text of the grammar. Free text ends only at one of `markers`, so these are also tried."""
        rng, matcher, tokens = random.Random(seed), self.create_matcher(grammar), []
        while len(tokens) < limit:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error(), matcher.get_error()
            chosen = list(rng.choice(markers).encode()) if markers and len(allowed) > 150 and rng.random() < 0.5 else []
            if not chosen or matcher.validate_tokens(chosen) < len(chosen):
                weights = [
                    40 if token >= EOS_TOKEN_ID or token in _VALUE_TERMINATORS else 1 if token < 128 else 0.05
                    for token in allowed
                ]
                chosen = rng.choices(allowed, weights)
            if chosen == [EOS_TOKEN_ID] or (EOS_TOKEN_ID in allowed and rng.random() < 0.1):
                return self._decode_tokens(tokens)
            assert matcher.consume_tokens(chosen), matcher.get_error()
            tokens += chosen
        raise WalkLimitError(f"the random walk exceeded {limit} tokens: {self._decode_tokens(tokens[:600])!r}")

    def _decode_tokens(self, tokens):
        return b"".join(self.token_bytes[token] for token in tokens).decode(errors="replace")


@cache
def get_vocabulary(dialect, has_tokens):
    return ByteVocabulary(dialect.special_tokens if has_tokens else ())


def compile_for_vocabulary(dialect, spec, has_tokens=True):
    """Return a vocabulary, the grammar for it, and the unenforced keywords."""
    vocabulary = get_vocabulary(dialect, has_tokens)
    builder = LarkBuilder(vocabulary.ids)
    return vocabulary, build_reply_grammar(builder, dialect, spec), builder.unenforced_keywords
