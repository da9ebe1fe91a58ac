"""An upstream that is still starting, is down, or has restarted with a different model."""

import openai
import pytest
from aiohttp import web

from tailrace.backends.raw.backend import RawBackend
from tailrace.engines.upstream import sync_client
from tailrace.errors import SetupError
from tailrace.models.config import ModelSource, UpstreamRuntime
from tests.http_client import summarize_completion
from tests.upstream import mocks
from tests.upstream.fake_model import CONTEXT
from tests.upstream.mocks import make_model_list
from tests.upstream.programs import find_free_port


def restart_mock(mock, routes):
    mock.stop()
    mock.routes = mock.get_default_routes() | routes
    mock.start()


@pytest.mark.parametrize(
    ("kind", "routes", "cause"),
    [
        (mocks.LlamaCpp, {"/v1/models": make_model_list("llamacpp", id="other")}, "name"),
        (mocks.LlamaCpp, {"/v1/models": make_model_list("llamacpp", meta={"n_vocab": 5})}, "size"),
        (mocks.Vllm, {"/v1/models": make_model_list("vllm", root="/other")}, "other files"),
        (mocks.SGLang, {"/tokenize": {"tokens": [1, 2]}}, "tokenizer"),
    ],
)
def test_changed_model_returns_502_until_original_is_restored(serve_mock, kind, routes, cause):
    client = serve_mock(kind())
    client.run_script("Hi.", stream=False)
    restart_mock(client.engine, routes)
    for stream in (True, False):
        with pytest.raises(openai.InternalServerError, match=f"another model.*{cause}") as error_info:
            client.run_script("garbage", stream=stream)
        assert error_info.value.status_code == 502
    restart_mock(client.engine, {})
    assert summarize_completion(client.run_script("Back.", stream=True)).content == "Back."


def test_model_list_failure_does_not_fail_reply(serve_mock):
    client = serve_mock(mocks.Vllm())
    restart_mock(client.engine, {"/v1/models": None, "/tokenize": None})
    assert summarize_completion(client.run_script("Hi.", stream=False)).content == "Hi."


@pytest.mark.anyio
async def test_is_ready_only_while_upstream_serves_original_model(load_model):
    mock = mocks.LlamaCpp()
    backend = RawBackend(load_model(mock))
    states = [await backend.is_ready()]
    mock.stop()
    states.append(await backend.is_ready())
    for routes in ({"/v1/models": make_model_list("llamacpp", id="other")}, {}):
        restart_mock(mock, routes)
        states.append(await backend.is_ready())
    await backend.aclose()
    assert (states, mock.received) == ([True, False, False, True], [])


class LoadingLlamaCpp(mocks.LlamaCpp):
    is_loading = True

    async def _handle_request(self, request):
        if self.is_loading:
            return web.json_response({"error": {"message": "Loading model", "code": 503}}, status=503)
        return await super()._handle_request(request)


def test_startup_waits_while_upstream_is_down_or_loading(exit_stack, monkeypatch, caplog):
    mock = exit_stack.enter_context(LoadingLlamaCpp())
    mock.stop()
    stages = iter([mock.start, lambda: None, lambda: setattr(mock, "is_loading", False)])
    monkeypatch.setattr(sync_client, "sleep", lambda _: next(stages)())
    assert ModelSource(None, UpstreamRuntime(mock.url, wait_seconds=600)).load().context_length == CONTEXT
    refused, loading = caplog.messages
    assert all(expected_message in refused for expected_message in (mock.url, "Connection refused", "check the URL"))
    assert "Loading model" in loading


def test_startup_wait_times_out():
    with pytest.raises(SetupError, match=r"Connection refused.*--upstream-wait"):
        ModelSource(None, UpstreamRuntime(f"http://127.0.0.1:{find_free_port()}", wait_seconds=0.05)).load()


@pytest.mark.parametrize(
    ("scheme", "suffix", "expected_message"), [("http", "/wrong", "check the URL"), ("https", "", "reached")]
)
def test_permanent_url_error_is_not_retried(exit_stack, monkeypatch, scheme, suffix, expected_message):
    monkeypatch.setattr(sync_client, "sleep", lambda _: pytest.fail("it waited"))
    url = f"{scheme}://127.0.0.1:{exit_stack.enter_context(mocks.Vllm()).port}{suffix}"
    with pytest.raises(SetupError, match=expected_message):
        ModelSource(None, UpstreamRuntime(url, wait_seconds=600)).load()


def test_unloaded_router_model_is_loaded_before_detection(load_model):
    mock = mocks.LlamaCpp()
    loaded_routes = mock.get_default_routes()

    def handle_props(_):
        mock.routes = loaded_routes
        return loaded_routes["/props"]

    mock.routes |= {"/v1/models": make_model_list("llamacpp", status={"value": "unloaded"}), "/props": handle_props}
    assert load_model(mock, name=None).dialect.name == "hermes"
