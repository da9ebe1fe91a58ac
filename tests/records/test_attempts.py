"""Records of replies that recovery changed."""

from tailrace.records.schema import RecordedToolCall, read_record
from tests.http_client import TIDE_CALL, TIDE_TOOL
from tests.records.recording_server import serve_with_recording

KEY = "sk-secret-0123456789"
UNKNOWN_CALL = f'<tool_call>{{"name": "moon", "arguments": {{"key": "{KEY}"}}}}</tool_call>'


def test_record_holds_and_replays_every_attempt(tmp_path, replay):
    with serve_with_recording(tmp_path, keys=(KEY,)) as client:
        path = client.record_to_file("<think>Hm.", UNKNOWN_CALL, TIDE_CALL, tools=[TIDE_TOOL])
    record = read_record(path)
    [choice] = record.choices
    assert [(attempt.failure, attempt.action) for attempt in choice.attempts] == [
        ("no_answer", "close_reasoning"),
        ("unknown_tool", "feedback"),
        (None, None),
    ]
    prompts = [record.prompt[: attempt.shared_prompt_length] + attempt.prompt_suffix for attempt in choice.attempts]
    assert prompts[:2] == client.engine.prompts[:2]
    assert sum(attempt.completion_tokens for attempt in choice.attempts) == choice.completion_tokens
    assert choice.reply.parts[-1] == RecordedToolCall("tide_table", '{"port": "Oban"}', "complete")
    assert KEY not in path.read_text()
    status, text = replay(path)
    assert status == 0
    for expected in ("Attempt 3 of 3", "Failure  unknown_tool", "no tool named moon", "gives the same reply"):
        assert expected in text


def test_healthy_reply_has_no_attempts(tmp_path):
    with serve_with_recording(tmp_path) as client:
        assert client.record_request(TIDE_CALL, tools=[TIDE_TOOL]).choices[0].attempts == []


def test_retry_that_cannot_start_is_not_an_attempt(tmp_path, replay):
    with serve_with_recording(tmp_path) as client:
        prompt = client.record_request("Hi", tools=[TIDE_TOOL]).prompt
    with serve_with_recording(tmp_path, context_length=len(prompt) + len(UNKNOWN_CALL) + 1) as client:
        record = client.record_request(UNKNOWN_CALL, tools=[TIDE_TOOL])
    assert record.error.code == "recovery_failed"
    assert [(attempt.failure, attempt.action) for attempt in record.choices[0].attempts] == [("unknown_tool", None)]
