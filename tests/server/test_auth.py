"""API key, `Origin` and `Host` checks. Every request goes to the test server's loopback port."""

import openai
import pytest

from tailrace.errors import SetupError
from tailrace.server.auth import AccessPolicy, ForbiddenError
from tailrace.server.launch import warn_if_exposed
from tailrace.testing import ScriptedEngine
from tests.http_client import HELLO
from tests.server.harness import run_test_server, send_request

API_KEY = "slack-water"
PAGE_ORIGIN = "https://page.example"


def create_server_fixture(**access):
    @pytest.fixture(scope="module")
    def fixture():
        with run_test_server(ScriptedEngine(*["Ebb"] * 100), AccessPolicy(**access)) as client:
            yield client

    return fixture


no_key_client = create_server_fixture(hosts=["Tides.example"])
api_key_client = create_server_fixture(key=API_KEY)
cors_client = create_server_fixture(key=API_KEY, origins=["HTTPS://Page.example:443/"])


def post_chat(client, headers):
    return send_request(client, {"messages": HELLO}, headers=headers)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": f"Bearer {API_KEY}"}, 200),
        ({"Authorization": f"bearer  {API_KEY}"}, 200),
        ({"x-api-key": API_KEY}, 200),
        ({"x-api-key": API_KEY, "Authorization": "Bearer none"}, 200),
        ({}, 401),
        ({"Authorization": API_KEY}, 401),
        ({"Authorization": f"Basic {API_KEY}"}, 401),
        ({"Authorization": f"Bearer {API_KEY}s"}, 401),
        ({"x-api-key": API_KEY[:-1]}, 401),
        ({"x-api-key": "caf\xe9"}, 401),
    ],
)
def test_api_key_is_accepted_as_bearer_token_or_x_api_key(api_key_client, headers, status):
    assert post_chat(api_key_client, headers)[0] == status


def test_sdk_raises_for_wrong_key_and_accepts_correct_key(api_key_client):
    with pytest.raises(openai.AuthenticationError, match="the API key is wrong") as exc_info:
        api_key_client.create_completion(stream=True)
    assert exc_info.value.code == "invalid_api_key"
    assert exc_info.value.response.headers["www-authenticate"] == "Bearer"
    assert api_key_client.sdk.with_options(api_key=API_KEY).models.list().data[0].id == "test"


@pytest.mark.parametrize(
    ("path", "status"),
    [("/health", 200), ("/v1/models", 401), ("/metrics", 401), ("/nowhere", 401), ("/health/../metrics", 401)],
)
def test_only_health_is_public(api_key_client, path, status):
    assert send_request(api_key_client, method="GET", path=path)[0] == status


@pytest.mark.parametrize("content_type", ["text/plain", "application/x-www-form-urlencoded", "application/json"])
@pytest.mark.parametrize(
    "browser_headers",
    [
        {"Origin": PAGE_ORIGIN},
        {"Origin": PAGE_ORIGIN, "Sec-Fetch-Site": "cross-site"},
        {"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
    ids=str,
)
def test_cross_origin_post_never_reaches_engine(no_key_client, browser_headers, content_type):
    no_key_client.engine.prompts.clear()
    status, headers, body = post_chat(no_key_client, {**browser_headers, "Content-Type": content_type})
    assert (status, body["error"]["code"]) == (403, "origin_not_allowed")
    assert "--allow-origin" in body["error"]["message"]
    assert "access-control-allow-origin" not in headers
    assert not no_key_client.engine.prompts


@pytest.mark.parametrize("host", ["127.0.0.1:8000", "localhost:8000", "[::1]:8000", "tides.example", "a.localhost"])
def test_same_origin_and_non_browser_requests_are_allowed(no_key_client, host):
    assert post_chat(no_key_client, {"Host": host})[0] == 200
    assert post_chat(no_key_client, {"Host": host, "Origin": f"http://{host}"})[0] == 200


def test_same_origin_is_allowed_behind_host_rewriting_proxy(no_key_client):
    assert post_chat(no_key_client, {"Origin": "https://tides.example", "Sec-Fetch-Site": "same-origin"})[0] == 200


@pytest.mark.parametrize("host", ["page.example:8000", "localhost.page.example", "127.0.0.1.page.example"])
def test_dns_rebinding_is_rejected_for_post_and_get(no_key_client, host):
    status, _, body = post_chat(
        no_key_client, {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    )
    assert (status, body["error"]["code"]) == (403, "host_not_allowed")
    assert send_request(no_key_client, method="GET", path="/v1/models", headers={"Host": host})[0] == 403


def test_any_host_is_allowed_with_api_key(api_key_client):
    assert post_chat(api_key_client, {"Host": "llm.example", "x-api-key": API_KEY})[0] == 200


def test_non_loopback_allows_unknown_host_only_without_origin():
    scope = {"server": ("192.0.2.1", 8000), "headers": [(b"host", b"llm:8000")]}
    AccessPolicy().authorize_request(scope)
    scope["headers"].append((b"origin", b"http://llm:8000"))
    with pytest.raises(ForbiddenError, match="--allow-host"):
        AccessPolicy().authorize_request(scope)
    AccessPolicy(bind_host="llm").authorize_request(scope)


def test_allowed_origin_passes_preflight_and_gets_cors_headers(cors_client):
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    status, headers, _ = send_request(cors_client, method="OPTIONS", headers={"Origin": PAGE_ORIGIN, **preflight})
    assert (status, headers["access-control-allow-headers"]) == (200, "authorization")
    for key, expected in [(API_KEY, 200), ("wrong", 401)]:
        status, headers, _ = post_chat(cors_client, {"Origin": PAGE_ORIGIN, "x-api-key": key})
        assert (status, headers["access-control-allow-origin"]) == (expected, PAGE_ORIGIN)


def test_allow_origin_rejects_other_origins(cors_client):
    assert post_chat(cors_client, {"Origin": f"{PAGE_ORIGIN}.other.example", "x-api-key": API_KEY})[0] == 403


def test_wildcard_allows_every_origin():
    with run_test_server(access=AccessPolicy(origins=["*"])) as client:
        status, headers, _ = post_chat(client, {"Origin": PAGE_ORIGIN})
    assert (status, headers["access-control-allow-origin"]) == (200, "*")


@pytest.mark.parametrize(
    ("access", "flag"),
    [
        ({"key": ""}, "--api-key"),
        ({"key": "two words"}, "--api-key"),
        ({"origins": ["localhost:3000"]}, "--allow-origin"),
        ({"origins": [f"{PAGE_ORIGIN}/chat"]}, "--allow-origin"),
        ({"hosts": ["llm.example:8000"]}, "--allow-host"),
    ],
)
def test_invalid_access_setting_is_rejected(access, flag):
    with pytest.raises(SetupError, match=flag):
        AccessPolicy(**access)


@pytest.mark.parametrize(
    ("address", "requires_api_key", "expects_warning"),
    [("0.0.0.0", False, True), ("::", False, True), ("0.0.0.0", True, False), ("::1", False, False)],
)
def test_non_loopback_address_without_key_logs_warning(address, requires_api_key, expects_warning, caplog):
    warn_if_exposed(address, requires_api_key)
    assert ("--api-key" in caplog.text) == expects_warning
