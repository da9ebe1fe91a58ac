"""Grammar-constrained decoding with llguidance."""

import threading
from functools import cached_property

import numpy as np
from cachetools import LRUCache, cached
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from tailrace.engines.sampler import Logits
from tailrace.errors import EngineError

_MAX_CACHED_CHARACTERS = 2**19  # total length of cached grammars; a matcher is many times larger


class GrammarMatcher:
    """The grammar state of one generation."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def mask_logits(self, logits: Logits) -> Logits:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        if self._matcher.is_error():  # it then allows end-of-turn, which would look like a normal finish
            raise EngineError(f"the grammar failed: {self._matcher.get_error().splitlines()[0]}")
        return np.where(allowed[: len(logits)], logits, np.float32(-np.inf))

    def consume_token(self, token: int) -> None:
        self._matcher.consume_token(token)


class GrammarMatcherFactory:
    """Creates matchers for one vocabulary. Indexing it takes a second, so that is deferred to the first grammar."""

    def __init__(self, tokenizer: Tokenizer, vocabulary_size: int, end_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary_size = max(vocabulary_size, tokenizer.get_vocab_size())
        self._end_ids = end_ids
        matchers: LRUCache[object, tuple[LLMatcher, int]] = LRUCache(_MAX_CACHED_CHARACTERS, lambda entry: entry[1])
        self._compile_cached = cached(matchers, lock=threading.Lock())(self._compile_grammar)

    def create_matcher(self, grammar: str) -> GrammarMatcher:
        return GrammarMatcher(self._compile_cached(grammar)[0].deep_copy())

    def _compile_grammar(self, grammar: str) -> tuple[LLMatcher, int]:
        """Return a matcher for `grammar`, and its weight in the LRU cache."""
        return LLMatcher(self._vocabulary, grammar, log_level=0), max(len(grammar), _MAX_CACHED_CHARACTERS // 16)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return LLTokenizer(self._tokenizer.to_str(), self._vocabulary_size, sorted(self._end_ids) or None)
