from random import Random
from unittest.mock import Mock

from tokenizers import Tokenizer, decoders, models

from tailrace.engines.detokenizer import Detokenizer, create_bytes_lookup, get_end_token_ids
from tailrace.engines.protocol import Step
from tests.tiny_models import END, END_ID, MARKER, make_byte_tokenizer

TOKENIZER = make_byte_tokenizer()


def detokenize(ids, max_tokens=100, tokenizer=TOKENIZER):
    detokenizer = Detokenizer(create_bytes_lookup(tokenizer), frozenset([END_ID]), max_tokens)
    return [detokenizer.decode_token(token) for token in ids]


def encode_text(text):
    return TOKENIZER.encode(text).ids


def test_steps_include_every_sampled_id():
    ids = encode_text(f"a🌊{MARKER}{END}")
    assert [step.token_ids for step in detokenize(ids)] == [(id,) for id in ids]
    assert detokenize(ids[:2], max_tokens=2)[-1].token_ids == (ids[1],)


def test_text_includes_special_tokens_except_end_token():
    assert detokenize(encode_text(f"{MARKER}f{END}")) == [Step(MARKER, 1), Step("f", 1), Step("", 1, "stop")]


def test_split_character_is_emitted_once_complete():
    assert [step.text for step in detokenize(encode_text("é🌊!"))] == ["", "é", "", "", "", "🌊", "!"]


def test_character_truncated_by_max_tokens_is_dropped():
    assert detokenize(encode_text("a🌊")[:3], max_tokens=3) == [Step("a", 1), Step("", 1), Step("", 1, "length")]


def test_literal_replacement_character_is_kept_at_end_of_turn():
    assert "".join(step.text for step in detokenize(encode_text(f"a\ufffd{END}"))) == "a\ufffd"


def test_end_token_at_max_tokens_finishes_with_stop():
    assert detokenize(encode_text(f"a{END}"), max_tokens=2)[-1].end == "stop"


def test_sentencepiece_keeps_spaces_and_joins_fallback_bytes():
    vocabulary = {"a": 0, "▁ebb": 1, "<0xC3>": 2, "<0xA9>": 3}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    assert [step.text for step in detokenize([1, 1, 2, 3, 2, 3], tokenizer=tokenizer)] == [
        " ebb",
        " ebb",
        "",
        "é",
        "",
        "é",
    ]


def test_only_added_tokens_are_end_tokens():
    assert get_end_token_ids(TOKENIZER, [END, "a", "<|another_family|>"]) == {END_ID}


def test_literal_replacement_character_is_not_buffered():
    ids = encode_text("\ufffd\ufffd")
    assert [step.text for step in detokenize(ids, max_tokens=len(ids))] == ["", "", "\ufffd"] * 2


def test_replacement_characters_decode_in_linear_time():
    spy = Mock(wraps=TOKENIZER)
    ids = encode_text("\ufffd" * 200)
    assert "".join(step.text for step in detokenize(ids, len(ids), spy)) == "\ufffd" * 200
    assert sum(len(call.args[0]) for call in spy.decode.call_args_list) < 3 * len(ids)


def test_incremental_decoding_matches_library_on_random_bytes():
    random = Random(0)
    for _ in range(200):
        pieces = [
            [random.randrange(256)],
            encode_text("🌊"),
            encode_text("\ufffd"),
            encode_text("語")[:2],
            encode_text(MARKER),
        ]
        ids = [id for piece in random.choices(pieces, k=8) for id in piece]
        assert "".join(step.text for step in detokenize([*ids, END_ID])) == TOKENIZER.decode(
            ids, skip_special_tokens=False
        )
