"""The inspector page, in a real browser."""

import json
from dataclasses import replace

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

import tailrace
from tailrace import Call, Dialect, Frame, Json, Span
from tailrace.backends.model_registry import ModelRegistry
from tailrace.backends.raw.backend import RawBackend
from tailrace.backends.served_model import ServedModel
from tailrace.cli import main
from tailrace.dialects.writer import write_reply
from tailrace.engines.protocol import Step
from tailrace.models.model import Defaults
from tailrace.server.app import create_app
from tailrace.server.auth import AccessPolicy
from tailrace.server.inspector import report
from tailrace.server.recorder import RecordSettings
from tailrace.testing import Script, ScriptedEngine
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, Client, make_model
from tests.inspector.page_helpers import (
    DESKTOP,
    PHONE,
    create_test_app,
    get_highlighted_text,
    paste_text,
    save_test,
    set_tools,
    start_generation,
    wait_for_generation,
)
from tests.records.recording_server import OPEN_REASONING_TEMPLATE, SAMPLE_PATH
from tests.server.harness import EndlessEngine, wait_until

COMPLETE, NO_CALL = "The call to tide_table is complete.", "The reply has no tool call."
HTML = '<img src="x" onerror="document.title=1"><b>bold</b> &amp;'
CONTRAST_RATIOS_SCRIPT = """() => {
  const pixel = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (layers) => {
    for (const colour of layers) { pixel.fillStyle = colour; pixel.fillRect(0, 0, 1, 1); }
    const linear = (value) => ((value / 255 + 0.055) / 1.055) ** 2.4;
    const [red, green, blue] = [...pixel.getImageData(0, 0, 1, 1).data].map(linear);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  const getLayers = (node) => node ? [...getLayers(node.parentElement), getComputedStyle(node).backgroundColor] : [];
  return [...document.querySelectorAll(".legend li, #coloured > span, .tag, .hint, #outcome, button")].map((node) => {
    const ratio = luminance([getComputedStyle(node).color]) / luminance(getLayers(node));
    return Math.max(ratio, 1 / ratio);
  });
}"""
# The x coordinate of the last occurrence of each character.
LEFT_EDGES_SCRIPT = """(box, characters) => characters.map((character) => {
  const range = document.createRange();
  const texts = document.createTreeWalker(box, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const offset = texts.currentNode.data.lastIndexOf(character);
    if (offset < 0 || texts.currentNode.parentElement.closest(".markup")) continue;
    range.setStart(texts.currentNode, offset);
    range.setEnd(texts.currentNode, offset + 1);
  }
  return range.getBoundingClientRect().left;
})"""


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_sample_is_parsed_on_load(open_inspector, prefix):
    with open_inspector(app=Starlette(routes=[Mount(prefix, create_test_app(ScriptedEngine()))]), path=prefix) as page:
        assert get_highlighted_text(page, "content") == "I'll look it up."
        assert get_highlighted_text(page, "reasoning").startswith("They want")
        assert "<tool_call>" in get_highlighted_text(page, "markup")
        expect(page.locator("#reply")).to_contain_text('{"port": "Oban", "days": 2}')
        expect(page.locator("#steps")).to_contain_text("CallStart 0 tide_table")
        expect(page.locator("#outcome-sample")).to_be_visible()
        paste_text(page, "Mine")
        expect(page.locator("#outcome-sample")).to_be_hidden()


def test_dialect_change_replaces_sample_but_not_pasted_text(open_inspector):
    with open_inspector() as page:
        page.get_by_label("Dialect").select_option("qwen3-coder")
        assert get_highlighted_text(page, "call") == "tide_tableportObandays2"
        paste_text(page, "Mine")
        page.get_by_label("Dialect").select_option("harmony")
        assert get_highlighted_text(page, "content") == "Mine"


def test_all_controls_are_keyboard_accessible(open_inspector):
    with open_inspector() as page:
        paste_text(page, "🌊" + TIDE_CALL)
        for summary in page.locator("#input summary").all():
            summary.press("Enter")
        page.locator("#outcome a").focus()
        controls = "main :is(a, input, select, textarea, button, summary, [tabindex]):visible:not(:disabled)"
        for index, control in enumerate(page.locator(controls).all()):
            if index:  # no Tab after the last control: Firefox would move focus to its toolbar
                page.keyboard.press("Tab")
            expect(control).to_be_focused()
            expect(control).not_to_have_accessible_name("")
        for _ in 'ban"}}\n</tool_call>':
            page.get_by_role("slider", name="Cut").press("ArrowLeft")
        page.get_by_role("slider", name="Chunk size").press("Home")
        expect(page.locator("#verdict")).to_have_text("Parsed in 60 chunks and in one piece, the reply is the same.")
        assert get_highlighted_text(page, "rest") == 'ban"}}\n</tool_call>'
        expect(page.locator("#outcome-text")).to_have_text("The call to tide_table was truncated.")


def test_truncation_point_stays_in_viewport(open_inspector):
    with open_inspector() as page:
        paste_text(page, ("Ebb " * 49 + "Ebb\n") * 40)
        page.get_by_role("slider", name="Cut").press("ArrowLeft")
        expect(page.locator("#coloured .rest")).to_be_in_viewport()
        expect(page.locator("#omitted")).to_contain_text("the first 168 chunks")


def test_options_change_reply_and_notices_are_listed(open_inspector):
    with open_inspector() as page:
        paste_text(page, TIDE_CALL * 2)
        page.locator("summary", has_text="Options").click()
        page.get_by_label("Allow parallel calls").uncheck()
        expect(page.locator("#notices .tag")).to_have_text("extra_call")
        expect(page.locator("#notices .message")).to_contain_text("only one call was allowed")
        assert "Oban" in get_highlighted_text(page, "dropped")


def test_call_to_unoffered_tool_shows_hint(open_inspector):
    with open_inspector() as page:
        expect(page.locator("#no-findings")).to_be_visible()
        paste_text(page, TIDE_CALL.replace("tide_table", "get_weather"))
        expect(page.get_by_role("button", name="Offer get_weather")).to_be_visible()


def test_model_output_is_not_rendered_as_html(open_inspector):
    with open_inspector() as page:
        call = TIDE_CALL.replace('"Oban"', f"'{HTML}'")
        paste_text(page, f"<think>{HTML}</think>{HTML}{call}<tool_call>{{'name': '<b>'}}")
        assert get_highlighted_text(page, "reasoning") == HTML
        expect(page.locator("#notices")).to_contain_text("<b>")
        expect(page.locator("main img, main b")).to_have_count(0)


def test_tools_error_is_shown_until_fixed(open_inspector):
    with open_inspector() as page:
        page.locator("summary", has_text="Tools").click()
        for tools, expected_message in (("[", "The tools are not valid JSON"), ("[{}]", "name")):
            page.get_by_label("Offered tools").fill(tools)
            expect(page.get_by_role("alert")).to_contain_text(expected_message)
            expect(page.locator("#verdict")).to_be_hidden()
        page.get_by_label("Offered tools").fill("")
        assert "<tool_call>" in get_highlighted_text(page, "content")
        expect(page.locator("#problem")).to_be_empty()


def test_streaming_mismatch_is_reported(open_inspector, monkeypatch):
    with open_inspector() as page:
        original_parse = report.parse_chunks
        monkeypatch.setattr(
            report,
            "parse_chunks",
            lambda parser_settings, chunks, end: original_parse(parser_settings, [chunks[0].strip()], end),
        )
        paste_text(page, "Ebb ")
        expect(page.locator("#verdict")).to_contain_text("the reply differs")


def test_api_key_prompt_unlocks_generation(open_inspector):
    raw = f"One\r\ntwo 🌊{TIDE_CALL}"
    with open_inspector(ScriptedEngine(Script(list(raw))), access=AccessPolicy("sesame"), locked=True) as page:
        expect(page.get_by_label("API key")).to_be_visible()
        assert page.evaluate("document.activeElement.id") == "key"  # in Firefox the window itself has no focus yet
        page.get_by_label("API key").click()
        page.keyboard.type("barley\n")
        expect(page.get_by_role("alert")).to_have_text("That API key is wrong.")
        page.keyboard.type("sesame\n")
        page.get_by_role("button", name="Ask").press("Enter")
        expect(page.locator("#asking")).to_have_text("The model's raw text is above.")
        assert get_highlighted_text(page, "content") == "One\r\ntwo 🌊"
        assert page.locator("#coloured").text_content() == raw
        expect(page.locator("#finish-reason")).to_have_text("tool_calls")
        assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0


def test_stop_cancels_engine_and_keeps_text(open_inspector):
    engine = EndlessEngine(Step("Ebb", 1))
    with open_inspector(engine) as page:
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("#coloured")).to_have_text("Ebb")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#asking")).to_have_text("Stopped.")
        assert engine.wait_for_events(4) == {"queued", "started", "cancelled", "stopped"}
        expect(page.locator("#steps")).to_contain_text("end: abort")


def test_engine_error_is_shown_with_partial_output(open_inspector):
    with open_inspector(ScriptedEngine(Script("Ebb", end="error"))) as page:
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("#coloured")).to_have_text("Ebb")
        expect(page.get_by_role("alert")).to_contain_text("the scripted engine failed")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_narrow_viewport_has_sufficient_contrast_and_no_overflow(open_inspector, scheme):
    with open_inspector(viewport={"width": 320, "height": 640}) as page:
        page.evaluate("scheme => document.documentElement.style.colorScheme = scheme", scheme)
        paste_text(page, "W" * 300 + TIDE_CALL)
        for summary in page.locator("#input summary").all():
            summary.click()
        assert get_highlighted_text(page, "content") == "W" * 300
        assert page.locator("html").evaluate("root => root.scrollWidth - root.clientWidth") == 0
        assert min(page.evaluate(CONTRAST_RATIOS_SCRIPT)) >= 4.5  # WCAG's level AA


def test_each_highlight_has_distinct_style_and_optional_label(open_inspector):
    with open_inspector() as page:
        styles = page.locator(".legend li").evaluate_all(
            "all => all.map(node => getComputedStyle(node))"
            ".map(style => [style.fontStyle, style.fontWeight, style.textDecorationLine, style.outlineStyle].join())"
        )
        assert len(set(styles)) == 5
        call, label = page.locator("#coloured .call"), "node => getComputedStyle(node, '::before').content"
        assert call.evaluate(label) == "none"
        page.get_by_label("Label each").check()
        assert call.get_attribute("data-label") == "call"
        assert call.evaluate(label) in ('"call"', "attr(data-label)")  # Firefox does not resolve attr()


# Hints and parser settings


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("harmony", "harmony (gpt-oss)"),
        ("gemma4", "gemma4 (Gemma 4)"),
        ("deepseek-v3", "deepseek-v3 (DeepSeek V3, R1)"),
    ],
)
def test_wrong_dialect_hint_switches_dialect(open_inspector, name, label):
    text = write_reply(tailrace.get_dialect(name), reasoning="Hm.", calls=[Call("tide_table", '{"port": "Oban"}')])
    with open_inspector() as page:
        paste_text(page, text)
        expect(page.locator("#hints")).to_contain_text(f"This looks like {label}.")
        expect(page.locator("#outcome")).to_have_class("doubt")
        expect(page.locator("#no-findings")).to_be_hidden()
        page.locator("#hints button").click()
        expect(page.locator("#outcome-text")).to_have_text(COMPLETE)
        expect(page.locator("#outcome")).to_have_class("good")
        expect(page.locator("#dialect option:checked")).to_have_text(label)


def test_unexpected_call_is_explained(open_inspector):
    cases = {
        TIDE_CALL.replace('"port"', '"harbour"'): "The call to tide_table lacks its required parameter port.",
        f"<think>Maybe {TIDE_CALL} or not.</think>No.": "because it is inside reasoning.",
        f"<think>So {TIDE_CALL}</think>": "The call to tide_table is inside reasoning.",
        TIDE_CALL.replace("tide_", "functions.tide_"): "functions.tide_table, which was read as tide_table.",
    }
    with open_inspector() as page:
        for text, sentence in cases.items():
            paste_text(page, text)
            expect(page.locator("#findings")).to_contain_text(sentence)
            expect(page.locator("#no-findings")).to_be_hidden()


def test_empty_tools_hint_adds_called_tool(open_inspector):
    with open_inspector() as page:
        set_tools(page, "")
        expect(page.locator("#hints")).to_contain_text("The model called tide_table, but no tools were offered.")
        page.locator("#hints button").click()
        expect(page.locator("#outcome-text")).to_have_text(COMPLETE)


def test_unmatched_reasoning_end_tag_hints_in_reasoning(open_inspector):
    with open_inspector() as page:
        paste_text(page, f"Maybe {TIDE_CALL} or not.</think>At noon.")
        expect(page.locator("#hints")).to_contain_text("the prompt probably opened it")
        page.locator("#hints button").click()
        assert get_highlighted_text(page, "content") == "At noon."
        expect(page.locator("#outcome-text")).to_have_text(NO_CALL)
        expect(page.locator("#options-summary")).to_have_text("Starts inside reasoning")


@pytest.mark.parametrize("end_description", ["the token limit", "an interruption"])
def test_paste_resets_options_set_by_truncated_generation(open_inspector, end_description):
    engine = ScriptedEngine("Ebb and flow") if end_description == "the token limit" else EndlessEngine(Step("Ebb", 1))
    with open_inspector(engine, template=OPEN_REASONING_TEMPLATE) as page:
        start_generation(page, max_tokens=3)
        expect(page.locator("#coloured .reasoning")).to_have_text("Ebb")
        if end_description == "an interruption":
            page.get_by_role("button", name="Stop").click()
        expect(page.locator("#options-summary")).to_have_text(
            f"Generation ended by {end_description}; Starts inside reasoning"
        )
        paste_text(page, "So." + TIDE_CALL.removesuffix("</tool_call>"))
        assert get_highlighted_text(page, "content") == "So."
        expect(page.locator("#outcome-text")).to_have_text(COMPLETE)
        expect(page.locator("#options-summary")).to_be_empty()


def test_user_set_option_persists_after_paste(open_inspector):
    with open_inspector() as page:
        page.locator("summary", has_text="Options").click()
        page.get_by_label("The prompt opened reasoning").check()
        paste_text(page, "Ebb")
        assert get_highlighted_text(page, "reasoning") == "Ebb"


def test_pasted_text_matches_parse_command_output(open_inspector, tmp_path, capsys):
    call = "<tool_call>\n<function=tide_table>\n<parameter=port>\nOban\nBay\n</parameter>\n</function>\n</tool_call>"
    texts = [
        '<tool_call>{"name": "tide_table", "arguments": {"port": "Oban"}}<|im_end|>\n',
        call.replace("\n", "\r\n"),
        call.replace("Oban", "Oban\r"),
    ]
    (tmp_path / "tools").write_text(json.dumps(TIDE_TOOL))
    with open_inspector() as page:
        for text in texts:
            (tmp_path / "text").write_bytes(text.encode())
            main(["parse", "--dialect", "hermes", "--tools", str(tmp_path / "tools"), str(tmp_path / "text")])
            [expected] = json.loads(capsys.readouterr().out)["calls"]
            paste_text(page, text)
            assert page.locator("#reply dd").all_text_contents() == [expected["arguments"]]
            expect(page.locator("#outcome-text")).to_have_text(COMPLETE)
        page.locator("#text").press("Control+Home")
        page.keyboard.type("Soo")
        page.keyboard.press("Backspace")
        assert get_highlighted_text(page, "content") == "So"
        expect(page.locator("#reply")).to_contain_text(r"Oban\r\nBay")  # an edit elsewhere keeps the CR


def test_undo_restores_replaced_text(open_inspector):
    with open_inspector(ScriptedEngine("Ebb")) as page:
        paste_text(page, "Mine")
        page.get_by_label("Dialect").select_option("mistral")
        start_generation(page)
        wait_for_generation(page)
        page.keyboard.press("Control+z")
        assert get_highlighted_text(page, "content") == "Mine"
        expect(page.get_by_label("Dialect")).to_have_value("mistral")
        for undo in (lambda: page.locator("#text").press("Control+z"), page.locator("#undo").click):
            page.locator("#sample").click()
            assert get_highlighted_text(page, "content") == "I'll look it up."
            undo()
            expect(page.locator("#text")).to_have_value("Mine")
        page.locator("#undo").click()
        expect(page.locator("#outcome-sample")).to_be_visible()
        expect(page.locator("#undo")).to_be_disabled()


@pytest.mark.parametrize(("calls", "tool"), [("whole", "tide_table"), ("live", "get_weather")])
def test_parser_buffered_text_is_streamed_and_kept_after_stop(open_inspector, calls, tool):
    buffered_text = f'<tool_call>\n{{"name": "{tool}", "arguments": {{"port": "Ob'
    with open_inspector(
        EndlessEngine(Step(buffered_text[:20], 1), Step(buffered_text[20:], 1)), defaults=Defaults(calls=calls)
    ) as page:
        start_generation(page)
        expect(page.locator("#text")).to_have_value(buffered_text)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#asking")).to_have_text("Stopped.")
        expect(page.locator("#text")).to_have_value(buffered_text)


def test_tools_are_accepted_in_any_format(open_inspector):
    search = {"type": "web_search"}
    request = {"model": "m", "messages": [], "tools": [search, {"type": "function", **TIDE_TOOL["function"]}]}
    with open_inspector(engine := ScriptedEngine(TIDE_CALL)) as page:
        for tools in ({"tools": [TIDE_TOOL]}, TIDE_TOOL, [search, TIDE_TOOL], request):
            set_tools(page, json.dumps(tools))
            expect(page.locator("#outcome-text")).to_have_text(COMPLETE)
        start_generation(page)
        wait_for_generation(page)
        assert "tide_table" in engine.prompts[0]


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_long_reply_autoscrolls_and_call_status_stays_visible(open_inspector, viewport):
    engine = ScriptedEngine(Script([*["Ebb and flow.\n" * 143] * 4, TIDE_CALL[:-20]], end="length", delay=0.02))
    with open_inspector(engine, viewport=viewport) as page:
        start_generation(page, max_tokens=8192)
        wait_for_generation(page)
        for textbox_selector in ("#text", "#coloured"):
            assert (
                page.locator(textbox_selector).evaluate("box => box.scrollHeight - box.scrollTop - box.clientHeight")
                < 2
            )
        for selector in ("#recent-title", "#go", "#events"):
            page.locator(selector).scroll_into_view_if_needed()
            expect(page.get_by_text("The call to tide_table was truncated.")).to_be_in_viewport(ratio=1)
        assert page.locator("#reply").bounding_box()["height"] < viewport["height"] / 2


@pytest.mark.parametrize(
    ("arguments", "in_order", "codes"),
    [
        ('{"\u0639\u062f\u0646": 1, "\u064a\u0648\u0645": 2}', "\u06391\u064a2", []),
        ('{"k": "x\u202eyz\u200bw"}', "xyzw", ["U+202E", "U+200B"]),
    ],
    ids=["Arabic", "invisible"],
)
def test_bidirectional_and_invisible_characters_are_shown_in_order(open_inspector, arguments, in_order, codes):
    with open_inspector() as page:
        paste_text(page, f'<tool_call>{{"name": "tide_table", "arguments":\n{arguments}}}</tool_call>')
        for locator in (page.locator("#reply dd"), page.locator("#coloured")):
            assert arguments in locator.text_content()
            left_edges = locator.evaluate(LEFT_EDGES_SCRIPT, list(in_order))
            assert left_edges == sorted(set(left_edges))
            badges = locator.locator(".unseen").all()
            assert [badge.get_attribute("data-code") for badge in badges] == codes
            assert all(badge.bounding_box()["width"] > 20 for badge in badges)
        expect(page.get_by_text("This box may reorder or hide")).to_be_visible()
        paste_text(page, "Plain\n\ttext, é and 潮.")
        expect(page.get_by_text("This box may reorder or hide")).to_be_hidden()


# Models


def create_served_model(name, dialect, *scripts):
    model = make_model(ScriptedEngine(*scripts), dialect=tailrace.get_dialect(dialect))
    return ServedModel.from_backend(RawBackend(replace(model, name=name)))


def test_restarted_server_shows_new_model(open_inspector):
    with open_inspector() as page:
        expect(page.locator("#model-name")).to_have_text("test")
        page.server.app = create_app(ModelRegistry([create_served_model("newer", "mistral")]))
        expect(page.locator("#model-name")).to_have_text("newer")
        expect(page.locator("#dialect option:checked")).to_have_text("mistral (served)")
        assert "[TOOL_CALLS]" in get_highlighted_text(page, "markup")


def test_selected_model_is_used_for_generation(open_inspector):
    models = [
        create_served_model("first", "hermes"),
        create_served_model("second", "mistral", '[TOOL_CALLS]tide_table[ARGS]{"port": "Wick"}'),
    ]
    with open_inspector(app=create_app(ModelRegistry(models))) as page:
        page.get_by_label("Model", exact=True).select_option("second")
        expect(page.locator("#dialect option:checked")).to_have_text("mistral (served)")
        start_generation(page)
        wait_for_generation(page)
        expect(page.locator("#reply dd")).to_have_text('{"port": "Wick"}')


# Records


def send_chat_request(page, **fields):
    return Client(f"{page.origin}/v1").send_request({"messages": HELLO, **fields}, headers={"x-api-key": "sesame"})


def trigger_poll(page):
    page.evaluate("window.dispatchEvent(new Event('focus'))")


def test_failed_requests_are_listed_and_opened(open_inspector, tmp_path):
    dialect = Dialect("learned", [Frame("<use={name}>", Json(), "</use>")], reasoning=[Span("<think>", "</think>")])
    truncated_script = Script(f'{HTML}</think><use=moon>{{"phase": "fu', end="length")
    engine, records = ScriptedEngine("Fine.</think>Noon.", truncated_script), RecordSettings(tmp_path / "records")
    options = {
        "access": AccessPolicy("sesame"),
        "records": records,
        "dialect": dialect,
        "template": OPEN_REASONING_TEMPLATE,
        "defaults": Defaults(calls="live"),
    }
    with open_inspector(engine, locked=True, **options) as page:
        send_chat_request(page)
        send_chat_request(page, tools=[{"type": "function", "function": {"name": "moon"}}], parallel_tool_calls=False)
        send_chat_request(page, messages=HTML)
        wait_until(lambda: len(list(records.path.glob("*.json"))) == 3)
        page.get_by_label("API key").click()
        page.keyboard.type("sesame\n")
        rejected_row, truncated_row, successful_row = (page.locator("#recent button").nth(index) for index in range(3))
        expect(rejected_row.locator(".mark")).to_have_text(["error 400"])
        expect(truncated_row.locator(".mark")).to_have_text(["cut call", "token limit"])
        expect(successful_row.locator(".mark")).to_have_count(0)

        rejected_row.click()
        expect(page.locator("#record-error")).to_contain_text("status 400: messages")
        expect(page.locator("#coloured")).to_be_hidden()

        truncated_row.click()
        expect(page.locator("#outcome-text")).to_have_text("The call to moon was truncated.")
        assert get_highlighted_text(page, "reasoning") == HTML
        expect(page.locator("#dialect option:checked")).to_have_text("learned (recorded)")
        expect(page.locator("#tools-summary")).to_have_text("moon")
        expect(page.locator("#options-summary")).to_contain_text("token limit; Only one call; Starts inside reasoning")
        expect(page.locator("#record-prompt")).to_contain_text("Hello<think>")
        expect(page.locator("main img, main b")).to_have_count(0)

        paste_text(page, "Ebb")
        expect(page.locator("#record")).to_be_hidden()
        expect(page.locator("#options-summary")).to_be_empty()


def test_new_record_is_listed_and_each_choice_opens(open_inspector, tmp_path):
    with open_inspector(ScriptedEngine("Ebb", "Flow"), records=RecordSettings(tmp_path)) as page:
        expect(page.locator("#no-records")).to_be_visible()
        send_chat_request(page, n=2)
        wait_until(lambda: list(tmp_path.glob("*.json")))
        trigger_poll(page)
        page.locator("#recent button").click()
        first = get_highlighted_text(page, "content")
        page.get_by_label("Choice", exact=True).select_option("1")
        assert {first, get_highlighted_text(page, "content")} == {"Ebb", "Flow"}


def test_record_file_opens_without_recording_and_invalid_file_is_rejected(open_inspector, tmp_path):
    with open_inspector() as page:
        expect(page.locator("#not-recording")).to_be_visible()
        (tmp_path / "other.json").write_text("{}")
        page.locator("#file").set_input_files(tmp_path / "other.json")
        expect(page.get_by_role("alert")).to_contain_text("This file is not a record")
        page.locator("#file").set_input_files(SAMPLE_PATH)
        expect(page.locator("#record-command")).to_have_text("tailrace replay ./version-1.json --test")
        expect(page.locator("#record-verdict")).to_contain_text("the same reply")
        expect(page.locator("#problem")).to_be_empty()
        assert "Oban" in get_highlighted_text(page, "call")


def test_open_record_exports_passing_test(open_inspector, download_directory):
    with open_inspector() as page:
        page.locator("#file").set_input_files(SAMPLE_PATH)
        assert "north pier" in get_highlighted_text(page, "call")
        assert "north pier" in save_test(page, download_directory)
