"""One server in front of an upstream with many models, and with models that the operator lists."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tailrace.backends.loader import load_model_registry
from tailrace.cli import main
from tailrace.errors import SetupError
from tailrace.models.config import InProcessRuntime, ModelSource, UpstreamRuntime, select_runtime
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tests.agent_config.connect_output import run_connect
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, Client, summarize_completion
from tests.repair.streams import make_chunk
from tests.repair.upstream import ChatUpstream
from tests.server.harness import fetch_metrics, send_request, wait_until
from tests.upstream import mocks
from tests.upstream.fake_model import CONTEXT
from tests.upstream.router import EMBEDDING_ONLY, HERMES_TEMPLATE, INVALID_TEMPLATE, QWEN_TEMPLATE, MockRouter

MODELS = {
    "embedder": EMBEDDING_ONLY,
    "first": HERMES_TEMPLATE,
    "org/thinker": QWEN_TEMPLATE,
    "broken": INVALID_TEMPLATE,
}
QWEN_CALL = "<tool_call>\n<function=tide_table>\n<parameter=port>\nOban\n</parameter>\n</function>\n</tool_call>"
PROPS_REQUESTS_PER_LOAD = 2  # `/props` requests: one for the template, one for vision


@pytest.fixture(autouse=True)
def _disable_ttl_caches(monkeypatch):
    for name in ("backends.model_registry.MODEL_LIST_TTL_SECONDS", "server.readiness.CACHE_TTL_SECONDS"):
        monkeypatch.setattr(f"tailrace.{name}", -1)


@pytest.fixture
def serve_sources(exit_stack):
    def serve_registry(*sources, mock=None):
        url = exit_stack.enter_context(serve_in_background(create_app(load_model_registry(sources))))
        return Client(f"{url}/v1", mock)

    return serve_registry


@pytest.fixture
def router(exit_stack):
    return exit_stack.enter_context(MockRouter(MODELS))


@pytest.fixture
def client(serve_sources, router):
    return serve_sources(ModelSource(None, UpstreamRuntime(router.url)), mock=router)


def create_chat_completion(client, model, script="Hi.", **fields):
    client.engine.add(script)
    return client.sdk.chat.completions.create(model=model, messages=HELLO, **fields)


def list_model_names(client):
    return [model.id for model in client.sdk.models.list()]


def test_models_load_lazily_each_with_its_own_dialect(client, router):
    assert list_model_names(client) == ["first", "org/thinker", "broken", "embedder"]
    assert not router.load_counts
    call = [("tide_table", '{"port": "Oban"}')]
    assert summarize_completion(create_chat_completion(client, "first", TIDE_CALL, tools=[TIDE_TOOL])).calls == call
    reply = create_chat_completion(client, "org/thinker", f"Hm.\n</think>\n{QWEN_CALL}", tools=[TIDE_TOOL])
    assert (reply.model, summarize_completion(reply).reasoning, summarize_completion(reply).calls) == (
        "org/thinker",
        "Hm.",
        call,
    )
    assert [request.body["model"] for request in router.received] == ["first", "org/thinker"]
    assert router.load_counts == {"first": PROPS_REQUESTS_PER_LOAD, "org/thinker": PROPS_REQUESTS_PER_LOAD}


def test_model_name_selects_model_on_every_api(client, router):
    messages = anthropic.Anthropic(base_url=client.base_url.removesuffix("/v1"), api_key="none").messages
    router.add("</think>Hi."), router.add("</think>Hi.")
    assert client.sdk.responses.create(model="ORG/THINKER", input="Hello").model == "org/thinker"
    assert messages.create(model="org/thinker", messages=HELLO, max_tokens=9).model == "org/thinker"
    counts = [messages.count_tokens(model=name, messages=HELLO).input_tokens for name in ("first", "org/thinker")]
    assert counts[1] - counts[0] == len("<think>\n")


def test_catch_all_alias_gives_notice_and_no_metric_label(serve_sources, router):
    client = serve_sources(ModelSource(None, UpstreamRuntime(router.url), aliases=("*",)), mock=router)
    status, _, body = post_chat(client, "gpt-9")
    assert (status, body["model"]) == (200, "first")
    assert "unknown_model" in str(body)
    assert "unknown_model" not in str([post_chat(client, name)[2] for name in ("", "first")])
    metrics = fetch_metrics(client, by_model=True)
    assert metrics["requests_total", "first", "/v1/chat/completions", "200"] == 3
    assert metrics["notices_total", "unknown_model", "first"] == 1
    assert metrics["completion_tokens_total", "first"] > metrics["completion_tokens_total", "org/thinker"] == 0
    assert "gpt-9" not in str(metrics)


@pytest.mark.parametrize(("pin", "sent", "has_notice"), [("", "gpt-9", False), ("#second", "second", True)])
def test_name_forwarded_to_chat_upstream_gives_no_unknown_model_notice(
    exit_stack, serve_sources, router, pin, sent, has_notice
):
    chat_upstream = exit_stack.enter_context(ChatUpstream())
    chat_upstream.reply = [make_chunk(content="Hi."), make_chunk("stop")]
    client = serve_sources(
        ModelSource(None, select_runtime(InProcessRuntime(), chat_upstream.url + pin, "chat", None, 0), aliases=("*",)),
        ModelSource(None, UpstreamRuntime(f"{router.url}#org/thinker")),
    )
    status, _, body = send_request(client, {"model": "gpt-9", "messages": HELLO})
    assert (status, chat_upstream.requests[-1].body["model"], "unknown_model" in str(body)) == (200, sent, has_notice)


def post_chat(client, model):
    client.engine.add("Hi.")
    return send_request(client, {"model": model, "messages": HELLO})


def test_concurrent_requests_share_one_load_without_blocking_other_models(client, router):
    create_chat_completion(client, "first")
    router.load_allowed.clear()
    with ThreadPoolExecutor(3) as threads:
        futures = [threads.submit(create_chat_completion, client, "org/thinker", "</think>Hi.") for _ in range(3)]
        wait_until(lambda: router.load_counts["org/thinker"] and fetch_metrics(client)["requests_in_flight",] == 3)
        assert create_chat_completion(client, "first", "</think>Hi.").model == "first"
        router.load_allowed.set()
        assert {reply.result().model for reply in futures} == {"org/thinker"}
    assert router.load_counts["org/thinker"] == PROPS_REQUESTS_PER_LOAD


def test_model_load_failure_is_isolated_and_retried(client, router, monkeypatch):
    for _ in range(2):
        status, headers, body = send_request(client, {"model": "broken", "messages": HELLO})
        assert (status, headers["retry-after"]) == (503, "5")
        assert "the model broken cannot be used" in body["error"]["message"]
    assert router.load_counts["broken"] == 1
    assert send_request(client, method="GET", path="/ready")[0] == 200
    metrics = fetch_metrics(client, by_model=True)
    assert (metrics["upstream_up", "broken"], metrics["upstream_up", "first"]) == (0, 1)
    router.templates["broken"] = HERMES_TEMPLATE
    monkeypatch.setattr("tailrace.backends.served_model.RETRY_SECONDS", -1)
    assert create_chat_completion(client, "broken").model == "broken"


def test_unreachable_upstream_keeps_model_list_and_hides_address(client, router):
    router.stop()
    status, _, body = send_request(client, {"model": "org/thinker", "messages": HELLO})
    assert status == 503
    assert str(router.port) not in body["error"]["message"]
    assert (len(list_model_names(client)), send_request(client, method="GET", path="/ready")[0]) == (len(MODELS), 503)


def test_model_list_follows_upstream_and_default_is_stable(client, router):
    router.templates = {"a-new-one": HERMES_TEMPLATE, "first": HERMES_TEMPLATE}
    assert create_chat_completion(client, "a-new-one").model == "a-new-one"
    assert list_model_names(client) == ["first", "a-new-one", "pirate"]


def test_single_model_router_can_gain_models(exit_stack, serve_sources):
    router = exit_stack.enter_context(MockRouter({"first": HERMES_TEMPLATE}))
    client = serve_sources(ModelSource(None, UpstreamRuntime(router.url)), mock=router)
    assert "unknown_model" not in str(post_chat(client, "gpt-9")[2])
    router.templates["second"] = HERMES_TEMPLATE
    assert create_chat_completion(client, "second").model == "second"


def test_embedding_model_serves_embeddings_and_rejects_chat(client, router):
    assert client.sdk.embeddings.create(model="embedder", input="tide").data[0].embedding == [0.5]
    with pytest.raises(openai.BadRequestError, match="embedder only embeds"):
        client.sdk.chat.completions.create(model="embedder", messages=HELLO)
    assert not router.load_counts


def test_retrieve_model_accepts_name_with_slash(client):
    for path in ("org/thinker", "org%2Fthinker"):
        entry = send_request(client, method="GET", path=f"/v1/models/{path}")[2]
        assert (entry["id"], entry["max_model_len"]) == ("org/thinker", CONTEXT)
    assert client.sdk.models.retrieve("pirate").id == "pirate"
    assert "cannot be used" in client.sdk.models.retrieve("broken").chat_error
    with pytest.raises(openai.NotFoundError):
        client.sdk.models.retrieve("absent")


def test_inspector_shows_dialect_of_requested_model(client):
    first, reasoning_model = (
        send_request(client, method="GET", path=f"/inspector/status{query}")[2] for query in ("", "?model=org/thinker")
    )
    assert (first["model"], reasoning_model["model"]) == ("first", "org/thinker")
    assert "<function=" in reasoning_model["served"]["sample"]
    assert "<function=" not in first["served"]["sample"]


def test_connect_accepts_model_and_reports_unusable_model(client, capsys):
    assert '"first"' in run_connect("codex", client.base_url).text
    output = run_connect("codex", client.base_url, "--model", "org/thinker").text
    assert '"org/thinker"' in output
    assert str(CONTEXT) in output
    for name, expected_message in (
        ("absent", "it has first, "),
        ("broken", "cannot be used"),
        ("embedder", "only embeds"),
    ):
        assert main(["connect", "codex", "--url", client.base_url, "--model", name]) == 1
        assert expected_message in capsys.readouterr().err


def test_configured_models_keep_names_and_order(exit_stack, serve_sources, router, model_directory):
    vllm = exit_stack.enter_context(mocks.Vllm())
    client = serve_sources(
        ModelSource(model_directory, UpstreamRuntime(vllm.url), served_name="coder"),
        ModelSource(None, UpstreamRuntime(f"{router.url}#org/thinker"), served_name="small"),
        ModelSource(None, UpstreamRuntime(f"{router.url}#embedder"), served_name="vectors"),
        mock=vllm,
    )
    assert [name for name in list_model_names(client) if name != "pirate"] == ["coder", "small", "vectors"]
    assert send_request(client, {"model": "first", "messages": HELLO})[0] == 404  # on the router, but not configured
    assert client.sdk.embeddings.create(model="vectors", input="tide").model == "embedder"


def test_duplicate_model_name_is_rejected_with_config_location(router):
    duplicates = [
        ModelSource(None, UpstreamRuntime(f"{router.url}#first"), origin=f"a.toml, line {line}") for line in (1, 4)
    ]
    with pytest.raises(SetupError, match=r"a\.toml, line 4: an earlier model is also called first"):
        load_model_registry(duplicates)
