"""The recovery cases on every API and both backends, streamed and not."""

import json

import pytest

from tests.recovery.harness import APIS, CASES, request_reply

# A loop is interrupted after the socket read that reveals it, so its token count depends on the timing of that read.
LOOP_CASES = ("reasoning-loop", "call-loop")


@pytest.mark.parametrize("backend", ["raw", "chat"])
@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case_ends_as_expected(get_client, backend, api, case):
    client, expected, replies = get_client(backend, case["dialect"]), case["expect"], []
    first_output, retry_output = (case["output"], case["end"]), case.get("retry_output")
    if backend == "raw" and case["id"] == "second-call-invalid":  # a rewind keeps the first call in the prompt
        retry_output = retry_output[retry_output.rindex("<tool_call>") :]
    if backend == "chat" and "body" in case:  # the mock upstream has no token limit
        first_output = case["output"][:200], "length"
    for stream in (False, True):
        client.engine.queue_outputs(first_output, retry_output or first_output)
        reply = request_reply(client, api, stream=stream, tools=case["tools"], **case.get("body", {}))
        replies.append(reply._replace(notices=None))  # the SDKs' stream helpers drop them
        assert len(client.engine.jobs) <= expected["max_requests"]
    if backend == "chat" and case["id"] in LOOP_CASES:
        replies = [each._replace(output_tokens=None) for each in replies]
    assert replies[0] == replies[1]
    if "calls" in expected:
        assert reply.calls == [(call["name"], call["arguments"]) for call in expected["calls"]]
    if "content" in expected:
        assert reply.content == expected["content"]
    if "never_sent" in expected:
        assert expected["never_sent"] not in json.dumps(reply.calls) + reply.content
