"""Each action of recovery, and each of its limits."""

import json

import openai
import pytest

import tailrace
from tailrace.backends.raw.backend import RawBackend
from tailrace.backends.recovery.placeholder import SYNTAX_ERROR
from tailrace.dialects.writer import write_calls
from tailrace.models.model import Defaults
from tailrace.parsing.reply import Call
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tests.http_client import HELLO, Client, make_model, parametrize_stream, serve_scripted
from tests.recovery.engines import QueueEngine
from tests.recovery.harness import APIS, TOOLS, request_reply, serve_raw, write_call
from tests.repair.streams import make_call_chunk, make_chunk, make_text_chunks
from tests.repair.upstream import make_error_response
from tests.server.harness import wait_until

READ_A, READ_B = write_call("read", path="a"), write_call("read", path="b")
CALL_A, CALL_B = ("read", {"path": "a"}), ("read", {"path": "b"})
NO_PATH, UNKNOWN = write_call("read", limit=1), write_call("browse", url="a")
UNPARSABLE = '<tool_call>\n{"name": "read", "arguments": {"path": "a'
DUPLICATE_KEY = '<tool_call>\n{"name": "read", "arguments": {"path": "a", "path": "b"}}\n</tool_call>'


def run_turn(client, *outputs, **options):
    client.engine.queue_outputs(*outputs)
    return request_reply(client, **options)


def get_prompt(job):
    return json.dumps(job["messages"]) if isinstance(job, dict) else job.prompt


# Rewind


def test_rewind_keeps_earlier_output_and_applies_one_grammar(client):
    reply = run_turn(client, f"<think>Hm.</think>Look:\n{READ_B}\n{UNPARSABLE}", READ_A)
    first, second = client.engine.jobs
    assert second.prompt == f"{first.prompt}<think>Hm.</think>Look:\n{READ_B}\n"
    assert ("read" in second.grammar, "shell" in second.grammar, first.grammar) == (True, False, "")
    assert reply[:3] == ("Look:", [CALL_B, CALL_A], [("rewind", "invalid_call")])


@pytest.mark.parametrize("dialect", ["harmony", "deepseek-v3.1", "mistral", "glm", "kimi-k2", "gemma4"])
def test_rewind_starts_where_the_grammar_starts(dialect):
    call = write_calls(tailrace.get_dialect(dialect), [Call("read", '{"path": "abc"}')])
    with serve_raw(dialect) as client:
        assert run_turn(client, call[: call.index("abc") + 1], call).calls == [("read", {"path": "abc"})]
        assert client.engine.jobs[1].prompt == client.engine.jobs[0].prompt
        assert client.engine.jobs[1].grammar


@pytest.mark.parametrize("later_call", [READ_B, DUPLICATE_KEY, f"{READ_B}\nDone."])
def test_rewind_admits_later_calls_to_the_same_tool(client, later_call):
    run_turn(client, DUPLICATE_KEY, READ_A)
    single_call_grammar = client.engine.jobs[1].grammar
    reply = run_turn(client, f"{DUPLICATE_KEY}\n{later_call}", READ_A + READ_B)
    assert reply[1:3] == ([CALL_A, CALL_B], [("rewind", "invalid_call")])
    assert client.engine.jobs[1].grammar not in ("", single_call_grammar)


@pytest.mark.parametrize(
    "later_call", [write_call("write", path="a", content="b"), DUPLICATE_KEY.replace("read", "write"), UNKNOWN]
)
def test_later_call_to_another_tool_gets_feedback(client, later_call):
    assert run_turn(client, f"{DUPLICATE_KEY}\n{later_call}", READ_A).notices == [("feedback", "invalid_call")]
    assert "The calls after it were not run" in client.engine.jobs[1].prompt


def test_failed_rewind_is_followed_by_feedback(client):
    notices = run_turn(client, UNPARSABLE, UNPARSABLE, READ_A).notices
    assert notices == [("rewind", "invalid_call"), ("feedback", "invalid_call")]


def test_engine_without_grammar_gets_feedback():
    with serve_raw(engine=QueueEngine(notation=None)) as client:
        assert run_turn(client, UNPARSABLE, READ_A)[1:3] == ([CALL_A], [("feedback", "invalid_call")])


def test_value_that_quotes_tags_gets_no_grammar(get_client):
    client = get_client("raw", "qwen3-coder")
    call = "<tool_call>\n<function=write>\n<parameter=path>\na\n</parameter>\n<parameter=content>\nWrite <tool_call> or"
    assert run_turn(client, call, "No.").notices == [("feedback", "ambiguous_call")]
    assert not client.engine.jobs[1].grammar


# Resampling


def test_schema_violation_is_resampled_before_feedback(any_client):
    reply = run_turn(any_client, NO_PATH, NO_PATH, READ_A)
    assert reply[1:3] == ([CALL_A], [("resample", "schema_violation"), ("feedback", "schema_violation")])
    first, second, third = map(get_prompt, any_client.engine.jobs)
    assert first == second
    assert third.count("Error: invalid arguments.") == 1


@pytest.mark.parametrize(
    ("output", "temperature"), [(NO_PATH, 0), (f"Reading.\n{NO_PATH}", 1), (f"{READ_B}\n{NO_PATH}", 1)]
)
def test_schema_violation_is_not_resampled_if_greedy_or_partly_sent(any_client, output, temperature):
    assert run_turn(any_client, output, READ_A, temperature=temperature).notices == [("feedback", "schema_violation")]


def test_resampled_call_adds_no_second_reasoning(any_client):
    any_client.engine.queue_outputs(f"<think>First.</think>{NO_PATH}", f"<think>Second.</think>{READ_A}")
    reply = any_client.create_completion(stream=False, tools=TOOLS)
    message = reply.choices[0].message
    assert (message.tool_calls[0].function.arguments, reply.tailrace["notices"][0]["kind"]) == (
        '{"path": "a"}',
        "resample",
    )
    assert ("First." in message.to_json(), "Second." in message.to_json()) == (True, False)


# Feedback


@parametrize_stream
@pytest.mark.parametrize("api", APIS)
def test_client_sees_neither_failed_call_nor_apology(any_client, api, stream):
    retry = f"<think>It failed.</think>Sorry.{READ_A}{READ_B}"
    reply = run_turn(any_client, f"Reading.\n{READ_A}\n{NO_PATH}\n{READ_B}", retry, api=api, stream=stream)
    assert reply[:2] == ("Reading.", [CALL_A, CALL_B])
    prompt = get_prompt(any_client.engine.jobs[1])
    assert "The required parameter path is missing." in prompt
    assert "The calls after it were not run" in prompt


def test_answer_after_feedback_starts_a_paragraph(any_client):
    reply = run_turn(any_client, f"Browsing.{UNKNOWN}", "I cannot.")
    assert reply[:3] == ("Browsing.\n\nI cannot.", [], [("feedback", "unknown_tool")])
    assert "no tool named browse. The available tools are: read, write" in get_prompt(any_client.engine.jobs[1])


@pytest.mark.parametrize(
    "answer",
    [
        f"```\n{UNKNOWN}\n```\nLike that.",
        f"For example:\n```xml\n{UNKNOWN}\n```\nLike that.",
        "Write `<tool_call>` first.",
        "<tool_call> starts a call.",
        "A call starts with <tool_call> and has JSON.",
        "I will now call read(path='a'):",
    ],
)
def test_plain_answer_is_never_retried(any_client, answer):
    assert run_turn(any_client, answer).content == answer
    assert len(any_client.engine.jobs) == 1


# Reasoning and empty replies


def test_unfinished_reasoning_is_closed_and_continued(client):
    reply = run_turn(client, "<think>Hm.", "\n\nDone.")
    assert client.engine.jobs[1].prompt == client.engine.jobs[0].prompt + "<think>Hm.\n</think>\n\n"
    assert (reply.content, reply.notices[-1]) == ("Done.", ("close_reasoning", "no_answer"))


def test_reasoning_loop_is_interrupted(any_client):
    reply = run_turn(any_client, ("<think>" + "Check it again. " * 2000, "length"), READ_A, max_tokens=15_000)
    assert (reply.content, reply.calls, reply.notices[-1][1]) == ("", [CALL_A], "reasoning_loop")
    assert reply.output_tokens < 2000 or not isinstance(any_client.engine, QueueEngine)  # an upstream sends it at once


def test_repetition_in_content_and_arguments_is_kept(client):
    text = "Row of a file. " * 400
    assert run_turn(client, text + write_call("write", path="a", content=text))[:3] == (
        text.strip(),
        [("write", {"path": "a", "content": text})],
        [],
    )


@parametrize_stream
def test_reasoning_leaves_tokens_for_an_answer(client, stream):
    reply = run_turn(client, "<think>" + " ".join(map(str, range(500))), "Done.", max_tokens=200, stream=stream)
    assert (reply.content, reply.is_truncated, client.engine.jobs[1].max_tokens) == ("Done.", False, 50)


def test_empty_reply_is_sampled_again_with_another_seed(any_client):
    assert run_turn(any_client, "\n", "Done.", seed=5)[:3] == ("Done.", [], [("resample", "empty_reply")])
    seeds = [job["seed"] if isinstance(job, dict) else job.sampling.seed for job in any_client.engine.jobs]
    assert seeds[0] == 5 != seeds[1]


def test_greedy_empty_reply_changes_the_prompt(any_client):
    assert run_turn(any_client, "", "Done.", temperature=0).notices == [("feedback", "empty_reply")]


def test_reply_emptied_by_stop_string_is_not_retried(client):
    assert run_turn(client, "END of it", stop=["END"])[:3] == ("", [], [])


# Repeated calls


@parametrize_stream
def test_call_loop_is_stopped_and_distinct_calls_are_kept(any_client, stream):
    reply = run_turn(any_client, READ_A * 2 + READ_B + READ_A * 100, stream=stream)
    assert (reply.calls, reply.is_truncated, len(any_client.engine.jobs)) == ([CALL_A, CALL_B], False, 1)
    assert reply.output_tokens < 1000


def test_intended_repeats_keep_their_order(any_client):
    assert run_turn(any_client, READ_A * 2 + READ_B)[1:3] == ([CALL_A, CALL_A, CALL_B], [])


@pytest.mark.parametrize("call", [NO_PATH, DUPLICATE_KEY])
def test_loop_of_invalid_calls_is_stopped(client, call):
    reply = run_turn(client, call * 200, READ_A)
    assert (reply.calls, reply.output_tokens < 1000) == ([CALL_A], True)


# Structured answers


def build_list_format(**keywords):
    schema = {"type": "array", "items": {"type": "integer"}, **keywords}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": schema}}, "tools": []}


@parametrize_stream
def test_structured_answer_is_retried_before_it_is_sent(client, stream):
    reply = run_turn(client, "[1, 1]", "[1, 2]", stream=stream, **build_list_format(uniqueItems=True))
    assert reply.content == "[1, 2]"


@pytest.mark.parametrize(("keywords", "job_count"), [({"uniqueItems": True}, 3), ({"maxItems": 1}, 1)])
def test_invalid_structured_answer_is_an_error_that_sdks_do_not_retry(client, keywords, job_count):
    client.engine.queue_outputs("[1, 1]")
    with pytest.raises(openai.InternalServerError, match="does not match its schema"):
        client.sdk.with_options(max_retries=2).chat.completions.create(
            model="any", messages=HELLO, **build_list_format(**keywords)
        )
    assert len(client.engine.jobs) == job_count


# When the retries run out


def test_schema_violation_is_finally_sent_as_written(any_client):
    reply = run_turn(any_client, NO_PATH)
    assert (reply.calls, reply.notices[-1]) == ([("read", {"limit": 1})], ("not_recovered", "schema_violation"))
    assert len(any_client.engine.jobs) == 3


def test_unparsable_call_is_finally_replaced_by_a_placeholder(any_client):
    assert run_turn(any_client, UNPARSABLE)[:2] == ("", [("read", {"tailrace_error": SYNTAX_ERROR})])


@parametrize_stream
@pytest.mark.parametrize("output", [UNKNOWN, "", "<think>Hm.</think>", UNPARSABLE])
def test_turn_with_no_safe_form_is_an_error(any_client, output, stream):
    tools = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
    any_client.engine.queue_outputs(output)
    with pytest.raises(openai.APIError, match="No attempt succeeded"):
        request_reply(any_client, stream=stream, tools=tools)


def test_valid_calls_survive_a_failure_that_is_not_recovered(any_client):
    assert run_turn(any_client, READ_A + UNKNOWN)[:2] == ("", [CALL_A])


def test_feedback_that_exceeds_the_context_ends_the_retries(client):
    run_turn(client, "Done.")
    with serve_raw(context_length=len(client.engine.jobs[0].prompt) + 60) as small_client:
        assert run_turn(small_client, NO_PATH, temperature=0).notices == [("not_recovered", "schema_violation")]


# Limits


@pytest.mark.parametrize(("header", "job_count"), [("0", 1), ("1", 2), ("9", 3)])
def test_header_lowers_the_retry_limit(any_client, header, job_count):
    run_turn(any_client, NO_PATH, extra_headers={"Tailrace-Max-Retries": header})
    assert len(any_client.engine.jobs) == job_count


@pytest.mark.parametrize("header", ["-1", "two", "1.5"])
def test_invalid_header_is_rejected(client, header):
    with pytest.raises(openai.BadRequestError, match="Tailrace-Max-Retries"):
        run_turn(client, READ_A, extra_headers={"Tailrace-Max-Retries": header})


def test_live_call_is_not_retried(any_client):
    assert run_turn(any_client, NO_PATH, extra_headers={"Tailrace-Calls": "live"})[1:3] == (
        [("read", {"limit": 1})],
        [],
    )


def test_live_call_follows_a_retried_empty_reply(any_client):
    assert run_turn(any_client, "", READ_A, extra_headers={"Tailrace-Calls": "live"}).calls == [CALL_A]


def test_usage_counts_every_attempt_and_the_limit_only_what_was_sent(client):
    counts = [
        run_turn(client, output, extra_headers={"Tailrace-Max-Retries": "0"}).output_tokens
        for output in (NO_PATH, READ_A)
    ]
    client.engine.queue_outputs(f"One two three{NO_PATH}", READ_A)
    usage = client.create_completion(stream=False, tools=TOOLS, max_tokens=50).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(client.engine.jobs[0].prompt), 3 + sum(counts))
    assert client.engine.jobs[1].max_tokens == 47


@pytest.mark.parametrize("fields", [{"logprobs": True}, {"extra_body": {"return_token_ids": True}}])
def test_trainer_gets_what_was_sampled_unless_it_asks_for_retries(fields):
    as_string = write_call("read", path="a", limit="8")
    with serve_scripted(calls="whole", max_retries=2) as client:
        client.engine.add(as_string, NO_PATH, READ_A)
        assert request_reply(client, **fields).calls == [("read", {"path": "a", "limit": "8"})]
        assert request_reply(client, extra_headers={"Tailrace-Max-Retries": "2"}, **fields).calls == [CALL_A]


def test_exact_history_turns_recovery_off():
    with serve_raw(defaults=Defaults(history_bytes=2**20)) as client:
        assert run_turn(client, NO_PATH, READ_A).calls == [("read", {"limit": 1})]


def test_each_choice_recovers_by_itself(client):
    client.engine.queue_outputs(NO_PATH, READ_A)
    choices = client.create_completion(stream=False, tools=TOOLS, n=2).choices
    assert [choice.message.tool_calls[0].function.arguments for choice in choices] == ['{"path": "a"}'] * 2


def test_retry_sends_keep_alives_and_is_cancelled_with_its_request():
    engine = QueueEngine()
    engine.queue_outputs(NO_PATH, None)
    app = create_app(RawBackend(make_model(engine, context_length=100_000)), keep_alive_seconds=0.01)
    with serve_in_background(app) as url:
        with Client(url).open_connection({"messages": HELLO, "tools": TOOLS, "stream": True}) as connection:
            response = connection.getresponse()
            wait_until(lambda: len(engine.jobs) == 2)
            assert sum(response.readline().startswith(b":") for _ in range(20)) > 5
            assert engine.open_job_count == 1
            response.close()
        wait_until(lambda: engine.open_job_count == 0)


def test_stalled_retry_times_out():
    with serve_raw(stall_seconds=0.2) as client, pytest.raises(openai.APIError, match="sent nothing"):
        run_turn(client, NO_PATH, None, stream=True)


def test_actions_are_counted_in_metrics():
    with serve_raw() as client:
        run_turn(client, UNKNOWN, write_call("read", path="a", limit="8"))
        _, metrics = client.send_request(None, path="/metrics", method="GET")
    for labels in ('action="feedback",failure="unknown_tool"', 'action="conversion",failure="wrong_type"'):
        assert f'tailrace_recoveries_total{{{labels},model="test"}} 1.0' in metrics.decode()


# A proxied Chat stream


def test_healthy_proxied_reply_has_the_same_bytes(proxy_client):
    chunks = [*make_text_chunks("Look."), make_call_chunk('{"path": "a"}', "read", id="x"), make_chunk("tool_calls")]
    body = {"messages": HELLO, "tools": TOOLS, "stream": True}
    responses = set()
    for max_retries in "02":
        proxy_client.engine.queue_outputs(chunks)
        responses.add(proxy_client.send_request(body, headers={"Tailrace-Max-Retries": max_retries}))
    assert [status for status, _ in responses] == [200]


@pytest.mark.parametrize("arguments", ['{"limit": 1}', '{"path": "a" "b"}'])
def test_upstream_parsed_call_gets_feedback_and_keeps_vendor_fields(proxy_client, arguments):
    proxy_client.engine.queue_outputs(
        [make_chunk(reasoning="Hm."), make_call_chunk(arguments, "read", id="bad"), make_chunk("tool_calls")],
        [make_call_chunk('{"path": "a"}', "read", id="good", signature="s"), make_chunk("tool_calls")],
    )
    reply = proxy_client.chat(tools=TOOLS)
    [call] = reply.choices[0].message.tool_calls
    assert (call.id, call.signature, reply.choices[0].message.reasoning) == ("good", "s", "Hm.")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (100, 14)


def test_feedback_adapts_to_a_provider_that_rejects_a_user_message_after_a_tool_result(proxy_client):
    upstream = proxy_client.engine
    upstream.queue_outputs(NO_PATH, READ_A)
    build_reply = upstream.reply

    def check_roles(body):
        is_rejected = [message["role"] for message in body["messages"][-2:]] == ["tool", "user"]
        return make_error_response(400, "Unexpected role 'user' after 'tool'") if is_rejected else build_reply(body)

    upstream.reply = check_roles
    assert request_reply(proxy_client).calls == [CALL_A]


def test_refusal_is_an_answer(proxy_client):
    proxy_client.engine.queue_outputs([make_chunk(refusal="No."), make_chunk("stop")])
    assert (proxy_client.chat().choices[0].message.refusal, len(proxy_client.engine.jobs)) == ("No.", 1)
