"""Every insertion, move or omission in a conversation produces a notice."""

import pytest

from tests.prompts.samples import (
    build_template_source,
    make_assistant_message,
    make_call,
    make_system_message,
    make_tool,
    make_tool_result,
    make_user_message,
    reject_if,
    render_prompt,
)

ROME, OSLO = make_call("a", "Rome"), make_call("b", "Oslo")
TOOL_LOOP = make_user_message("Q"), make_assistant_message("", ROME), make_tool_result("a", "1")
PREVIOUS_ROLE = "not loop.first and messages[loop.index0 - 1].role"


@pytest.mark.parametrize(
    ("template", "messages", "name", "expected_text"),
    [
        ({}, [*TOOL_LOOP[:2], make_user_message("R")], "missing_result", "This call was not run."),
        ({}, [*TOOL_LOOP[:2], make_tool_result("z", "1")], "result_reassigned", "<tool a>1"),
        ({}, [make_user_message("Q"), make_tool_result("a", "1")], "stray_result", "Tool result:\n1"),
        (
            {},
            [
                make_user_message("Q"),
                make_assistant_message("", ROME, OSLO),
                make_tool_result("b", "2"),
                make_tool_result("a", "1"),
            ],
            "results_moved",
            "1<tool b>2",
        ),
        (
            {"check": reject_if(f"m.role == 'user' and {PREVIOUS_ROLE} == 'tool'")},
            [*TOOL_LOOP, make_user_message("R")],
            "answer_added",
            "OK.",
        ),
        (
            {"check": reject_if("loop.first and m.role == 'assistant'")},
            [make_assistant_message("A"), make_user_message("Q")],
            "user_turn_added",
            "Continue.",
        ),
        (
            {"check": reject_if(f"m.role == 'user' and {PREVIOUS_ROLE} == 'user'")},
            [make_user_message("Q"), make_user_message("R")],
            "messages_merged",
            "Q\n\nR",
        ),
        (
            {"check": reject_if("m.role == 'system'")},
            [make_system_message("S"), make_user_message("Q")],
            "system_as_user",
            "<user>S",
        ),
        (
            {"check": reject_if("(m.tool_calls or []) | length > 1")},
            [
                make_user_message("Q"),
                make_assistant_message("", ROME, OSLO),
                make_tool_result("a", "1"),
                make_tool_result("b", "2"),
            ],
            "calls_split",
            "1<assistant>(b",
        ),
        ({"tools": ""}, [make_user_message("Q")], "tools_described", "You can call these tools"),
    ],
)
def test_each_repair_produces_notice(template, messages, name, expected_text):
    prompt = render_prompt(build_template_source(**template), *messages, tools=(make_tool(),))
    assert expected_text in prompt.text
    assert ("history_repaired", name) in [(notice.kind, notice.raw) for notice in prompt.notices]


@pytest.mark.parametrize(("call_id", "result_id"), [("", "a"), ("a", "")])
def test_results_without_ids_match_calls_by_order(call_id, result_id):
    prompt = render_prompt(
        build_template_source(),
        make_user_message("Q"),
        make_assistant_message("", make_call(call_id, "Rome")),
        make_tool_result(result_id, "1"),
    )
    assert "history_repaired" not in [notice.kind for notice in prompt.notices]


def test_valid_history_has_no_notices():
    assert (
        render_prompt(
            build_template_source(),
            make_system_message("S"),
            *TOOL_LOOP,
            make_assistant_message("A"),
            make_user_message("R"),
        ).notices
        == []
    )
