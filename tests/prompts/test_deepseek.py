"""Compares the bundled DeepSeek templates with the corpus's Jinja ports of DeepSeek's encoder."""

import json
import re

import pytest

from tailrace.models.resolvers.huggingface import load_bundled_template
from tailrace.templates.probes import PROBE_TOOLS, build_probe_messages
from tailrace.templates.template import render_formatted_messages
from tests.corpus import needs_corpus
from tests.corpus_templates import load_corpus_template

PORTS = {"deepseek_v32": "deepseek-ai-DeepSeek-V3.2", "deepseek_v4": "deepseek-ai-DeepSeek-V4"}
SCRIPTS = [
    "user",
    "system user thought+text user user",
    "system user thought+text+call+call result result thought+call result",
    "user thought+call result thought+text user",
    "user call result user",
]


@needs_corpus
@pytest.mark.parametrize("architecture", PORTS)
@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("tools", [None, PROBE_TOOLS], ids=["no tools", "tools"])
def test_bundled_template_matches_port_except_instructions(architecture, script, thinking, tools):
    messages = build_probe_messages(script)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] |= {"rows": [{"é": None}], "exact": True, "text": 'a\n"b"'}
    actual, port = (
        render_formatted_messages(template, messages, tools, add_generation_prompt=True, thinking=thinking)
        for template in (load_bundled_template(architecture), load_corpus_template(PORTS[architecture]))
    )
    port = re.sub("<think></think>$", "</think>", port)  # the V3.2 port's generation prompt differs from its history
    instructions = re.compile("## Tools\n\n.*?(?=<｜User｜>)", re.DOTALL)
    assert instructions.sub("", actual) == instructions.sub("", port)
    if tools:
        tags = re.compile(r"</?｜DSML｜\w+|</?functions>|^#.*", re.MULTILINE)
        assert set(tags.findall(actual)) == set(tags.findall(port))
        assert f"\n{json.dumps(PROBE_TOOLS[0]['function'])}\n" in instructions.search(actual)[0]


def test_v4_tool_loop_rendering():
    text = render_formatted_messages(
        load_bundled_template("deepseek_v4"),
        build_probe_messages("user thought+call result"),
        add_generation_prompt=True,
        thinking=True,
    )
    assert text == (
        "<｜begin▁of▁sentence｜><｜User｜>probeuser0<｜Assistant｜><think>probethought1</think>\n\n"
        '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="look_up">\n'
        '<｜DSML｜parameter name="word" string="true">probevalue0</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls><｜end▁of▁sentence｜>"
        "<｜User｜><tool_result>proberesult2</tool_result><｜Assistant｜><think>"
    )
