"""Requests from public bug reports, sent to a server that has the model's real template."""

import json
from pathlib import Path

import httpx2
import pytest

from tailrace.testing import ScriptedEngine, serve
from tests.corpus import CORPUS, needs_corpus

LINES = (Path(__file__).parents[1] / "cases/prompts/reported.jsonl").read_text(encoding="utf-8").splitlines()
CASES = {case["id"]: case for case in map(json.loads, LINES)}

pytestmark = needs_corpus


def get_prompt(case, body):
    template = (CORPUS / "templates" / case["template"]).read_text(encoding="utf-8")
    engine = ScriptedEngine(case["script"])
    with serve(engine, case["dialect"], chat_template=template) as url:
        reply = httpx2.post(url.anthropic + case["route"], json=body, timeout=60)
    assert reply.status_code == 200, reply.text
    return engine.prompts[-1]


@pytest.mark.parametrize("name", CASES)
def test_prompt_contains_full_request(name):
    case = CASES[name]
    prompt = get_prompt(case, case["body"])
    assert case["check"].keys() <= {"prompt_has", "prompt_lacks"}
    assert [text for text in case["check"].get("prompt_has", ()) if text not in prompt] == []
    assert [text for text in case["check"].get("prompt_lacks", ()) if text in prompt] == []


@pytest.mark.parametrize("name", ["tool-image-as-user-turn/qwen", "tool-image-as-user-turn/glm"])
def test_tool_image_in_user_message_preserves_reasoning(name):
    case = CASES[name]
    user, turn, *rest = case["body"]["messages"]
    prompt = get_prompt(case, {**case["body"], "messages": [user, {**turn, "reasoning_content": "Count them."}, *rest]})
    assert prompt.index("Count them.") < prompt.index("six boats") < prompt.index("[image omitted]")
