"""The request and model output in docs/getting-started.md produce the responses that the page shows."""

import json
import re
from pathlib import Path

from openai import OpenAI

from tailrace.testing import ScriptedEngine, serve

PAGE = (Path(__file__).parents[1] / "docs/getting-started.md").read_text(encoding="utf-8")
(REQUEST,) = map(json.loads, re.findall(r"-d '(.*?)'", PAGE, re.DOTALL))
OUTPUT, COMPLETE_REPLY, TRUNCATED_REPLY = re.findall(r"```text\n(.*?)\n```", PAGE, re.DOTALL)


def find_missing_lines(documented_reply, **overrides):
    server = serve(ScriptedEngine(OUTPUT), calls="whole", max_retries=2)  # the defaults of `tailrace serve`
    with server as url, OpenAI(base_url=url, api_key="none") as client:
        reply = client.chat.completions.with_raw_response.create(model="any", **REQUEST | overrides).text
    return [line for line in documented_reply.splitlines() if line not in reply]


def test_complete_call_matches_documentation():
    assert find_missing_lines(COMPLETE_REPLY) == []


def test_truncated_call_matches_documentation():
    assert find_missing_lines(TRUNCATED_REPLY, max_tokens=OUTPUT.index(" Aires")) == []  # one token per character
