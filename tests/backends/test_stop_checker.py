import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tailrace
from tailrace.backends.stop_checker import StopChecker
from tailrace.parsing.events import CallEnd, CallStart, Finish, Notice, Text


def filter_stepwise(stops, events):
    """Filter `events` one per step until a `Finish`, and return the output."""
    stop_checker, output = StopChecker(stops), []
    for event in events:
        output += stop_checker.filter_events([event])
        if output and isinstance(output[-1], Finish):
            break
    return output


def apply_reference_stops(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], Finish("stop")
    return text, Finish("length")


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.text("abc", min_size=1, max_size=5)), st.lists(st.text("abc", min_size=1, max_size=5), max_size=3))
def test_stop_offset_is_independent_of_chunking(chunks, stops):
    *texts, finish = filter_stepwise(stops, [*map(Text, chunks), Finish("length")])
    assert ("".join(event.text for event in texts), finish) == apply_reference_stops("".join(chunks), stops)
    assert all(event.text for event in texts)


def test_only_stop_string_prefix_is_buffered():
    stops = StopChecker(["END"])
    assert [stops.filter_events([Text(text)]) for text in ("Ebb", " EN", "V", "EE")] == [
        [Text("Ebb")],
        [Text(" ")],
        [Text("ENV")],
        [Text("E")],
    ]


def test_call_flushes_buffer_and_prevents_match_across_it():
    events = [Text("EN"), CallStart(0, "f"), CallEnd(0, "complete"), Text("D"), Finish("tool_calls")]
    assert filter_stepwise(["END"], events) == events


@pytest.mark.parametrize(("stop", "expects_notice"), [("\n\n", False), ("<call", False), ("her", True), ("END", True)])
@pytest.mark.parametrize("split_text", [list, lambda text: [text]], ids=["characters", "whole"])
def test_notice_for_truncated_text_is_dropped(stop, expects_notice, split_text):
    notice = Notice("unknown_tool", "other")
    events = [Text("So."), notice, *map(Text, split_text("\n\n<call>other</call>")), Finish("stop")]
    assert filter_stepwise([stop], events).count(notice) == expects_notice


def test_whitespace_in_buffered_call_does_not_match_stop_string():
    parser = tailrace.Parser("glm", [{"name": "save"}], calls="whole")
    stops, text = StopChecker(["\n"]), "\n" * 40
    events = stops.wrap_parser_feed(parser)(
        f"<tool_call>save<arg_key>text</arg_key><arg_value>a{text}b</arg_value></tool_call>"
    )
    reply = tailrace.Reply.from_events(stops.filter_events(events + parser.finish()))
    assert (reply.content, [call.status for call in reply.calls]) == ("", ["complete"])
