"""`tailrace serve` with its default model."""

import pytest

from tests.apis.messages import client as messages
from tests.contract.suite import QUESTION, WITH_TOOL, EngineContract
from tests.http_client import summarize_completion
from tests.responses_client import TIDE_FUNCTION_TOOL, create_response, summarize_items

pytestmark = pytest.mark.model


class TestTransformers(EngineContract):
    flags = ("--engine", "transformers")
    supports_concurrency = True

    def test_a_cached_run_gives_the_same_reply_as_a_cold_one(self, client):
        cold, cached = (
            client.create_completion(
                QUESTION, stream=False, max_tokens=60, extra_body={"cache_salt": "cold"}, **WITH_TOOL
            )
            for _ in range(2)
        )
        assert summarize_completion(cold) == summarize_completion(cached)
        reused = [reply.usage.prompt_tokens_details.cached_tokens for reply in (cold, cached)]
        assert reused == [0, cold.usage.prompt_tokens - 1]

    def test_a_tool_loop_on_responses(self, client):
        options = {
            "tools": [TIDE_FUNCTION_TOOL],
            "temperature": 0,
            "max_output_tokens": 60,
            "extra_body": {"cache_salt": "loop"},
        }
        first = create_response(client, stream=True, input=QUESTION, **options)
        assert summarize_items(first) == [("function_call", '{"port": "Oban"}', "completed")]

        result = {
            "type": "function_call_output",
            "call_id": first.output[0].call_id,
            "output": '{"high_tide": "06:10"}',
        }
        second = create_response(client, stream=False, input=[*QUESTION, *first.output, result], **options)
        assert "6:10" in second.output_text
        assert second.status == "completed"
        assert first.usage.input_tokens_details.cached_tokens == 0
        assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens

    def test_a_tool_loop_on_messages(self, client):
        client, tools = messages.MessagesClient(client.base_url), [messages.TIDE]
        first = client.create_message(QUESTION, stream=True, tools=tools, temperature=0, max_tokens=60)
        assert (messages.get_blocks(first), first.stop_reason) == ([("tool_use", {"port": "Oban"})], "tool_use")

        result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": '{"high_tide": "06:10"}'}
        history = [*QUESTION, first.to_param(), {"role": "user", "content": [result]}]
        second = client.create_message(history, tools=tools, temperature=0, max_tokens=60)
        assert "6:10" in second.content[0].text
        assert second.stop_reason == "end_turn"
        cached, count_tokens = second.usage.cache_read_input_tokens, client.sdk.messages.count_tokens
        assert cached >= first.usage.input_tokens + first.usage.cache_read_input_tokens
        assert (
            cached + second.usage.input_tokens == count_tokens(model="any", messages=history, tools=tools).input_tokens
        )
