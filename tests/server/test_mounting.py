"""`tailrace.asgi`, inside a real FastAPI app."""

from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI

from tailrace.asgi import SetupError, create_app
from tailrace.server.http_server import serve_in_background
from tests.http_client import HELLO, Client, parametrize_stream
from tests.server.harness import fetch_metrics, send_request, wait_until
from tests.server.mock_upstream import TOKEN_TEXT

CHAT_PATH = "/v1/chat/completions"
AUTH_HEADERS = {"x-api-key": "none"}


@pytest.fixture(scope="module", params=["bare", "behind middleware"])
def client(request, model_directory, upstream):
    llm = create_app(str(model_directory), upstream=upstream.url, dialect="hermes", api_key="none")

    @asynccontextmanager
    async def lifespan(_):
        yield
        await llm.aclose()

    app = FastAPI(lifespan=lifespan)
    app.get("/ours")(lambda: "open")
    app.mount("/llm", llm)
    if request.param == "behind middleware":

        @app.middleware("http")
        async def forward_request(request, call_next):
            return await call_next(request)

    with serve_in_background(app) as url:
        yield Client(f"{url}/llm/v1")


@parametrize_stream
def test_sdk_request_succeeds_under_mount_prefix(client, stream):
    assert client.create_completion(stream=stream, max_tokens=3).choices[0].message.content == TOKEN_TEXT * 3


@pytest.mark.parametrize(
    ("path", "status"), [("/ours", 200), ("/llm/health", 200), ("/llm/v1/models", 401), ("/llm/metrics", 401)]
)
def test_api_key_protects_only_mounted_routes(client, path, status):
    assert send_request(client, method="GET", path=path)[0] == status


@parametrize_stream
def test_disconnect_is_detected_through_host_app_and_counted(client, stream):
    def get_metric(*name):
        return fetch_metrics(client, path="/llm/metrics", headers=AUTH_HEADERS).get(name, 0)

    baseline = get_metric("requests_total", CHAT_PATH, "499")
    with client.open_connection({"messages": HELLO, "stream": stream}, path=f"/llm{CHAT_PATH}", headers=AUTH_HEADERS):
        wait_until(lambda: get_metric("requests_in_flight") == 1)
    wait_until(lambda: get_metric("requests_total", CHAT_PATH, "499") == baseline + 1)
    assert get_metric("requests_in_flight") == 0


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"allow_origins": [1]}, "allow_origins: the value must be a quoted string"),
        ({"max_token": 5}, "did you mean max-tokens"),
        ({"port": 80}, "port: set this in the ASGI server"),
        ({"api_key": []}, "there is no key"),
        ({"api_key": ""}, "printable ASCII"),
        ({"models": [{"name": "a", "max_tokens": 0}]}, r"models\[0\]: max_tokens"),
        ({"calls": "half"}, "'live', 'whole'"),
        ({"max_requests": 0}, "above 0"),
        ({"upstream_kind": "vllm"}, "needs --upstream"),
    ],
)
def test_invalid_argument_is_rejected_before_loading(arguments, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        create_app("nowhere/nothing", **arguments)
