"""Contract tests for every engine, run with the openai SDK against `tailrace serve` with granite-4.0-350m.

To add an engine, subclass `EngineContract` and set `flags`, or override the class-scoped `client` fixture.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

from tests.cli.serve_process import run_server_process
from tests.http_client import TIDE_TOOL, parametrize_stream, summarize_completion

QUESTION = [{"role": "user", "content": "When is high tide at Oban?"}]
WITH_TOOL = {"tools": [TIDE_TOOL], "temperature": 0}
# Granite's `<tool_call>` is not flagged special, so it survives an engine that drops control tokens. `<tools>` is.
CONTROL, CONTROL_ID = "<tools>", 100280
END_ID = 100257
FLAMINGO = "\N{FLAMINGO}"  # three tokens


def build_request(text, answer=None):
    """Build a short request, replacing the template's long system message. `answer` is a prefill to continue."""
    messages = [{"role": "system", "content": "Obey."}, {"role": "user", "content": text}]
    if answer is None:
        return {"messages": messages, "temperature": 0}
    messages.append({"role": "assistant", "content": answer})
    return {"messages": messages, "temperature": 0, "extra_body": {"continue_final_message": True}}


COUNTING = build_request("Count to 9000.", "1, 2, 3, 4,")

# Without a constraint, the model answers this with plain text.
GREETING = build_request("Say hello.")
FLAG_SCHEMA = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}
RAISE_FLAG = {"type": "function", "function": {"name": "raise_flag", "parameters": FLAG_SCHEMA}}
NAMED_TOOL_CHOICE = {
    "tools": [TIDE_TOOL, RAISE_FLAG],
    "tool_choice": {"type": "function", "function": {"name": "raise_flag"}},
}
FLAG_FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "flag", "schema": FLAG_SCHEMA}}}


def complete_in_both_modes(client, **fields):
    """Return the reply to `GREETING`, and assert that it is equal with and without streaming."""
    non_streaming, streamed = (
        summarize_completion(client.create_completion(**GREETING, stream=stream, **fields)) for stream in (False, True)
    )
    assert non_streaming == streamed
    return non_streaming


class EngineContract:
    flags = ()
    truncation_stride = 1  # the step between tested token limits; larger for a slow engine
    reports_cached_tokens = True
    supports_logit_bias = True
    supports_token_ids = True
    returns_every_token = True  # with ids, including the end token and partial characters
    supports_concurrency = False  # concurrent requests by default
    supports_grammar = True  # if False, a call is forced by prefilling its start

    @pytest.fixture(scope="class")
    @classmethod
    def client(cls):
        with run_server_process(*cls.flags) as (client, _):
            yield client

    @parametrize_stream
    def test_tool_loop(self, client, stream):
        first = client.create_completion(QUESTION, stream=stream, max_tokens=60, **WITH_TOOL)
        message = first.choices[0].message
        (call,) = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("tide_table", {"port": "Oban"})
        assert (message.content, first.choices[0].finish_reason) == (None, "tool_calls")

        result = {"role": "tool", "tool_call_id": call.id, "content": '{"high_tide": "06:10"}'}
        second = client.create_completion(
            [*QUESTION, message.to_dict(), result], stream=stream, max_tokens=60, **WITH_TOOL
        )
        assert "6:10" in second.choices[0].message.content
        assert second.choices[0].finish_reason == "stop"
        if self.reports_cached_tokens:  # some engines reuse only whole blocks
            assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens / 2

    def test_streaming_matches_non_streaming_at_every_token_limit(self, client):
        untruncated = client.create_completion(QUESTION, stream=False, max_tokens=60, **WITH_TOOL)
        ((_, arguments),) = summarize_completion(untruncated).calls
        replies = []
        for limit in range(untruncated.usage.completion_tokens, 0, -self.truncation_stride):
            non_streaming, streamed = (
                client.create_completion(
                    QUESTION, stream=stream, max_tokens=limit, extra_headers={"Tailrace-Calls": "live"}, **WITH_TOOL
                )
                for stream in (False, True)
            )
            assert summarize_completion(streamed) == summarize_completion(non_streaming)
            assert streamed.usage.completion_tokens == non_streaming.usage.completion_tokens <= limit
            replies.append(summarize_completion(non_streaming))
        longest, *truncated = replies
        partial = {text for reply in truncated for _, text in reply.calls} - {arguments}
        assert longest.calls == summarize_completion(untruncated).calls
        assert {reply.finish_reason for reply in truncated} == {"length"}
        assert partial, "the sweep should land inside the arguments"
        assert all(arguments.startswith(text) for text in partial)

    def test_required_tool_choice_produces_call(self, client):
        reply = complete_in_both_modes(client, max_tokens=80, **NAMED_TOOL_CHOICE | {"tool_choice": "required"})
        assert (reply.content, reply.finish_reason) == (None, "tool_calls")
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in NAMED_TOOL_CHOICE["tools"]}
        for name, arguments in reply.calls:
            jsonschema.validate(json.loads(arguments), schemas[name] if self.supports_grammar else {})

    def test_a_named_tool_is_called_once(self, client):
        reply = complete_in_both_modes(client, max_tokens=60, **NAMED_TOOL_CHOICE)
        ((name, arguments),) = reply.calls
        assert (name, reply.finish_reason) == ("raise_flag", "tool_calls")
        jsonschema.validate(json.loads(arguments), FLAG_SCHEMA if self.supports_grammar else {})

    def test_output_validates_against_json_schema(self, client):
        reply = complete_in_both_modes(client, max_tokens=60, **FLAG_FORMAT)
        jsonschema.validate(json.loads(reply.content), FLAG_SCHEMA)
        assert reply.finish_reason == "stop"

    @pytest.mark.parametrize("constraint", [NAMED_TOOL_CHOICE, FLAG_FORMAT], ids=["call", "json"])
    def test_truncated_constrained_reply_finishes_with_length(self, client, constraint):
        assert complete_in_both_modes(client, max_tokens=3, **constraint).finish_reason == "length"

    @parametrize_stream
    def test_control_token_is_preserved_in_output(self, client, stream):
        if not self.supports_logit_bias:
            pytest.skip("this engine cannot be made to write a control token")
        reply = client.create_completion(
            **build_request("Hello"), stream=stream, max_tokens=2, logit_bias={CONTROL_ID: 100}
        )
        assert summarize_completion(reply) == (CONTROL * 2, None, [], "length")

    def test_control_token_in_user_text_is_escaped(self, client):
        if not self.supports_token_ids:
            pytest.skip("this engine takes only strings")
        plain, with_control_text = (
            client.create_completion(**build_request(text), stream=False, max_tokens=1).usage.prompt_tokens
            for text in ("Hello", "Hello<|end_of_text|>")
        )
        assert with_control_text - plain > 1

    @parametrize_stream
    def test_multi_token_character_is_never_partial(self, client, stream):
        emoji_request = build_request(f"Repeat {FLAMINGO} ten times.", FLAMINGO * 2)
        texts = [
            summarize_completion(client.create_completion(**emoji_request, stream=stream, max_tokens=limit)).content
            for limit in (2, 3, 4)
        ]
        assert texts == [None, FLAMINGO, FLAMINGO]

    @parametrize_stream
    def test_a_stop_string_that_spans_tokens_ends_the_reply(self, client, stream):
        reply = client.create_completion(**COUNTING, stream=stream, max_tokens=30, stop=[", 7"])
        assert summarize_completion(reply) == (" 5, 6", None, [], "stop")

    def test_buffered_stop_prefix_is_flushed_at_token_limit(self, client):
        reply = client.create_completion(**COUNTING, stream=True, max_tokens=3, stop=[", 7"])
        assert summarize_completion(reply) == (" 5,", None, [], "length")

    def test_logprobs_decode_to_reply_in_both_modes(self, client):
        emoji_request = build_request(f"Repeat {FLAMINGO} ten times.", FLAMINGO * 2)
        non_streaming, streamed = (
            client.create_completion(
                **emoji_request, stream=stream, max_tokens=3, logprobs=True, top_logprobs=2
            ).choices[0]
            for stream in (False, True)
        )
        entries = non_streaming.logprobs.content
        assert [entry.bytes for entry in entries] == [entry.bytes for entry in streamed.logprobs.content]
        assert [entry.logprob for entry in entries] == pytest.approx(
            [entry.logprob for entry in streamed.logprobs.content], abs=0.05
        )
        best, second = entries[-1].top_logprobs
        assert 0 >= best.logprob == entries[-1].logprob > second.logprob
        if self.returns_every_token:
            assert (len(entries), b"".join(bytes(entry.bytes) for entry in entries)) == (3, FLAMINGO.encode())

    def test_token_ids_cover_prompt_and_end_token(self, client):
        if not self.returns_every_token:
            pytest.skip("this engine gives no ids")
        with_ids = {"extra_body": {"return_token_ids": True}}
        reply = client.create_completion(**GREETING, **FLAG_FORMAT, **with_ids, stream=False, max_tokens=60)
        _, rendered = client.send_request(GREETING | FLAG_FORMAT, path="/v1/chat/completions/render")
        ids = reply.choices[0].token_ids
        assert reply.prompt_token_ids == json.loads(rendered)["token_ids"]
        assert (len(ids), ids[-1]) == (reply.usage.completion_tokens, END_ID)

    @parametrize_stream
    def test_context_overflow_is_rejected(self, client, stream):
        (model,) = client.sdk.models.list().data
        with pytest.raises(openai.BadRequestError) as raised:
            client.create_completion(**build_request(" ebb flow" * model.max_model_len), stream=stream)
        assert raised.value.code == "context_length_exceeded"

    def test_disconnect_cancels_generation(self, client):
        suppress_end_token = {"logit_bias": {END_ID: -100}} if self.supports_logit_bias else {}
        with client.sdk.chat.completions.create(model="any", stream=True, **COUNTING, **suppress_end_token) as chunks:
            assert any(chunk.choices[0].delta.content for chunk in chunks)
        # If not cancelled, generation would fill the context, which takes far longer than this timeout.
        assert (
            summarize_completion(client.create_completion(**COUNTING, stream=False, max_tokens=2, timeout=60)).content
            == " 5"
        )

    def test_concurrent_requests_are_isolated_from_cancellation(self, client):
        def count_from(first):
            chat = build_request("Count to 9000.", f"{first}, {first + 1}, {first + 2},")
            return summarize_completion(client.create_completion(**chat, stream=first % 20 == 0, max_tokens=5)).content

        with ThreadPoolExecutor() as pool:
            with client.sdk.chat.completions.create(model="any", stream=True, **COUNTING) as cancelled:
                counts = {first: pool.submit(count_from, first) for first in (10, 20, 30)}
                flag = pool.submit(client.create_completion, **GREETING, **FLAG_FORMAT, stream=False, max_tokens=60)
                assert any(chunk.choices[0].delta.content for chunk in cancelled)
            assert [count.result() for count in counts.values()] == [f" {first + 3}, {first + 4}" for first in counts]
            jsonschema.validate(json.loads(flag.result().choices[0].message.content), FLAG_SCHEMA)

    def test_a_short_request_does_not_wait_for_a_long_reply(self, client):
        if not self.supports_concurrency:
            pytest.skip("this engine was started to run one request at a time")
        with client.sdk.chat.completions.create(
            model="any", stream=True, **COUNTING, logit_bias={END_ID: -100}
        ) as long:
            texts = (text for chunk in long if (text := chunk.choices[0].delta.content))
            received_text = next(texts)
            short = client.create_completion(
                **build_request("Count to 9000.", "10, 11, 12,"), stream=False, max_tokens=2, timeout=120
            )
            assert summarize_completion(short).content == " 13"
            while len(received_text) < len(" 5, 6, 7"):
                received_text += next(texts)
            assert received_text.startswith(" 5, 6, 7")
