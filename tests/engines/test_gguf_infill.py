"""`/infill` on a GGUF file: its prompt, its response format, its scheduling and its limits."""

import json
import sys

import pytest

from tailrace.backends.loader import load_model_registry
from tailrace.models.config import InProcessRuntime, ModelSource
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tests.http_client import Client
from tests.memory_cap import run_capped_server
from tests.server.harness import send_request
from tests.tiny_gguf import VOCABULARY, write_tiny_gguf

pytest.importorskip("xllamacpp")

FIM_TOKENS = {"pre": "<|im_end|>", "suf": "<tool_call>", "mid": "</tool_call>", "rep": "[TOOL_CALLS]", "sep": "<unk>"}
FORCE_A = {VOCABULARY.index("a"): 100}
INFILL = {"input_prefix": "ab", "input_suffix": "c", "n_predict": 3, "logit_bias": FORCE_A}


def write_infill_model(directory, parts=tuple(FIM_TOKENS)):
    metadata = {f"tokenizer.ggml.fim_{part}_token_id": VOCABULARY.index(FIM_TOKENS[part]) for part in parts}
    return write_tiny_gguf(directory / "tiny.gguf", uint32_metadata=metadata)


@pytest.fixture(scope="module", params=[tuple(FIM_TOKENS), ("pre", "suf", "mid")], ids=["repository", "single-file"])
def client(tmp_path_factory, request):
    path = write_infill_model(tmp_path_factory.mktemp("infill"), request.param)
    registry = load_model_registry(
        [ModelSource(str(path), InProcessRuntime(), context_length=2**15, served_name="coder")]
    )
    with serve_in_background(create_app(registry)) as url:
        yield Client(f"{url}/v1", registry.models[0].loaded_backend.model.engine)


def post_infill(client, **fields):
    status, _, body = send_request(client, INFILL | fields, path="/infill")
    return status, body


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"prompt": "b", "input_extra": [{"filename": "x.py", "text": "abc</s>"}, {"text": "cc"}]},
        {"input_prefix": "abc" * 400, "input_suffix": "cab" * 400, "prompt": "bb"},
    ],
    ids=["short", "extra-files", "truncated"],
)
def test_response_matches_llama_cpp_infill(client, fields):
    expected, (_, actual) = (
        client.engine._server._request_json("/infill", INFILL | fields),
        post_infill(client, **fields),
    )
    names = ("prompt", "content", "tokens", "tokens_evaluated", "tokens_predicted", "stop_type")
    assert {name: actual[name] for name in names} == {name: expected[name] for name in names}
    assert (actual.keys(), actual["model"]) == (expected.keys(), "coder")


def test_stream_choices_and_response_fields(client):
    events = [json.loads(line[6:]) for line in post_infill(client, stream=True)[1].splitlines() if line]
    assert ([event["content"] for event in events], events[-1]["model"]) == (["a", "a", "a", ""], "coder")
    results = post_infill(client, n_cmpl=2, response_fields=["content", "timings/predicted_n"])[1]
    assert results == [{"content": "aaa", "timings/predicted_n": 3}] * 2
    assert post_infill(client, n_predict=0, samplers=[], id_slot=0)[0] == 200  # how llama.vim warms the cache


@pytest.mark.parametrize(
    "fields",
    [{"grammar": "root ::= x"}, {"cache_salt": "a"}, {"temperature": 3}, {"n_probs": 21}, {"input_prefix": None}],
)
def test_invalid_field_is_rejected(client, fields):
    status, body = post_infill(client, **fields)
    assert (status, [body["error"]["param"]]) == (400, list(fields))


@pytest.mark.parametrize("long_route", ["/infill", "/v1/completions"])
def test_short_request_finishes_during_long_one(client, long_route):
    long_body = INFILL | {"prompt": "a", "n_predict": -1, "max_tokens": 30_000, "stream": True}
    with client.open_connection(long_body, path=long_route) as connection:
        connection.getresponse().readline()
        short_route = "/v1/completions" if long_route == "/infill" else "/infill"
        assert send_request(client, INFILL | {"prompt": "a", "max_tokens": 3}, path=short_route)[0] == 200
        long_reservation, *_ = client.engine._scheduler._kv_budget._reservations
        assert long_reservation.token_count < 30_000


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_expensive_fields_use_bounded_memory(tmp_path):
    with run_capped_server(write_infill_model(tmp_path), "--context-length", 1024, max_growth_mib=150) as client:
        for name in ("dry_penalty_last_n", "repeat_last_n"):
            for value in (10**8, 1e8):
                status, body = post_infill(client, dry_multiplier=1, repeat_penalty=1.1, **{name: value})
                assert (status, body["error"]["param"]) == (400, name)
        text = "a" * 2**21
        assert post_infill(client, input_prefix=text, input_suffix=text, input_extra=[{"text": text}])[0] == 200
        assert send_request(client, {"content": text, "with_pieces": True}, path="/tokenize")[0] == 400
