"""Aliases, unknown names and unavailable upstreams, through the command line."""

import socket
import time

import pytest

from tailrace.backends.loader import load_model_registry
from tailrace.cli import main
from tailrace.errors import SetupError
from tailrace.models.config import ModelSource, UpstreamRuntime
from tests.http_client import HELLO
from tests.server.harness import wait_until
from tests.upstream.router import HERMES_TEMPLATE, MockRouter


def test_alias_selects_model_and_unknown_name_is_404(start_server, chat_upstream, capsys):
    models = [
        {"name": "coder", "upstream": f"{chat_upstream.url}#first"},
        {"upstream": f"{chat_upstream.url}#second", "alias": ["claude-haiku-*", "fast[1m]"]},
        {"name": "price$", "upstream": f"{chat_upstream.url}#first"},
        {"name": "unpinned", "upstream": chat_upstream.url, "alias": "gpt-5"},
    ]
    server = start_server({"upstream-kind": "chat", "models": models}, "--alias", "claude-*")
    expected_names = {
        "claude-opus-5": ("coder", "first"),
        "claude-haiku-5": ("second", "second"),
        "fast[1m]": ("second", "second"),
        "gpt-5": ("unpinned", "first"),
        "price_": ("price$", "first"),  # as `tailrace connect qwen` writes it
    }
    for alias, expected in expected_names.items():
        status, reply = server.send_request(
            "POST", "/v1/messages", {"model": alias, "messages": HELLO, "max_tokens": 9}
        )
        assert (status, reply["model"], chat_upstream.last_request_body["model"]) == (200, *expected)
        assert (server.post_chat(alias)[0], chat_upstream.last_request_body["model"]) == (200, expected[1])

    for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"):
        body = {"model": "fast1", "messages": HELLO, "input": "Hello", "max_tokens": 9}
        status, reply = server.send_request("POST", path, body)
        assert (status, reply["error"]["code"]) == (404, "model_not_found")
        assert "coder, second, price$, unpinned" in reply["error"]["message"]
    assert server.post_chat("")[0] == 200

    assert main(["connect", "claude", "--url", server.client.base_url, "--model", "claude-opus-5"]) == 0
    assert "ANTHROPIC_DEFAULT_HAIKU_MODEL=coder" in capsys.readouterr().out
    server.stop_server()


@pytest.mark.parametrize("worker_count", [1, 2])
def test_unavailable_upstream_does_not_stop_the_others(start_server, chat_upstream, exit_stack, worker_count):
    router = exit_stack.enter_context(MockRouter({"toy": HERMES_TEMPLATE, "other": HERMES_TEMPLATE}))
    router.stop()
    models = [{"upstream": f"{router.url}#toy", "name": "late"}, chat_upstream.table, {"upstream": router.url}]
    server = start_server({"models": models, "workers": worker_count})
    assert "late (its upstream is unavailable)" in server.banner
    assert [server.send_request("GET", path)[0] for path in ("/health", "/ready")] == [200, 200]
    assert [server.post_chat(name)[0] for name in ("first", "late", "", "other")] == [200, 503, 503, 503]
    assert router.url not in str(server.post_chat("late"))
    assert server.fetch_metrics(by_model=True)["upstream_up", "late"] == 0

    router.start()
    wait_until(lambda: server.read_log().count("is now available") == 2 * worker_count)
    router.add("Ebb."), router.add("Flow.")
    replies = [server.post_chat(name)[1] for name in ("late", "other")]
    assert [reply["choices"][0]["message"]["content"] for reply in replies] == ["Ebb.", "Flow."]
    assert server.post_chat("typo")[0] == 404
    server.stop_server()


def test_upstream_that_never_responds_does_not_block_startup(chat_upstream, monkeypatch):
    monkeypatch.setattr("tailrace.backends.loader.STARTUP_TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        hung_upstream = UpstreamRuntime(f"http://127.0.0.1:{listener.getsockname()[1]}#hung", wait_seconds=600)
        started_at = time.monotonic()
        registry = load_model_registry(
            [ModelSource(None, hung_upstream), ModelSource(None, UpstreamRuntime(chat_upstream.url, "chat"))]
        )
        assert time.monotonic() - started_at < 30  # the request to it times out after 60
        registry.groups[0].stop_loading.set()
    wait_until(lambda: [model.name for model in registry.models] == ["hung", "first"])


def test_misconfigured_upstream_still_stops_startup(chat_upstream, exit_stack):
    router = exit_stack.enter_context(MockRouter({"toy": HERMES_TEMPLATE}, key="secret"))
    runtimes = UpstreamRuntime(chat_upstream.url, "chat"), UpstreamRuntime(router.url)
    with pytest.raises(SetupError, match="needs --upstream-key"):
        load_model_registry([ModelSource(None, runtime) for runtime in runtimes])
