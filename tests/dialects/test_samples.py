import pytest

import tailrace
from tests.dialects.samples import SAMPLES
from tests.parser_helpers import get_calls, parse_and_verify


@pytest.mark.parametrize("dialect", tailrace.all_dialects(), ids=lambda dialect: dialect.name)
def test_every_dialect_parses_its_samples_without_repair(dialect):
    assert SAMPLES[dialect.name]
    for text in SAMPLES[dialect.name]:
        reply = parse_and_verify(text, dialect)
        assert (reply.reasoning, reply.content, reply.notices) == ("Why." if dialect.reasoning else "", "", []), text
        assert get_calls(reply) == [("tide", {"port": "Wick", "days": 3})], text
