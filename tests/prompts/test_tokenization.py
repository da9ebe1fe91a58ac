"""An oversized prompt is rejected after partial tokenization, and a prompt within the limit is never rejected."""

import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from tailrace.dialects.registry import get_dialect
from tailrace.errors import PromptTooLongError
from tailrace.prompts.conversation import Conversation
from tailrace.prompts.renderer import PromptRenderer
from tailrace.prompts.token_escape import EngineTokenizer
from tailrace.templates.template import ChatTemplate
from tests.prompts.samples import make_user_message
from tests.tiny_models import END, make_byte_tokenizer

WORD = "tide" * 25


def render_with_limit(tokenizer, text, limit):
    renderer = PromptRenderer(ChatTemplate("{{ messages[-1].content }}"), get_dialect("hermes"), tokenizer)
    return renderer.render(Conversation((make_user_message(text),)), limit)


def make_long_word_tokenizer():
    """Build a tokenizer with one token per 100-letter word, but one per letter of a split word. It drops `~`."""
    tokenizer = Tokenizer(models.WordPiece({"?": 0, WORD: 1}, unk_token="?"))
    tokenizer.add_tokens([WORD, *"tide"])
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Replace("~", ""), pre_tokenizers.Whitespace()
    return tokenizer


@pytest.mark.parametrize(
    ("make_tokenizer", "text"),
    [
        (make_long_word_tokenizer, WORD * 3000),
        (make_long_word_tokenizer, "~" * 300_000 + WORD),
        (make_byte_tokenizer, END * 12_000),
    ],
    ids=["long tokens", "dropped text", "quoted tokens"],
)
def test_long_text_at_token_limit_is_accepted(make_tokenizer, text):
    ids = render_with_limit(make_tokenizer(), text, None).token_ids
    assert render_with_limit(make_tokenizer(), text, len(ids)).token_ids == ids


def test_large_text_with_few_tokens_is_chunked_and_keeps_control_tokens():
    sent = []

    def encode_segments(pieces):
        sent.append("".join(pieces))
        return [1] * sum(piece.count(END) for piece in pieces)

    template = ChatTemplate("{% for m in messages %}{{ m.content }}" + END + "{% endfor %}")
    renderer = PromptRenderer(template, get_dialect("hermes"), EngineTokenizer({END: True}, encode_segments))
    messages = [
        make_user_message(" " * 32_765),
        *(make_user_message(" " * spaces + END) for spaces in range(32_720, 32_770)),
    ]
    prompt = renderer.render(Conversation(tuple(messages)), 1000)
    assert len(prompt.token_ids) == len(messages)
    assert max(map(len, sent)) < 66_000


@pytest.mark.parametrize("megabytes", [1, 4])
def test_engine_tokenizer_input_is_bounded_for_oversized_text(megabytes):
    sent = []

    def encode_segments(pieces):
        sent.extend(pieces)
        return [0] * sum(len(piece.split()) for piece in pieces)

    rng = random.Random(0)
    text = "".join(rng.choice(["a ", "high tide ", "lighthouse "]) * 50 for _ in range(2700)) * megabytes
    with pytest.raises(PromptTooLongError) as raised:
        render_with_limit(EngineTokenizer({}, encode_segments), text, 8192)
    assert sum(map(len, sent)) < 150_000
    assert raised.value.tokens == pytest.approx(len(text.split()), rel=0.15)
