"""Fake tokenizers for templates whose real ones are unavailable. The template's markers are special tokens."""

import re
from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tailrace.dialect_detection.resolver import resolve_dialect
from tailrace.training.renderer import Renderer
from tests.corpus_templates import load_corpus_template
from tests.tiny_tokenizers import _train_tokenizer

_MARKER = re.compile(
    r"<[|｜][\w▁:/-]+[|｜]>|<\|[a-z_]+>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|\]~!?b[\[\]]|\[e~\[|<SPECIAL_\d+>"
    r"|</?(?:think|tool_call|tool_response|assistant|role|sep|seed:\w+|(?:start|end|beginning)_(?:of|function)_\w+)>"
)


def make_byte_level_tokenizer():
    return Tokenizer.from_str(_train_tokenizer())


def make_sentencepiece_tokenizer():
    """Return a tokenizer like Llama 2's: it prepends a space to each segment, so encoding is not additive."""
    letters = [chr(code) for code in range(33, 127)]
    merges = [("▁", letter) for letter in letters if letter.isalpha()] + [("t", "h"), ("e", "r"), ("▁", "▁")]
    names = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({name: id for id, name in enumerate(names)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def make_metaspace_tokenizer():
    """Return a tokenizer like Mistral's: it prepends a space only at the start of the text."""
    tokenizer = make_sentencepiece_tokenizer()
    tokenizer.normalizer = normalizers.Sequence([])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


def make_fake_tokenizer(template, dialect, tokenizer_factory=make_byte_level_tokenizer, extra_tokens=()):
    sample_prompt = template.capabilities_without_tools.message_format.render(
        template, [{"role": "user", "content": "a"}], None, True, {}
    )
    dialect_tokens = [
        token for token in (*dialect.end_tokens, *dialect.special_tokens) if token in template.source + sample_prompt
    ]
    end_tokens = [token for token in dialect.end_tokens if "<|" in token]
    template_markers = _MARKER.findall(template.source + sample_prompt)
    markers = dict.fromkeys(
        filter(
            None,
            [template.bos_token, template.eos_token, *end_tokens, *dialect_tokens, *template_markers, *extra_tokens],
        )
    )
    tokenizer = tokenizer_factory()
    tokenizer.add_special_tokens([AddedToken(marker, normalized=False, special=True) for marker in markers])
    return tokenizer


def make_renderer(template, tokenizer_factory=make_byte_level_tokenizer, dialect=None):
    """Return a `Renderer` for `template`, and its fake tokenizer."""
    resolved_dialect = resolve_dialect(template, dialect).dialect
    tokenizer = make_fake_tokenizer(template, resolved_dialect, tokenizer_factory)
    return Renderer(template, resolved_dialect, tokenizer), tokenizer


@cache
def load_corpus_renderer(name, tokenizer_factory=make_byte_level_tokenizer):
    return make_renderer(load_corpus_template(name), tokenizer_factory)
