"""A prompt tokenized in cached blocks has the same ids as when it is tokenized unsplit."""

import random

import pytest
from tokenizers import AddedToken

from tailrace.dialects.registry import get_dialect
from tailrace.errors import PromptTooLongError
from tailrace.prompts.conversation import Conversation
from tailrace.prompts.renderer import PromptRenderer
from tailrace.templates.template import ChatTemplate
from tests.fake_tokenizers import make_byte_level_tokenizer, make_metaspace_tokenizer, make_sentencepiece_tokenizer
from tests.prompts.samples import make_user_message

TEMPLATE = "{% for m in messages %}<|start|>{{ m.content }} <|end|>\n{% endfor %}"


def make_renderer(make_tokenizer=make_byte_level_tokenizer, **flags):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens(
        [AddedToken(token, **{"normalized": False, **flags}) for token in ("<|start|>", "<|end|>")]
    )
    return PromptRenderer(ChatTemplate(TEMPLATE), get_dialect("hermes"), tokenizer)


def make_history(turn_count):
    rng = random.Random(0)
    words = ["the tide ", "  ", "\n", "é🌊", "<|end|>", "weir"]
    return Conversation(tuple(make_user_message("".join(rng.choices(words, k=200))) for _ in range(turn_count)))


@pytest.mark.parametrize(
    "make_tokenizer", [make_byte_level_tokenizer, make_sentencepiece_tokenizer, make_metaspace_tokenizer]
)
@pytest.mark.parametrize("flags", [{}, {"lstrip": True}, {"rstrip": True}, {"single_word": True}, {"normalized": True}])
def test_cached_blocks_match_unsplit_token_ids(make_tokenizer, flags):
    renderer = make_renderer(make_tokenizer, **flags)
    for conversation in (make_history(12), make_history(14)):
        assert renderer.render(conversation).token_ids == renderer.escaper.encode(
            renderer.render_escaped(conversation).text
        )


@pytest.mark.parametrize(("salt", "is_shared"), [("", True), ("another", False)])
def test_only_uncached_text_is_tokenized_per_salt(salt, is_shared, monkeypatch):
    renderer, lengths = make_renderer(), []
    renderer.render(make_history(40))
    encode = renderer.escaper.encode
    monkeypatch.setattr(renderer.escaper, "encode", lambda text: lengths.append(len(text)) or encode(text))
    text = renderer.render(make_history(41), None, salt).text
    assert sum(lengths) < len(text) / 4 if is_shared else sum(lengths) >= len(text)


def test_many_short_messages_over_limit_stop_tokenization_early():
    with pytest.raises(PromptTooLongError) as raised:
        make_renderer().render(make_history(100), 1000)
    assert raised.value.tokens == pytest.approx(len(make_renderer().render(make_history(100)).token_ids), rel=0.15)
