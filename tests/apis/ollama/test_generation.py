"""`/api/chat` and `/api/generate`: what reaches the engine, and what the client receives."""

import json
from base64 import b64encode

import pytest

from tailrace import testing
from tailrace.apis.ollama.reader import OllamaChatRequest, read_chat_request
from tailrace.apis.serialization import decode_json
from tailrace.backends.raw.backend import RawBackend
from tailrace.backends.recovery.placeholder import TRUNCATION_ERROR
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tailrace.testing import Script, ScriptedEngine
from tests.apis.ollama.client import get_calls, get_notices, read_chunks, send_chat, send_json, send_request
from tests.apis.responses.conftest import TEMPLATE
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, Client, make_model, parametrize_stream


class JobRecordingEngine(ScriptedEngine):
    def generate(self, job):
        self.last_job = job
        return super().generate(job)


@pytest.fixture(scope="module")
def client():
    engine = JobRecordingEngine()
    with testing.serve(engine, chat_template=TEMPLATE, max_retries=2) as url:
        yield Client(url, engine)


def read_request(messages=HELLO, **fields):
    return read_chat_request(decode_json(json.dumps({"messages": messages, **fields}).encode(), OllamaChatRequest))


def build_call(name, id=None, **arguments):
    return {"id": id, "function": {"name": name, "arguments": arguments}}


@parametrize_stream
def test_chat_response_has_thinking_content_and_calls(client, stream):
    output = f"<think>Moon</think>Look\u2028ing.{TIDE_CALL}{TIDE_CALL.replace('Oban', 'Wick')}"
    client.engine.add(Script(list(output)))
    response = send_chat(client, stream=stream, model="scripted:latest", tools=[TIDE_TOOL])
    assert get_calls(response) == [("tide_table", {"port": "Oban"}), ("tide_table", {"port": "Wick"})]
    assert len({call["id"] for call in response["message"].pop("tool_calls")}) == 2
    assert response.pop("eval_count") >= len(output)
    assert response == {
        "model": "scripted:latest",
        "message": {"role": "assistant", "content": "Look\u2028ing.", "thinking": "Moon"},
        "done": True,
        "done_reason": "stop",
        "load_duration": 0,
        "prompt_eval_count": len(client.engine.prompts[-1]),
        "prompt_eval_cached_count": 0,
    }


def test_streams_by_default_with_one_chunk_per_delta(client):
    client.engine.add(Script(["High", " tide", " now"]))
    chunks = read_chunks(client, "/api/chat", {"messages": HELLO})
    assert [chunk["message"]["content"] for chunk in chunks] == ["High", " tide", " now", ""]
    assert chunks[-1]["total_duration"] >= chunks[-1]["eval_duration"] > 0


def test_keep_alive_is_an_empty_chunk():
    backend = RawBackend(make_model(ScriptedEngine(Script("Ebb", delay=0.2))))
    with serve_in_background(create_app(backend, keep_alive_seconds=0.02)) as url:
        chunks = read_chunks(Client(url), "/api/generate", {"prompt": "Tide?"})
    assert (chunks[0]["response"], chunks[0]["done"]) == ("", False)
    assert "".join(chunk["response"] for chunk in chunks) == "Ebb"


def test_engine_failure_ends_stream_with_error_line(client):
    client.engine.add(Script(["High"], end="error"), Script(["High"], end="error"))
    *chunks, last = read_chunks(client, "/api/chat", {"messages": HELLO})
    assert not any(chunk["done"] for chunk in chunks)
    assert send_json(client, "/api/chat", {"messages": HELLO, "stream": False}) == (500, last)


@parametrize_stream
def test_invalid_call_is_retried(client, stream):
    client.engine.add(TIDE_CALL.replace("port", "town"), TIDE_CALL)
    assert get_calls(send_chat(client, stream=stream, tools=[TIDE_TOOL])) == [("tide_table", {"port": "Oban"})]


@parametrize_stream
def test_truncated_call_becomes_placeholder_even_in_live_mode(client, stream):
    client.engine.add(Script(TIDE_CALL[: TIDE_CALL.index("an")], end="length"))
    response = send_chat(client, stream=stream, tools=[TIDE_TOOL], headers={"Tailrace-Calls": "live"})
    assert get_calls(response) == [("tide_table", {"tailrace_error": TRUNCATION_ERROR})]
    assert response["done_reason"] == "length"


@pytest.mark.parametrize(
    ("second_result", "first_result"),
    [({"tool_name": "wind"}, {"tool_name": "tide"}), ({"tool_name": "wind"}, {}), ({"tool_call_id": "b"}, {})],
)
def test_results_are_matched_to_calls_by_id_or_name(client, second_result, first_result):
    client.engine.add("Ebb")
    history = [
        *HELLO,
        {"role": "Assistant", "thinking": "Moon", "tool_calls": [build_call("tide"), build_call("wind", "b")]},
        {"role": "tool", "content": "gale", **second_result},
        {"role": "tool", "content": "06:10", **first_result},
    ]
    send_chat(client, history, tools=[TIDE_TOOL])
    assert "assistant: (Moon) tide{} wind{};\ntool: 06:10;\ntool: gale;" in client.engine.prompts[-1]


def test_final_assistant_message_is_continued(client):
    client.engine.add(" is at noon.")
    response = send_chat(client, [*HELLO, {"role": "assistant", "content": "High tide"}])
    assert client.engine.prompts[-1].endswith("assistant: High tide")
    assert response["message"]["content"].strip() == "is at noon."


@pytest.mark.parametrize(
    ("think", "enabled", "effort"),
    [(None, None, None), (True, True, None), (False, False, None), ("high", True, "high"), ("", None, None)],
)
def test_think_sets_reasoning(think, enabled, effort):
    settings = read_request(think=think).conversation.thinking
    assert (settings.enabled, settings.effort) == (enabled, effort)


@pytest.mark.parametrize(
    ("value", "expected"), [("json", {"type": "object"}), ({"type": "array"}, {"type": "array"}), ("", None)]
)
def test_format_sets_answer_schema(value, expected):
    assert read_request(format=value).answer_schema == expected


def test_tool_schemas_of_official_clients_are_normalized():
    union = {"type": "object", "properties": {"port": {"type": "string, integer"}}}
    schemas = [{"type": "", "properties": None}, union]
    tools = [{"function": {"name": f"tool{index}", "parameters": schema}} for index, schema in enumerate(schemas)]
    assert [tool["function"]["parameters"] for tool in read_request(tools=tools).conversation.tools] == [
        {"type": "object"},
        {"type": "object", "properties": {"port": {"type": ["integer", "string"]}}},
    ]


def test_images_precede_text_and_get_a_media_type():
    jpeg, png = b64encode(b"\xff\xd8\xff\xe0").decode(), b64encode(b"\x89PNG\r\n").decode()
    (message,) = read_request([{"role": "user", "content": "Which?", "images": [jpeg, png]}]).conversation.messages
    first, second, text = message.get_parts()
    assert (first.url, second.url, text) == (f"data:image/jpeg;base64,{jpeg}", f"data:image/png;base64,{png}", "Which?")
    assert second.path == "messages[0].images[1]"


def test_options_are_applied_or_reported(client):
    client.engine.add("High tide. Low tide.")
    options = {"temperature": 0, "top_k": 40.0, "repeat_penalty": 1.1, "seed": -1, "num_predict": 15, "stop": [" Low"]}
    response = send_chat(client, options=options | {"num_ctx": 8192, "mirostat": None}, keep_alive="5m")
    job = client.engine.last_job
    assert (job.sampling.temperature, job.sampling.top_k, job.sampling.repetition_penalty) == (0, 40, 1.1)
    assert (job.sampling.seed, job.max_tokens, response["message"]["content"]) == (None, 15, "High tide.")
    assert get_notices(response) == [("not_applied", "keep_alive"), ("not_applied", "options.num_ctx")]


def test_regex_constraint_reaches_the_request():
    assert read_request(guided_regex="ebb|flood").answer_text is not None


@pytest.mark.parametrize("num_predict", [-2, -1, 0])
def test_non_positive_num_predict_is_no_limit(num_predict):
    assert read_request(options={"num_predict": num_predict}).max_tokens is None


@parametrize_stream
def test_logprobs_cover_each_token_once(client, stream):
    client.engine.add(Script(list("Ebb")))
    entries = send_chat(client, stream=stream, logprobs=True, top_logprobs=1)["logprobs"]
    assert "".join(entry["token"] for entry in entries) == "Ebb"
    assert len(entries[0]["top_logprobs"]) == 1


@parametrize_stream
def test_generate_renders_system_and_prompt(client, stream):
    client.engine.add(Script(list("<think>Moon</think>Ebb")))
    body = {"prompt": "Tide?", "system": "Be brief.", "suffix": "", "template": "", "options": None}
    response = send_request(client, "/api/generate", body, stream=stream)
    assert (response["thinking"], response["response"], response["done_reason"]) == ("Moon", "Ebb", "stop")
    assert client.engine.prompts[-1].startswith("system: Be brief.;\nuser: Tide?;")


@parametrize_stream
def test_raw_generate_is_neither_rendered_nor_parsed(client, stream):
    client.engine.add("<think>Moon</think>Ebb")
    response = send_request(client, "/api/generate", {"prompt": "Tide?", "raw": True}, stream=stream)
    assert (client.engine.prompts[-1], response["response"]) == ("Tide?", "<think>Moon</think>Ebb")


@pytest.mark.parametrize("path", ["/api/chat", "/api/generate"])
def test_request_without_input_only_loads_the_model(client, path):
    prompt_count = len(client.engine.prompts)
    status, response = send_json(client, path, {"model": "scripted"})
    assert (status, response["done"], response["done_reason"]) == (200, True, "load")
    assert len(client.engine.prompts) == prompt_count


@pytest.mark.parametrize(
    ("path", "fields", "expected_prefix"),
    [
        ("chat", {"format": "yaml"}, "format: "),
        ("chat", {"options": {"temperature": "hot"}}, "options.temperature: "),
        ("chat", {"options": dict.fromkeys(map(str, range(300)), 1)}, "options: "),
        ("chat", {"top_logprobs": 2}, "top_logprobs: "),
        ("chat", {"think": 3}, "think: "),
        ("chat", {"messages": [{"role": "critic"}]}, "messages[0].role: "),
        ("chat", {"messages": [{"role": "user", "content": "?", "images": ["AAAA"]}]}, "messages[0].images[0]"),
        ("generate", {"suffix": "}"}, "suffix: "),
        ("generate", {"template": "{{ .Prompt }}"}, "template: "),
        ("generate", {"context": [1]}, "context: "),
        ("generate", {"raw": True, "system": "Be brief."}, "system: "),
        ("generate", {"raw": True, "format": "json"}, "format: "),
    ],
)
def test_rejected_field_is_named(client, path, fields, expected_prefix):
    status, response = send_json(client, f"/api/{path}", {"messages": HELLO, "prompt": "Tide?"} | fields)
    assert status == 400
    assert response["error"].startswith(expected_prefix)
