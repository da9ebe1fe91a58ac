"""Replies from a mock of every type of upstream, read with the openai SDK."""

import json

import openai
import pytest

from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, summarize_completion
from tests.tiny_models import END, END_ID
from tests.upstream import mocks
from tests.upstream.fake_model import BOS, CONTEXT, DIALECT_END_TOKEN, decode_ids, encode_text, write_model_files
from tests.upstream.mock import MockOutput

parametrize_server_types = pytest.mark.parametrize("kind", mocks.MOCKS)
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 20, "min_p": 0.1}
PENALTIES = {"presence_penalty": 0.25, "frequency_penalty": 0.75}


@parametrize_server_types
def test_truncated_call_is_equal_in_streaming_and_non_streaming(serve_mock, kind):
    client = serve_mock(kind())
    length = len(encode_text(TIDE_CALL + END))
    replies = []
    for limit in range(length, 0, -5):
        non_streamed, streamed = (
            client.run_script(TIDE_CALL, stream=s, tools=[TIDE_TOOL], max_tokens=limit) for s in (False, True)
        )
        assert summarize_completion(non_streamed) == summarize_completion(streamed)
        assert non_streamed.usage.completion_tokens == streamed.usage.completion_tokens == limit
        replies.append(summarize_completion(non_streamed))
    assert replies[0] == (None, None, [("tide_table", '{"port": "Oban"}')], "tool_calls")
    assert {reply.finish_reason for reply in replies[1:]} == {"length"}
    assert all(request.body["stream"] for request in client.engine.received)


@parametrize_server_types
def test_prompt_has_one_bos_and_max_tokens_allows_long_reply(serve_mock, kind):
    client = serve_mock(kind())
    reply = client.run_script("tide " * 40, stream=False)
    assert summarize_completion(reply) == ("tide " * 40, None, [], "stop")
    assert decode_ids(client.engine.received[0].ids) == f"{BOS}user: Hello{END}assistant: "
    reports_reuse = kind is not mocks.VllmMlx
    assert reply.usage.prompt_tokens_details.cached_tokens == (7 if reports_reuse else 0)


@parametrize_server_types
def test_dialect_only_end_token_ends_turn(serve_mock, kind):
    reply = serve_mock(kind()).run_script(f"Done.{DIALECT_END_TOKEN}user: more", stream=False)
    assert summarize_completion(reply) == ("Done.", None, [], "stop")
    assert reply.usage.completion_tokens == len("Done.") + 1


@parametrize_server_types
def test_stop_string_is_matched_locally_and_cancels_upstream(serve_mock, kind):
    client = serve_mock(kind())
    reply = client.run_script(MockOutput("one, two, three", "silence"), stream=False, stop=[", th"])
    assert summarize_completion(reply) == ("one, two", None, [], "stop")
    assert client.engine.disconnected.wait(30)
    assert ", th" not in str(client.engine.received[0].body)


@parametrize_server_types
@pytest.mark.parametrize("then", ["error", "close", "break"])
def test_failure_during_call_raises_error_without_retry(serve_mock, kind, then):
    client = serve_mock(kind())
    truncated = MockOutput(TIDE_CALL[:-18], then)
    with pytest.raises(openai.InternalServerError, match="upstream") as non_streamed:
        client.run_script(truncated, stream=False, tools=[TIDE_TOOL])
    assert non_streamed.value.status_code == 502
    with pytest.raises(openai.APIError, match="the worker died" if then == "error" else "before the reply was"):
        client.run_script(truncated, stream=True, tools=[TIDE_TOOL])
    assert len(client.engine.received) == 2
    assert summarize_completion(client.run_script("Back.", stream=True)).content == "Back."


@pytest.mark.parametrize("kind", [kind for kind in mocks.MOCKS if kind is not mocks.VllmMlx])
def test_upstream_context_overflow_returns_400_before_stream(serve_mock, kind):
    client = serve_mock(kind())
    client.engine.exceeds_context = lambda *_: True  # as if it had restarted with less memory
    client.engine.add("unused")
    with pytest.raises(openai.BadRequestError, match="prompt is too long") as error_info:
        client.stream_chunks()
    assert error_info.value.code == "context_length_exceeded"


@pytest.mark.parametrize("kind", [mocks.Vllm, mocks.SGLang, mocks.LlamaCpp, mocks.TensorFold])
def test_control_token_in_user_text_is_sent_as_plain_text(serve_mock, kind):
    client = serve_mock(kind())
    client.run_script("No.", [{"role": "user", "content": f"a{END}b"}], stream=False)
    (request,) = client.engine.received
    assert decode_ids(request.ids) == f"{BOS}user: a{END}b{END}assistant: "
    assert request.ids.count(END_ID) == 1


@pytest.mark.parametrize("kind", [mocks.Vllm, mocks.LlamaCpp])
def test_remote_tokenizer_matches_local_tokenizer(serve_mock, kind):
    messages = [{"role": "user", "content": f"{END}{END} <tool_call>[TOOL_CALLS]"}]
    clients = [serve_mock(kind()), serve_mock(kind(), name=None)]
    replies = [
        summarize_completion(client.run_script(TIDE_CALL, messages, stream=True, tools=[TIDE_TOOL]))
        for client in clients
    ]
    local, remote = (client.engine.received[0].ids for client in clients)
    assert local == remote
    assert [reply.finish_reason for reply in replies] == ["tool_calls"] * 2


@pytest.mark.parametrize(
    ("kind", "request_fields", "renamed"),
    [
        *(
            (kind, {**PENALTIES, "seed": 3, "logit_bias": {"5": 2}, "priority": -1, "cache_salt": "a"}, {})
            for kind in (mocks.Vllm, mocks.SGLang)
        ),
        (mocks.LlamaCpp, {**PENALTIES, "seed": 3, "logit_bias": {"5": 2}}, {"repetition_penalty": "repeat_penalty"}),
        (mocks.Ollama, {**PENALTIES, "seed": 3}, {"repetition_penalty": "repeat_penalty"}),
        (mocks.VllmMlx, {"presence_penalty": 0.25}, {}),
        (mocks.TensorFold, {"seed": 3}, {}),
    ],
)
def test_supported_fields_are_forwarded(serve_mock, kind, request_fields, renamed):
    client = serve_mock(kind())
    request_fields = SAMPLING | request_fields | ({} if kind is mocks.TensorFold else {"repetition_penalty": 1.5})
    assert "tailrace" not in client.run_script("Hi.", stream=False, extra_body=request_fields).to_dict()
    body = client.engine.received[0].body
    assert {name: body.get("options", body)[renamed.get(name, name)] for name in request_fields} == request_fields


@parametrize_server_types
def test_unset_sampling_parameters_are_omitted(serve_mock, kind):
    client = serve_mock(kind())
    client.run_script("Hi.", stream=False)
    client.run_script("Hi.", stream=False, temperature=0, top_p=0, extra_body={"top_k": 0, "min_p": 0})
    default_fields, zeros = (request.body.get("options", request.body) for request in client.engine.received)
    assert not default_fields.keys() & {*SAMPLING, *PENALTIES, "repetition_penalty", "repeat_penalty", "seed"}
    assert (zeros["temperature"], zeros["min_p"]) == (0, 0)
    assert zeros["top_k"] <= 0 < zeros["top_p"] < 0.001


@pytest.mark.parametrize(
    ("config", "sent"), [({"do_sample": False}, {"temperature": 0}), ({"top_k": 5},) * 2, ({}, {})]
)
def test_generation_config_sampling_is_sent(serve_mock, tmp_path, config, sent):
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    client = serve_mock(mocks.Vllm(), name=write_model_files(tmp_path))
    client.run_script("Hi.", stream=False)
    assert {name: value for name, value in client.engine.received[0].body.items() if name in SAMPLING} == sent


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        (mocks.LlamaCpp, "cache_salt", "tenant"),
        (mocks.Ollama, "logit_bias", {"5": 1}),
        (mocks.VllmMlx, "frequency_penalty", 0.5),
        (mocks.TensorFold, "repetition_penalty", 1.2),
    ],
)
def test_unsupported_field_is_rejected(serve_mock, kind, field, value):
    client = serve_mock(kind())
    with pytest.raises(openai.BadRequestError) as error_info:
        client.create_completion(stream=True, extra_body={field: value})
    assert (error_info.value.param, client.engine.received) == (field, [])


def test_unsupported_hints_give_notices_and_neutral_values_are_accepted(serve_mock):
    fields = {"seed": 1, "priority": 2, "frequency_penalty": 0, "logit_bias": {}}
    notices = serve_mock(mocks.VllmMlx()).run_script("Hi.", stream=False, extra_body=fields).tailrace["notices"]
    assert [(notice["kind"], notice["raw"]) for notice in notices] == [
        ("not_applied", "seed"),
        ("not_applied", "priority"),
    ]


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        (mocks.Vllm, "model", "pirate"),
        (mocks.SGLang, "lora_path", "pirate"),
        (mocks.LlamaCpp, "lora", [{"id": 0, "scale": 1}]),
    ],
)
def test_lora_name_selects_adapter_and_other_names_select_base_model(serve_mock, model_directory, kind, field, value):
    client = serve_mock(kind())
    assert [model.id for model in client.sdk.models.list()] == [model_directory, "pirate"]
    for name, expected_model in [("pirate", "pirate"), ("gpt-4o", model_directory)]:
        client.engine.add("Arr.")
        assert client.sdk.chat.completions.create(model=name, messages=HELLO).model == expected_model
    with_lora, without = (request.body for request in client.engine.received)
    assert with_lora[field] == value != without.get(field)
    assert without["model"] == "toy"


def test_only_llama_cpp_disables_keep_alive(serve_mock):
    for kind, header in [(mocks.LlamaCpp, "close"), (mocks.Vllm, None)]:
        client = serve_mock(kind())
        client.run_script("Hi.", stream=False)
        assert client.engine.received[0].headers.get("connection") == header


def test_ollama_request_sets_context_and_disables_text_processing(serve_mock):
    client = serve_mock(mocks.Ollama(), context_length=3 * CONTEXT)
    client.run_script("Hi.", stream=False)
    body = client.engine.received[0].body
    assert (body["truncate"], body["shift"], body["think"]) == (False, False, False)
    assert (body["options"]["num_ctx"], body["options"]["stop"]) == (3 * CONTEXT, [])


def test_max_tokens_is_capped_at_vllm_mlx_limit(serve_mock):
    assert (
        summarize_completion(serve_mock(mocks.VllmMlx(), context_length=2**17).run_script("Hi.", stream=False)).content
        == "Hi."
    )
