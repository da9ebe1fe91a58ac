import pytest
from openai import OpenAI

from tailrace.engines.protocol import Job
from tailrace.engines.scripted import Script, ScriptedEngine
from tailrace.errors import EngineError
from tailrace.prompts.prompt import Prompt
from tailrace.testing import serve

pytestmark = pytest.mark.anyio


async def run_script(engine, prompt="Hello"):
    async with engine.generate(Job(Prompt(prompt), max_tokens=6, end_tokens=("</s>",))) as steps:
        return [step.end or step.text async for step in steps]


@pytest.mark.parametrize(
    ("script", "steps"),
    [
        ("", ["stop"]),
        ("ebb", ["ebb", "stop"]),
        (Script(["e", "bb"], end="length"), ["e", "bb", "length"]),
        (Script(["ebb", "ing"]), ["ebb", "ing", "stop"]),
        (Script(["ebb ", "flow"], end="error"), ["ebb ", "fl", "length"]),
        (Script(["ebb</", "s>flow"]), ["ebb", "stop"]),
    ],
)
async def test_script_stops_at_its_end_max_tokens_or_end_token(script, steps):
    assert await run_script(ScriptedEngine(script)) == steps


async def test_scripts_run_in_order_and_prompts_are_recorded():
    engine = ScriptedEngine("one")
    engine.add("two")
    assert [await run_script(engine, "a"), await run_script(engine, "b")] == [["one", "stop"], ["two", "stop"]]
    with pytest.raises(EngineError, match="no script left for request 3"):
        await run_script(engine, "c")
    assert engine.prompts == ["a", "b", "c"]


def test_invalid_script_raises_on_construction():
    with pytest.raises(ValueError, match="'stop', 'length' or 'error'"):
        Script("ebb", end="cut")
    with pytest.raises(TypeError, match="a string or a list of strings"):
        ScriptedEngine({"content": "ebb"})


def test_script_ignores_response_format():
    with serve(ScriptedEngine("Not JSON.")) as url, OpenAI(base_url=url, api_key="none") as client:
        messages = [{"role": "user", "content": "Hello"}]
        reply = client.chat.completions.create(model="any", messages=messages, response_format={"type": "json_object"})
    assert reply.choices[0].message.content == "Not JSON."
