"""llama-server's own features, through `tailrace serve`."""

import json
import re
from base64 import b64encode

import pytest

from tests.cli.serve_process import run_server_process
from tests.contract.suite import QUESTION, WITH_TOOL
from tests.gguf_models import fetch_gguf_model
from tests.http_client import TIDE_TOOL, parametrize_stream, summarize_completion
from tests.upstream.llama_swap import MockLlamaSwap
from tests.upstream.programs import UpstreamProcess

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def upstream():
    with UpstreamProcess("llamacpp") as process:
        yield process


@pytest.fixture(scope="module")
def client(upstream):
    with run_server_process("--upstream", upstream.url) as (client, _):
        yield client


def test_sampling_extensions_reach_the_slot(client, upstream):
    fields = {"dry_multiplier": 0.5, "xtc_probability": 0.25, "mirostat": 2, "typical_p": 0.75, "repeat_last_n": 7}
    reply = client.create_completion(stream=False, max_tokens=2, extra_body=fields)
    (slot,) = json.loads(upstream.fetch_path("/slots")[1])
    assert {name: slot["params"][name] for name in fields} == fields
    assert "tailrace" not in reply.to_dict()


def test_ignore_eos_generates_until_the_token_limit(client):
    messages = [{"role": "user", "content": "Reply with only the word yes."}]
    replies = [
        client.create_completion(messages, stream=False, max_tokens=12, temperature=0, extra_body={"ignore_eos": value})
        for value in (False, True)
    ]
    assert [reply.choices[0].finish_reason for reply in replies] == ["stop", "length"]
    assert replies[1].usage.completion_tokens == 12


@pytest.mark.parametrize("max_tokens", [2, 40], ids=["length", "stop"])
def test_timings_are_returned(client, max_tokens):
    fields = {"max_tokens": max_tokens, "temperature": 0}
    for reply in (
        client.create_completion(stream=False, **fields),
        client.stream_chunks(stream_options={"include_usage": True}, **fields)[-1],
    ):
        assert reply.timings["predicted_n"] == reply.usage.completion_tokens
    assert client.stream_chunks(**fields)[-1].timings["predicted_per_second"] > 0


def test_props_equal_those_of_llama_server(client, upstream):
    status, body = client.send_request(None, path="/props", method="GET")
    assert (status, body.decode()) == upstream.fetch_path("/props")


@pytest.mark.parametrize("fragment", ["", "#granite"])
def test_call_through_llama_swap(upstream, fragment):
    with (
        MockLlamaSwap({"granite": upstream.url}, []) as swap,
        run_server_process("--upstream", swap.url + fragment) as (client, _),
    ):
        reply = client.sdk.chat.completions.create(model="granite", messages=QUESTION, max_tokens=60, **WITH_TOOL)
        assert (reply.model, summarize_completion(reply).calls) == ("granite", [("tide_table", '{"port": "Oban"}')])
        assert client.send_request(None, path="/props?model=granite", method="GET")[0] == 200


@pytest.fixture(scope="module", params=["upstream", "gguf"])
def constrained_client(request):
    if request.param == "upstream":
        yield request.getfixturevalue("client")
    else:
        with run_server_process(fetch_gguf_model(), "--context-length", "1024") as (client, _):
            yield client


@pytest.mark.parametrize(
    ("fields", "expected_pattern"),
    [
        ({"grammar": 'root ::= "tide " time\ntime ::= [0-2] [0-9] "h"'}, r"tide [0-2]\dh"),
        ({"structured_outputs": {"regex": r"\d{2}:\d{2}"}}, r"\d{2}:\d{2}"),
        ({"guided_choice": ["ebb tide", "flood tide"]}, "(ebb|flood) tide"),
        ({"regex": "[a-c]{3}", "dry_multiplier": 0.8, "xtc_probability": 0.5, "mirostat": 2}, "[a-c]{3}"),
    ],
)
def test_answer_matches_text_format(constrained_client, fields, expected_pattern):
    for stream in (False, True):
        reply = constrained_client.create_completion(stream=stream, max_tokens=20, extra_body=fields)
        assert re.fullmatch(expected_pattern, reply.choices[0].message.content)
        assert reply.choices[0].finish_reason == "stop"


@parametrize_stream
def test_legacy_function_loop(client, stream):
    fields = {"stream": stream, "functions": [TIDE_TOOL["function"]], "max_tokens": 60, "temperature": 0}
    (choice,) = client.create_completion(QUESTION, function_call={"name": "tide_table"}, **fields).choices
    call = choice.message.function_call
    assert (choice.finish_reason, json.loads(call.arguments)) == ("function_call", {"port": "Oban"})
    history = [
        {"role": "assistant", "function_call": {"name": call.name, "arguments": call.arguments}},
        {"role": "function", "name": call.name, "content": '{"high_tide": "06:10"}'},
    ]
    assert "6:10" in client.create_completion(QUESTION + history, **fields).choices[0].message.content


def test_model_reads_text_file(client):
    file = {"filename": "notes.txt", "file_data": b64encode(b"The berth number is 4721.").decode()}
    content = [{"type": "file", "file": file}, {"type": "text", "text": "What is the berth number?"}]
    reply = client.create_completion([{"role": "user", "content": content}], stream=False, max_tokens=20, temperature=0)
    assert "4721" in reply.choices[0].message.content
