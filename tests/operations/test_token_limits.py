"""`--max-tokens`, `--thinking-budget` and the engine's own limit, through the command line."""

import pytest

from tests.http_client import HELLO
from tests.server.harness import wait_until
from tests.upstream.programs import UpstreamProcess
from tests.upstream.router import HERMES_TEMPLATE, QWEN_TEMPLATE, MockRouter


def get_token_count(server, model, **fields):
    """Return the completion tokens of a reply that a limit ended."""
    status, reply = server.post_chat(model, **fields)
    assert (status, reply["choices"][0]["finish_reason"]) == (200, "length")
    return reply["usage"]["completion_tokens"]


def test_default_limits_apply_unless_request_has_its_own(start_server, chat_upstream, exit_stack):
    router = exit_stack.enter_context(MockRouter({"toy": HERMES_TEMPLATE, "thinker": QWEN_TEMPLATE}))
    toy = {"upstream": f"{router.url}#toy"}
    models = [
        toy | {"name": "limited", "max-tokens": 5},
        toy | {"name": "unlimited"},
        toy | {"name": "short", "context-length": 50},
        {"upstream": f"{router.url}#thinker", "thinking-budget": 4},
        chat_upstream.table | {"max-tokens": 6},
    ]
    server = start_server({"models": models})
    router.default_limit = 70
    for model, fields, expected_count in [
        ("limited", {}, 5),
        ("limited", {"max_tokens": 8}, 8),
        ("unlimited", {}, 70),
        ("unlimited", {"max_tokens": 80}, 80),
    ]:
        router.add("x" * 100)
        assert get_token_count(server, model, **fields) == expected_count
    router.add("x" * 100)
    assert server.post_chat("short")[1]["usage"]["total_tokens"] == 50  # the upstream's limit is beyond the context

    router.add("x" * 60), router.add("Noon.")
    message = server.post_chat("thinker")[1]["choices"][0]["message"]
    assert (message["content"], message["reasoning_content"].startswith("xxxx")) == ("Noon.", True)

    server.post_chat("first")
    server.post_chat("first", max_completion_tokens=9)
    server.send_request("POST", "/v1/responses", {"model": "first", "input": "Hello"})
    assert [request.body.get("max_tokens") for request in chat_upstream.requests if request.body] == [6, None, 6]
    server.stop_server()


@pytest.mark.heavy
def test_llama_server_limit_applies_and_its_restart_stops_no_other_model(start_server, chat_upstream):
    with UpstreamProcess("llamacpp", "--n-predict", 7) as engine:
        engine.kill()
        tables = [{"name": "plain"}, {"name": "limited", "max-tokens": 3}]
        server = start_server(
            {"models": [*(table | {"upstream": engine.url} for table in tables), chat_upstream.table]}
        )
        assert [server.post_chat(name)[0] for name in ("plain", "first")] == [503, 200]
        engine.start()
        wait_until(lambda: server.read_log().count("is now available") == 2)
        fields = {"messages": [HELLO[0] | {"content": "Count from 1 to 100."}], "temperature": 0}
        assert get_token_count(server, "plain", **fields) == 7
        assert get_token_count(server, "plain", max_tokens=12, **fields) == 12
        assert get_token_count(server, "limited", **fields) == 3
        server.stop_server()
