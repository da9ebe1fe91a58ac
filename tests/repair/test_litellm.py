"""The real LiteLLM proxy, with the one-line config from the manual."""

import json

import anthropic
import openai
import pytest

from tailrace.repair.aggregation import aggregate_chunks
from tests.parser_helpers import TOOLS
from tests.repair.proxy import HELLO
from tests.repair.streams import HERMES_CALL, TIDE_CALL, get_message, make_chunk, make_text_chunks, summarize_response
from tests.repair.upstream import ChatUpstream
from tests.repair.valid_reply import CALL, VALID_STREAM
from tests.upstream.programs import UpstreamProcess

pytestmark = pytest.mark.heavy
MASTER_KEY = "sk-only-for-this-test-4f9a1c77e2b04d58"


@pytest.fixture(scope="module")
def litellm_proxy(tmp_path_factory):
    config = tmp_path_factory.mktemp("litellm") / "config.yaml"
    with ChatUpstream() as upstream:
        model = {"model": "hosted_vllm/theirs", "api_base": upstream.url, "api_key": "none"}
        settings = {
            "model_list": [{"model_name": "m", "litellm_params": model}],
            "general_settings": {"master_key": MASTER_KEY},
            "litellm_settings": {"callbacks": ["tailrace.hosts.litellm.hook"]},
        }
        config.write_text(json.dumps(settings))
        with UpstreamProcess("litellm", "--config", config, ready_path="/health/liveliness") as proxy:
            yield upstream, proxy.url


def request_chat(url, stream):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=MASTER_KEY, max_retries=0) as client:
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        reply = client.chat.completions.create(model="m", messages=HELLO, tools=TOOLS, **options)
        return aggregate_chunks(each.to_dict() for each in reply) if stream else reply.to_dict()


@pytest.mark.parametrize("stream", [False, True])
def test_unparsed_output_is_repaired(litellm_proxy, stream):
    upstream, url = litellm_proxy
    upstream.reply = [
        make_chunk(role="assistant"),
        *make_text_chunks(f"<think>Hm.</think>One moment.{HERMES_CALL}"),
        make_chunk("stop"),
    ]
    assert summarize_response(request_chat(url, stream)) == ("One moment.", "Hm.", [TIDE_CALL], "tool_calls")


@pytest.mark.parametrize("stream", [False, True])
def test_valid_response_keeps_call_and_usage(litellm_proxy, stream):
    upstream, url = litellm_proxy
    upstream.reply = VALID_STREAM
    body = request_chat(url, stream)
    assert summarize_response(body) == (" One moment.\n", "\nLook it up.\n", [TIDE_CALL], "tool_calls")
    assert (get_message(body)["tool_calls"][0]["id"], body["usage"]["total_tokens"]) == (CALL["id"], 42)


def test_litellm_messages_api_still_works(litellm_proxy):
    upstream, url = litellm_proxy
    upstream.reply = [make_chunk(role="assistant"), *make_text_chunks("At noon."), make_chunk("stop")]
    with (
        anthropic.Anthropic(base_url=url, api_key=MASTER_KEY, max_retries=0) as client,
        client.messages.stream(model="m", messages=HELLO, max_tokens=9) as stream,
    ):
        assert stream.get_final_text() == "At noon."
