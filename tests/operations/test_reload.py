"""SIGHUP, through the command line."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tailrace.backends.loader import load_model_registry, reload_model_registry
from tailrace.errors import SetupError
from tailrace.models.config import InProcessRuntime, ModelSource
from tailrace.testing import ScriptedEngine
from tests.http_client import make_model
from tests.server.harness import wait_until
from tests.upstream.programs import find_free_port


@pytest.mark.parametrize("worker_count", [1, 2])
def test_reload_changes_keys_and_models_and_drops_no_request(start_server, chat_upstream, worker_count):
    def build_config(api_keys, *names):
        models = [{"name": name, "upstream": f"{chat_upstream.url}#{name}"} for name in names]
        return {"workers": worker_count, "upstream-kind": "chat", "api-key": api_keys, "models": models}

    chunks, may_reply, is_done = chat_upstream.reply, threading.Event(), threading.Event()
    chat_upstream.reply = lambda body: (body["model"] != "removed" or may_reply.wait(120)) and chunks
    server = start_server(build_config({"ci": "ci", "web": "web-old", "guest": "guest"}, "first", "removed"))
    _, response = server.send_request("POST", "/v1/responses", {"model": "first", "input": "Hello"}, key="web-old")

    def send_requests():
        statuses = set()
        while not is_done.wait(0.02):
            statuses.add(server.post_chat("first", key="ci")[0])
        return statuses

    new_config = build_config({"ci": "ci", "web": "web-new"}, "first", "second")
    with ThreadPoolExecutor() as threads:
        try:
            running_request = threads.submit(server.post_chat, "removed", key="guest")
            background_statuses = threads.submit(send_requests)
            wait_until(
                lambda: any((request.body or {}).get("model") == "removed" for request in chat_upstream.requests)
            )
            server.reload_config(new_config | {"max-tools": 1}, message_count=worker_count)
        finally:
            may_reply.set(), is_done.set()
    assert running_request.result()[1]["choices"][0]["message"]["content"] == "High tide."
    assert background_statuses.result() == {200}
    assert "max-tools has changed, and needs a restart" in server.read_log()

    def assert_new_config_is_in_force():
        for _ in range(3 * worker_count):
            assert [server.post_chat("second", key=key)[0] for key in ("web-new", "web-old", "guest")] == [
                200,
                401,
                401,
            ]
            assert server.post_chat("removed", key="ci")[0] == 404
        assert server.send_request("GET", f"/v1/responses/{response['id']}", key="web-new")[0] == 200

    assert_new_config_is_in_force()
    unreachable_model = {"upstream": f"http://127.0.0.1:{find_free_port()}"}
    for invalid_config, expected_message in [
        ("api-key = [", "not valid TOML"),
        ("workers = 0", "line 1: workers"),
        (chat_upstream.table, "never turns authentication off"),
        (new_config | {"api-key": "other", "models": [unreachable_model]}, "cannot be reached"),
    ]:
        server.reload_config(invalid_config, expected_message=expected_message)
    assert_new_config_is_in_force()

    if worker_count > 1:  # a replacement worker starts with the reloaded configuration
        for child in server.process.children():
            if "--multiprocessing-fork" in child.cmdline():
                child.kill()
        wait_until(lambda: "is being replaced" in server.read_log())
        assert_new_config_is_in_force()
    server.stop_server()


def test_in_process_model_is_never_loaded_twice(monkeypatch):
    monkeypatch.setattr("tailrace.backends.loader.start_gguf_embedder", lambda *_: None)
    monkeypatch.setattr(ModelSource, "load", lambda _: make_model(ScriptedEngine()))
    registry = load_model_registry([ModelSource("toy", InProcessRuntime())])
    reloaded = reload_model_registry([ModelSource("toy", InProcessRuntime(), aliases=("a",), origin="b")], registry)
    assert reloaded.models == registry.models
    with pytest.raises(SetupError, match="needs a restart"):
        reload_model_registry([ModelSource("toy", InProcessRuntime(), context_length=9)], registry)
    with pytest.raises(SetupError, match="names no model"):
        reload_model_registry([ModelSource(None, InProcessRuntime())], registry)
