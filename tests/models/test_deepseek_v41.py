"""The bundled chat template for DeepSeek V4.1, which ships without one."""

import re
import runpy
import subprocess

import pytest

from tailrace.dialect_detection.resolver import resolve_dialect
from tailrace.models.resolvers.huggingface import load_bundled_template
from tailrace.templates.probes import PROBE_TOOLS, build_probe_messages
from tailrace.templates.template import render_formatted_messages
from tests.upstream import programs

SCRIPTS = [
    "user",
    "system user thought+text user user",
    "system user thought+text+call+call result result thought+call result",
    "user thought+call result thought+text system user",
]


def render_script(script, tools=None, **variables):
    template = load_bundled_template("deepseek_v41")
    return render_formatted_messages(
        template, build_probe_messages(script), tools, add_generation_prompt=True, **variables
    )


def test_tool_loop_is_rendered():
    assert resolve_dialect(load_bundled_template("deepseek_v41"), None).dialect.name == "deepseek-dsml"
    assert render_script("user thought+call result", thinking=False) == (
        "<｜begin▁of▁sentence｜><｜User｜>probeuser0<｜Assistant｜></think>\n\n"
        '<｜DSML｜ calls>\n<｜DSML｜ invoke name="look_up">\n'
        '<｜DSML｜ parameter name="word" string="true">probevalue0</｜DSML｜ parameter>\n'
        "</｜DSML｜ invoke>\n</｜DSML｜ calls><｜end▁of▁sentence｜>"
        "<｜User｜><tool_result>proberesult2</tool_result><｜Assistant｜></think>"
    )


@pytest.fixture(scope="module")
def vllm_encoder():
    subprocess.run([programs.SCRIPTS / "upstreams/vllm.sh", "install"], check=True)
    (encoder,) = programs.SCRIPTS.parent.glob(".tools/vllm/lib/*/*/vllm/tokenizers/deepseek_v41_encoding.py")
    return runpy.run_path(str(encoder))["encode_messages"]


@pytest.mark.heavy
@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("effort", [None, "low", "high", "max", 30])
@pytest.mark.parametrize("tools", [None, PROBE_TOOLS], ids=["no tools", "tools"])
def test_only_tool_instructions_differ_from_vllm_encoder(vllm_encoder, script, effort, tools):
    messages = build_probe_messages(script)
    if tools:
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
        messages[0]["tools"] = tools
    expected = vllm_encoder(messages, "thinking" if effort else "chat", reasoning_effort=effort)
    actual = render_script(script, tools, thinking=bool(effort), reasoning_effort=effort)
    instructions = re.compile("(?<=## Tools\n\n).*?(?=<｜User｜>)", re.DOTALL)
    assert instructions.sub("", actual) == instructions.sub("", expected)
