"""The routes that are passed through to an upstream."""

import asyncio
import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from aiohttp import web

from tailrace.backends.loader import load_model_registry
from tailrace.models.config import ModelSource, UpstreamRuntime
from tailrace.models.images.loader import ImageLimits
from tailrace.models.model import Defaults
from tailrace.server.app import create_app
from tailrace.server.auth import AccessPolicy
from tailrace.server.http_server import serve_in_background
from tailrace.server.limits import ServerLimits
from tests.http_client import HELLO, Client
from tests.server.harness import fetch_metrics, run_test_server, send_request, wait_until
from tests.upstream import fake_model, mocks
from tests.upstream.mock import encode_sse, make_chunk
from tests.upstream.router import EMBEDDING_ONLY, HERMES_TEMPLATE, MockRouter, make_response_script, make_stream_script

SERVER_KEY, UPSTREAM_KEY = "our-secret", "their-secret"
AUTH_HEADERS = {"Authorization": f"Bearer {SERVER_KEY}"}


@pytest.fixture(scope="module")
def shared_client():
    with ExitStack() as stack:
        router = stack.enter_context(MockRouter({"toy": HERMES_TEMPLATE, "embedder": EMBEDDING_ONLY}, key=UPSTREAM_KEY))
        defaults = Defaults(images=ImageLimits(max_count=2, allowed_hosts=("named.example",)))
        pinned_source = ModelSource(
            None, UpstreamRuntime(f"{router.url}#toy", key=UPSTREAM_KEY), defaults, served_name="coder", aliases=("*",)
        )
        registry = load_model_registry(
            [pinned_source, ModelSource(None, UpstreamRuntime(router.url, key=UPSTREAM_KEY), defaults)]
        )
        app = create_app(registry, AccessPolicy(SERVER_KEY), ServerLimits(max_body_mib=0.01, max_requests=1))
        yield Client(stack.enter_context(serve_in_background(app)), router)


@pytest.fixture
def client(shared_client):
    shared_client.engine.proxied_requests.clear()
    shared_client.engine.disconnected.clear()
    return shared_client


def post_json(client, path, body, **headers):
    return send_request(client, body, path=path, headers={**AUTH_HEADERS, **headers})


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank", "/infill"])
def test_only_body_is_forwarded_with_upstream_model_name(client, path):
    body = {"model": "coder", "MODEL": "hidden", "input": ["é", 10**30], "new": {"a": None}}
    status, headers, reply = post_json(
        client, f"{path}?model=hidden", body, Cookie=SERVER_KEY, **{"X-Api-Key": SERVER_KEY}
    )
    assert (status, reply["data"][0]["embedding"], headers["tailrace-notice"]) == (200, [0.5], None)
    ((received_path, received_body, received_headers),) = client.engine.proxied_requests
    assert (received_path, received_body) == (path, {"model": "toy", "input": ["é", 10**30], "new": {"a": None}})
    assert SERVER_KEY not in str(received_headers)


def test_tokenize_and_completions_are_proxied(client):
    tokens = post_json(client, "/tokenize", {"content": "Ebb"})[2]["tokens"]
    assert (tokens, post_json(client, "/detokenize", {"tokens": tokens})[2]) == (
        fake_model.encode_text("Ebb"),
        {"content": "Ebb"},
    )
    client.engine.add("Hi")
    _, headers, stream = post_json(client, "/v1/completions", {"prompt": "Say", "stream": True, "mirostat": 2})
    assert (headers.get_content_type(), stream[-14:]) == ("text/event-stream", b"data: [DONE]\n\n")
    assert client.engine.received[-1].body == {"prompt": "Say", "stream": True, "mirostat": 2, "model": "toy"}


def test_lora_name_selects_adapter(client):
    post_json(client, "/infill", {"model": "pirate"})
    assert client.engine.proxied_requests[0][1] == {"model": "toy", "lora": [{"id": 0, "scale": 1.0}]}


def test_catch_all_alias_sets_notice_header(client):
    _, headers, reply = post_json(client, "/v1/embeddings", {"model": "ada", "input": "a"})
    assert (reply["model"], headers["tailrace-notice"]) == ("toy", "unknown_model")


def test_stream_is_unbuffered_holds_slot_and_cancels_on_disconnect(client):
    client.engine.add(make_stream_script({"content": "a"}, then="silent"))
    with client.open_connection({"stream": True}, path="/infill", headers=AUTH_HEADERS) as connection:
        assert connection.getresponse().readline() == b'data: {"content": "a"}\n'
        assert post_json(client, "/v1/embeddings", {})[0] == 429
    assert client.engine.disconnected.wait(30)
    wait_until(
        lambda: fetch_metrics(client, headers=AUTH_HEADERS, by_model=True).get(
            ("requests_total", "coder", "/infill", "499")
        )
    )


def test_broken_stream_ends_with_error_event(client):
    client.engine.add(make_stream_script({"content": "a"}, then="breaks"))
    last = post_json(client, "/infill", {"stream": True})[2].split(b"data: ")[-1]
    assert "broke" in json.loads(last)["error"]["message"]


@pytest.mark.parametrize(
    ("status", "upstream_body", "expected_status", "expected_message"),
    [
        (400, json.dumps({"error": {"message": f"no good, {UPSTREAM_KEY}"}}), 400, "no good, [key]"),
        (404, "404 page not found", 404, "answered /infill with 404"),
        (429, "{}", 429, "429"),
        (501, json.dumps({"error": {"message": "Infill is not supported"}}), 501, "Infill is not supported"),
        (401, UPSTREAM_KEY, 502, "--upstream-key"),
        (307, "", 502, "307"),
    ],
)
def test_upstream_status_is_preserved_except_auth_and_redirect(
    client, status, upstream_body, expected_status, expected_message
):
    client.engine.add(make_response_script(status, upstream_body, **{"Retry-After": "7", "Location": "/slots"}))
    actual_status, headers, body = post_json(client, "/infill", {})
    assert (actual_status, headers["location"], len(client.engine.proxied_requests)) == (expected_status, None, 1)
    assert expected_message in body["error"]["message"]
    assert UPSTREAM_KEY not in str(body)
    assert headers["retry-after"] == ("7" if status == 429 else None)


def test_unauthorized_oversized_or_malformed_request_is_not_proxied(client):
    large = json.dumps({"input": "a" * 2**14}).encode()
    assert send_request(client, {}, path="/v1/embeddings")[0] == 401
    assert post_json(client, "/v1/embeddings", large)[0] == 413
    assert post_json(client, "/v1/embeddings", gzip.compress(large), **{"Content-Encoding": "gzip"})[0] == 413
    assert [post_json(client, "/infill", body)[0] for body in (b"[]", b"{", {"model": 1})] == [400] * 3
    assert not client.engine.proxied_requests


def make_image_request(*urls):
    return {"messages": [{"role": "user", "content": [{"image_url": {"url": url}} for url in urls]}]}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/embeddings", make_image_request("https://other.example/a.png"), "messages[0].content[0].image_url.url"),
        ("/tokenize", make_image_request("data:,", "file:///pictures/a.png"), "messages[0].content[1].image_url.url"),
        (
            "/v1/embeddings",
            make_image_request("https://named.example:8443/a.png"),
            "messages[0].content[0].image_url.url",
        ),
        (
            "/v1/embeddings",
            make_image_request("https://someone@named.example/a.png"),
            "messages[0].content[0].image_url.url",
        ),
        (
            "/v1/embeddings",
            make_image_request(*["https://named.example/a.png"] * 3),
            "messages[0].content[2].image_url.url",
        ),
        ("/v1/rerank", {"documents": {"content": [{"video_url": "a.mp4"}]}}, "documents.content[0].video_url"),
        ("/v1/rerank", {"query": [{"Audio_URL": {"URL": "http://other.example"}}]}, "query[0].Audio_URL.URL"),
        ("/v1/embeddings", {"input": [{"image": "/pictures/a"}]}, "input[0].image"),
        ("/v1/embeddings", {"input": {"input_audio": {"data": "file://a.wav"}}}, "input.input_audio.data"),
        ("/v1/completions", {"image_data": ["a.png"]}, "image_data[0]"),
        ("/v1/embeddings", rb'{"input": { "\u0069mage": "a.png", "image": null}}', "input.image"),
    ],
)
def test_file_path_or_unlisted_host_url_is_rejected(client, path, body, param):
    status, _, reply = post_json(client, path, body)
    assert (status, reply["error"]["code"], reply["error"]["param"]) == (400, "invalid_image", param)
    assert not client.engine.proxied_requests


@pytest.mark.parametrize("model", ["coder", "embedder"])
@pytest.mark.parametrize(
    "body",
    [
        make_image_request("https://named.example/a.png", "http://named.example?b", "data:image/png;base64,AAAA"),
        {"input": ["https://other.example/a.png", '{"image_url": "file:///a"}', "{"]},
        {"input": [{"input_audio": {"data": "/9j/AAAA", "format": "wav"}, "url": "https://other.example"}]},
    ],
)
def test_allowed_host_inline_data_and_url_in_text_are_proxied(client, model, body):
    assert post_json(client, "/v1/embeddings", {"model": model, **body})[0] == 200
    assert client.engine.proxied_requests[0][1].items() >= body.items()


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ({"prompt": "a", "n": 2}, "2 choices are over the limit of 1 "),
        ({"prompt": ["a", "b"], "n_cmpl": 3}, "6 choices are over the limit of 1 "),
        ({"prompt": [[1], [2]], "n": 1, "best_of": 2}, "4 choices are over the limit of 1 "),
        ({"prompt": ["a"] * 9, "n": 128}, "1,152 choices are over the limit of 1,024"),
        ({"prompt": "a", "n": 129}, "n: "),
        ({"prompt": "a", "n": "2"}, "n: "),
    ],
)
def test_completion_choices_count_against_limits(client, body, expected_message):
    status, _, reply = post_json(client, "/v1/completions", body)
    assert status == 400
    assert expected_message in reply["error"]["message"]


def test_each_choice_holds_slot_and_token_list_is_one_prompt(exit_stack):
    router = exit_stack.enter_context(MockRouter({"toy": HERMES_TEMPLATE}))
    app = create_app(
        load_model_registry([ModelSource(None, UpstreamRuntime(router.url))]), limits=ServerLimits(max_requests=3)
    )
    client = Client(exit_stack.enter_context(serve_in_background(app)), router)
    router.add(make_stream_script({"content": "a"}, then="silent"))
    with client.open_connection({"stream": True, "n": 2}, path="/infill") as connection:
        connection.getresponse().readline()
        assert send_request(client, {"prompt": ["a", "b"]}, path="/infill")[0] == 429
        assert send_request(client, {"prompt": [1, 2]}, path="/infill")[0] == 200
    wait_until(lambda: send_request(client, {"n": 3}, path="/infill")[0] == 200)


@pytest.mark.parametrize(
    "path",
    ["/slots", "/models/load", "/api/me", "/infill/../slots", "/infill%2F..%2Fslots", "/infill;/slots", "//slots"],
)
def test_other_upstream_routes_return_404(client, path):
    assert [
        send_request(client, {}, method=method, path=path, headers=AUTH_HEADERS)[0] for method in ("GET", "POST")
    ] == [404, 404]
    assert not client.engine.proxied_requests


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank", "/infill", "/tokenize", "/detokenize"])
def test_unsupported_route_returns_400(path):
    with run_test_server() as client:
        status, _, body = send_request(client, {"input": "a"}, path=path)
    assert (status, body["error"]["code"]) == (400, "unsupported_route")
    assert f"has no {path}" in body["error"]["message"]


def test_chat_upstream_receives_client_model_name(exit_stack):
    router = exit_stack.enter_context(MockRouter({"toy": HERMES_TEMPLATE}, key=UPSTREAM_KEY))
    registry = load_model_registry([ModelSource(None, UpstreamRuntime(router.url, "chat", UPSTREAM_KEY))])
    client = Client(exit_stack.enter_context(serve_in_background(create_app(registry))), router)
    assert send_request(client, {"model": "unlisted", "input": "a"}, path="/v1/embeddings")[2]["model"] == "unlisted"
    router.add(make_response_script(501, json.dumps({"error": f"no infill for {UPSTREAM_KEY}"})))
    status, _, body = send_request(client, {}, path="/infill")
    assert (status, body["error"]["message"]) == (501, "the upstream answered with 501: no infill for [key]")
    assert [(path, body["model"]) for path, body, _ in router.proxied_requests] == [
        ("/v1/embeddings", "unlisted"),
        ("/infill", "toy"),
    ]


@pytest.mark.parametrize("path", ["/v1/completions", "/infill"])
@pytest.mark.parametrize(
    "fields", [{"dry_penalty_last_n": 10**8}, {"n_probs": 10**6}, {"temperature": 3}, {"stop": ["a"] * 257}]
)
def test_completion_field_past_limit_is_not_forwarded(client, path, fields):
    status, _, reply = post_json(client, path, {"model": "coder", "prompt": "a", **fields})
    assert (status, [reply["error"]["param"]], client.engine.proxied_requests) == (400, list(fields), [])


def test_cache_salt_that_upstream_would_ignore_is_rejected(serve_mock):
    body = {"prompt": "a", "cache_salt": "tenant"}
    status, _, reply = send_request(serve_mock(mocks.VllmMlx()), body, path="/v1/completions")
    assert (status, reply["error"]["param"]) == (400, "cache_salt")


def test_completion_waits_for_chat_on_single_job_upstream(serve_mock):
    client = serve_mock(mock := mocks.VllmMlx())
    active_counts, active_requests = [], set()

    async def respond_slowly(request):
        active_requests.add(id(request))
        await asyncio.sleep(0.2)
        active_counts.append(len(active_requests))
        active_requests.remove(id(request))
        return web.Response(body=encode_sse(make_chunk("Ebb", "stop")), content_type="text/event-stream")

    for _ in range(2):
        mock.add(respond_slowly)
    with ThreadPoolExecutor() as pool:
        chat = pool.submit(client.send_request, {"messages": HELLO})
        completion = pool.submit(client.send_request, {"prompt": "a"}, path="/v1/completions")
    assert (chat.result()[0], completion.result()[0], active_counts) == (200, 200, [1, 1])
