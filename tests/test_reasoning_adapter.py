from types import SimpleNamespace

import pytest

from tailrace import ReasoningAdapter, Reply

TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'


class UnflushableParser:
    """Parses `reasoning@@content`, buffering one `@`. Like many third-party parsers, it cannot be flushed."""

    def reset_state(self):
        self.emitted_length = 0

    def extract_reasoning_streaming(self, previous_text, current_text, delta_text):
        assert previous_text + delta_text == current_text
        if "@@" in previous_text:
            return SimpleNamespace(reasoning=None, content=delta_text)
        reasoning, end_tag, content = current_text.partition("@@")
        self.buffered = "@" if not end_tag and reasoning.endswith("@") else ""
        new = reasoning.removesuffix(self.buffered)[self.emitted_length :]
        self.emitted_length += len(new)
        return SimpleNamespace(reasoning=new or None, content=content or None) if new or content else None


class FlushableParser(UnflushableParser):
    flush_count = 0

    def finalize_stream(self):
        self.flush_count += 1
        return SimpleNamespace(reasoning=self.buffered, content=None) if self.buffered else None


def parse_with_adapter(adapter, chunks, end="stop"):
    return Reply.from_events([event for chunk in chunks for event in adapter.feed(chunk)] + adapter.finish(end))


@pytest.mark.parametrize("parser_class", [UnflushableParser, FlushableParser])
@pytest.mark.parametrize("split", [list, lambda text: [text]], ids=["characters", "whole"])
def test_adapter_combines_external_reasoning_with_calls(parser_class, split):
    reply = parse_with_adapter(ReasoningAdapter(parser_class(), "hermes", TOOLS), split(f"Hm.@@Looking.{CALL}"))
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("Hm.", "Looking.", "tool_calls")
    assert [(call.name, call.arguments) for call in reply.calls] == [("f", '{"a": 1}')]


def test_buffered_text_is_flushed_once_before_finish():
    reasoning_parser = FlushableParser()
    adapter = ReasoningAdapter(reasoning_parser, "hermes")
    assert parse_with_adapter(adapter, ["Hm.@"], "length").reasoning == "Hm.@"
    for call_after_finish in (lambda: adapter.finish("stop"), lambda: adapter.feed("x")):
        with pytest.raises(RuntimeError, match="has finished"):
            call_after_finish()
    assert reasoning_parser.flush_count == 1


def test_call_parser_is_flushed_without_finalize_stream():
    reply = parse_with_adapter(ReasoningAdapter(UnflushableParser(), "hermes", TOOLS), ["@@a <tool_"], "length")
    assert (reply.content, reply.finish_reason) == ("a <tool_", "length")


def test_content_from_finalize_stream_is_parsed():
    reasoning_parser = SimpleNamespace(
        extract_reasoning_streaming=lambda *_: None, finalize_stream=lambda: {"content": CALL}
    )
    assert parse_with_adapter(ReasoningAdapter(reasoning_parser, "hermes", TOOLS), [CALL]).finish_reason == "tool_calls"


def test_dialect_reasoning_markers_are_ignored():
    assert (
        parse_with_adapter(ReasoningAdapter(UnflushableParser(), "hermes"), ["@@<think>a</think>"]).content
        == "<think>a</think>"
    )


def test_delta_may_use_reasoning_content_field():
    reasoning_parser = SimpleNamespace(
        extract_reasoning_streaming=lambda _, __, delta: SimpleNamespace(reasoning_content=delta)
    )
    assert parse_with_adapter(ReasoningAdapter(reasoning_parser, "hermes"), "Hm").reasoning == "Hm"


def test_in_reasoning_is_passed_as_implicit_mode():
    class Implicit(UnflushableParser):
        def reset_state(self, implicit_mode=False):
            self.implicit = implicit_mode

    ReasoningAdapter(reasoning_parser := Implicit(), "hermes", in_reasoning=True)
    assert reasoning_parser.implicit
    assert (
        parse_with_adapter(ReasoningAdapter(UnflushableParser(), "hermes", in_reasoning=True), ["a@@b"]).content == "b"
    )


@pytest.mark.parametrize(
    "reasoning_parser", [object(), SimpleNamespace(extract_reasoning_streaming=lambda a, b, c, d, e, f: None)]
)
def test_incompatible_parser_raises_type_error(reasoning_parser):
    with pytest.raises(TypeError, match="previous_text, current_text, delta_text"):
        ReasoningAdapter(reasoning_parser, "hermes")
