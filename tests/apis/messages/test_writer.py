import subprocess
import sys

import pytest
from anthropic.types import Message

import tailrace
from tests.apis.messages.client import TIDE, get_blocks
from tests.http_client import TIDE_CALL


def parse_events(output, end="stop"):
    parser = tailrace.Parser("hermes", [TIDE])
    return [event for character in output for event in parser.feed(character)] + parser.finish(end)


@pytest.mark.parametrize(
    ("end", "kind", "reason"), [("length", "cut_call", "max_tokens"), ("stop", "invalid_call", "end_turn")]
)
def test_writer_buffers_live_calls(end, kind, reason):
    body = tailrace.MessagesWriter("hermes", model="m").body(parse_events(TIDE_CALL.partition('an"')[0], end))
    message = Message.model_validate(body)
    assert (get_blocks(message), message.stop_reason) == ([], reason)
    [call_notice] = [notice for notice in body["tailrace"]["notices"] if notice["kind"] == kind]
    assert call_notice["raw"] == 'tide_table {"port": "Ob'
    assert "tide_table" in call_notice["message"]


def test_sequential_ids_continue_from_history():
    body = tailrace.MessagesWriter("kimi-k2", model="m", earlier_calls=2).body(parse_events(TIDE_CALL * 2))
    assert [block["id"] for block in body["content"]] == ["functions.tide_table:2", "functions.tide_table:3"]


def test_misuse_raises_value_error():
    writer = tailrace.MessagesWriter("hermes", model="m")
    with pytest.raises(ValueError, match="do not end with Finish"):
        writer.body([tailrace.Text("Ebb")])
    with pytest.raises(ValueError, match="one reply"):
        writer.body([tailrace.Finish("stop")])


def test_writer_imports_only_standard_library():
    program = """
import sys
before = set(sys.modules)
import tailrace
tailrace.MessagesWriter("hermes", model="m").body([tailrace.Reasoning("Hm"), tailrace.Finish("stop")])
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["tailrace"]
