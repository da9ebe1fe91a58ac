import openai
import pytest

from tailrace.engines.protocol import Step
from tailrace.testing import Script, ScriptedEngine
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, parametrize_stream
from tests.server.harness import EndlessEngine, fetch_metrics, run_test_server, send_request, wait_until

CHAT_PATH = "/v1/chat/completions"


@parametrize_stream
def test_metrics_match_client_usage(stream):
    truncated_script = Script(TIDE_CALL[:-18], end="length")
    with run_test_server(ScriptedEngine(TIDE_CALL, truncated_script, truncated_script)) as client:
        options = [{}, {"extra_headers": {"Tailrace-Calls": "live"}}, {}]
        usages = [
            client.create_completion(stream=stream, tools=[TIDE_TOOL], **extra_options).usage
            for extra_options in options
        ]
        metrics = fetch_metrics(client)
    expected = {
        ("requests_total", CHAT_PATH, "200"): 3,
        ("prompt_tokens_total",): sum(usage.prompt_tokens for usage in usages),
        ("completion_tokens_total",): sum(usage.completion_tokens for usage in usages),
        ("tool_calls_total", "complete"): 1,
        ("tool_calls_total", "cut"): 2,
        ("notices_total", "cut_call"): 2,  # one call was streamed, and one was replaced with a placeholder
        ("time_to_first_token_seconds_count",): 3,
        ("reply_seconds_count",): 3,
        ("requests_in_flight",): 0,
    }
    assert {name: metrics[name] for name in expected} == expected


@parametrize_stream
def test_stream_failure_after_200_is_counted_as_500(stream):
    with run_test_server(ScriptedEngine(Script("Ebb", end="error"))) as client:
        with pytest.raises(openai.APIError):
            client.create_completion(stream=stream)
        metrics = fetch_metrics(client)
    assert metrics["requests_total", CHAT_PATH, "500"] == 1
    assert ("requests_total", CHAT_PATH, "200") not in metrics


def test_disconnect_counts_buffered_tokens():
    engine = EndlessEngine(Step("<tool_call>", 1, cached_tokens=4))
    with run_test_server(engine) as client:
        with client.open_connection({"messages": HELLO, "tools": [TIDE_TOOL], "stream": True}) as connection:
            engine.wait_for_events(2)
            response = connection.getresponse()
            for _ in range(20):
                response.readline()
        wait_until(lambda: fetch_metrics(client).get(("requests_total", CHAT_PATH, "499")))
        metrics = fetch_metrics(client)
    assert metrics["completion_tokens_total",] == metrics["time_to_first_token_seconds_count",] == 1
    assert metrics["cached_tokens_total",] == 4


def test_unknown_paths_share_one_label():
    with run_test_server() as client:
        for path in ("/a", "/b"):
            send_request(client, path=path)
        counts = {name: count for name, count in fetch_metrics(client).items() if name[0] == "requests_total"}
    assert counts == {("requests_total", "other", "404"): 2}
