"""The inspector page with realistic captures, in a real browser."""

import json

import pytest
from playwright.sync_api import expect

from tailrace.engines.protocol import Step
from tailrace.models.model import Defaults
from tailrace.testing import ScriptedEngine
from tests.http_client import TIDE_CALL
from tests.inspector.captures import WRITE_COMPLETE, WRITE_TOOL, build_long_capture, strip_special_tokens
from tests.inspector.page_helpers import (
    DESKTOP,
    PHONE,
    paste_text,
    set_tools,
    start_generation,
    wait_for_generation,
    wait_until_idle,
)
from tests.server.harness import EndlessEngine

# The distance from the sticky bar down to the focused element. It is negative if the bar covers the element's top.
FOCUS_CLEARANCE_SCRIPT = """() => document.activeElement.getBoundingClientRect().top
  - document.getElementById("outcome").getBoundingClientRect().bottom"""


def test_long_capture_gets_dialect_hint(open_inspector):
    with open_inspector() as page:
        set_tools(page, json.dumps(WRITE_TOOL))
        paste_text(page, build_long_capture("deepseek-v3.1"))
        page.get_by_role("button", name="Switch to deepseek-v3.1").click()
        expect(page.locator("#outcome-text")).to_have_text(WRITE_COMPLETE)


def test_wrong_padding_gets_dialect_hint(open_inspector):
    with open_inspector() as page:
        set_tools(page, json.dumps(WRITE_TOOL))
        paste_text(page, build_long_capture("qwen3-coder"))
        page.get_by_label("Dialect").select_option("mimo")
        expect(page.locator("#reply")).to_contain_text(r'"path": "\nsrc/table.py\n"')
        page.get_by_role("button", name="Switch to qwen3-coder").click()
        expect(page.locator("#reply")).to_contain_text('"path": "src/table.py"')


def test_altered_capture_gets_hint_with_cause(open_inspector):
    with open_inspector() as page:
        paste_text(page, strip_special_tokens(build_long_capture("harmony"), "harmony"))
        expect(page.locator("#hints")).to_contain_text("harmony (gpt-oss) with its special tokens stripped")
        for escaped_text in (json.dumps(TIDE_CALL)[1:-1], TIDE_CALL.replace("\n", r"\n")):
            paste_text(page, escaped_text)
            expect(page.locator("#hints")).to_contain_text("copied from a JSON log")
            page.get_by_role("button", name="Decode the escapes").click()
            expect(page.locator("#text")).to_have_value(TIDE_CALL)
            expect(page.locator("#outcome-text")).to_have_text("The call to tide_table is complete.")


def test_undo_and_redo_keep_pasted_captures_and_tools(open_inspector):
    first_capture = TIDE_CALL.replace("tide_table", "moon")
    with open_inspector() as page:
        page.locator("#sample").click()
        paste_text(page, first_capture)
        set_tools(page, '{"name": "moon"}')
        paste_text(page, "Second")
        buttons = (page.locator("#undo").click, page.locator("#redo").click)
        shortcuts = (lambda: page.locator("#text").press("Control+z"), lambda: page.keyboard.press("Control+Shift+z"))
        for undo, redo in (buttons, shortcuts):
            undo()
            expect(page.locator("#text")).to_have_value(first_capture)
            expect(page.locator("#outcome-text")).to_have_text("The call to moon is complete.")
            redo()
            expect(page.locator("#text")).to_have_value("Second")
            expect(page.locator("#tools")).to_have_value('{"name": "moon"}')


def test_tool_with_null_parameters_is_called(open_inspector):
    with open_inspector(ScriptedEngine(TIDE_CALL)) as page:
        set_tools(page, '{"name": "tide_table", "parameters": null}')
        expect(page.locator("#outcome-text")).to_have_text("The call to tide_table is complete.")
        start_generation(page)
        wait_for_generation(page)
        expect(page.locator("#reply dd")).to_have_text('{"port": "Oban"}')
        expect(page.locator("#problem")).to_be_empty()


@pytest.mark.parametrize("calls", ["live", "whole"])
def test_unfinished_call_is_not_a_failure_during_generation(open_inspector, calls):
    with open_inspector(EndlessEngine(Step(TIDE_CALL[:-18], 1)), defaults=Defaults(calls=calls)) as page:
        start_generation(page)
        expect(page.locator("#outcome-text")).to_have_text("The call to tide_table is being written.")
        expect(page.locator("main :is(.bad, .notice)")).to_have_count(0)
        expect(page.locator("#options-summary")).to_be_empty()
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#outcome-text")).to_have_text("The call to tide_table was truncated.")


def test_sticky_bar_does_not_cover_focused_control(open_inspector):
    with open_inspector(viewport=PHONE) as page:
        page.locator("#events").focus()
        for _ in range(30):
            page.keyboard.press("Shift+Tab")
            if (focused_id := page.evaluate("document.activeElement.id")) == "outcome-more":
                break
            assert page.evaluate(FOCUS_CLEARANCE_SCRIPT) >= 0, focused_id
        assert focused_id == "outcome-more"


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_cut_slider_does_not_move_while_dragged(open_inspector, viewport):
    with open_inspector(viewport=viewport) as page:
        slider = page.get_by_role("slider", name="Cut")
        slider.evaluate("slider => slider.scrollIntoView()")
        box, headings = slider.bounding_box(), set()
        page.mouse.move(box["x"] + box["width"] - 5, box["y"] + box["height"] / 2)
        page.mouse.down()
        for fraction in (0.85, 0.68, 0.5, 0.2, 0):
            page.mouse.move(box["x"] + box["width"] * fraction, box["y"] + box["height"] / 2)
            wait_until_idle(page)
            headings.add(page.locator("#outcome-text").text_content())
            assert slider.bounding_box() == box
        page.mouse.up()
        assert len(headings) >= 3
