import json

import pytest

import tailrace
from tailrace.dialects.serialization import deserialize_dialect, serialize_dialect
from tailrace.errors import SetupError
from tailrace.records.schema import RecordedReasoning, RecordedToolCall, decode_record, encode_record, read_record
from tests.records.recording_server import SAMPLE_PATH

TEXT = SAMPLE_PATH.read_text("utf-8")


def build_modified_record(**overrides):
    return json.dumps(json.loads(TEXT) | overrides).encode()


def test_version_1_record_loads_and_replays(replay):
    record = read_record(SAMPLE_PATH)
    assert (record.route, record.request["messages"][0]["role"]) == ("/v1/chat/completions", "user")
    assert record.choices[0].reply.parts == [
        RecordedReasoning("Look it up."),
        RecordedToolCall("tide_table", '{"port": "Oban – north pier"}', "complete"),  # noqa: RUF001
    ]
    status, output = replay(SAMPLE_PATH)
    assert (status, output.splitlines()[-1]) == (0, "Parsed again, the output gives the same reply.")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_record_decodes_in_other_encodings_and_crlf(encoding):
    assert decode_record(TEXT.replace("\n", "\r\n").encode(encoding), "it") == read_record(SAMPLE_PATH)


def test_unknown_field_is_ignored():
    assert decode_record(build_modified_record(novelty=[1]), "it") == read_record(SAMPLE_PATH)


def test_lone_surrogate_round_trips():
    record = decode_record(build_modified_record(prompt="\ud83c"), "it")
    assert decode_record(encode_record(record), "it").prompt == "\ud83c"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is not JSON, or is truncated"),
        (TEXT[:300].encode(), r"is truncated \(line \d+"),
        (TEXT.encode("cp1252"), "it is not UTF-8 text"),
        (b"[" * 100_000, "is not a record"),
        (b'{"messages": []}', 'it has no "tailrace_record"'),
        (build_modified_record(tailrace_record=2, route=None), "version 2, and this release reads 1: upgrade tailrace"),
        (build_modified_record(choices=[{"chunks": [1]}]), r"corrupt record: .*choices\[0\].chunks\[0\]"),
    ],
    ids=["empty", "truncated", "cp1252", "deep", "a request", "newer", "corrupt"],
)
def test_invalid_record_error_states_cause(data, cause):
    with pytest.raises(SetupError, match=f"^the.json .*{cause}"):
        decode_record(data, "the.json")


@pytest.mark.parametrize(
    "dialect",
    [{}, {"block": "Json"}, {"block": "Dialect", "name": "x", "markup": [1]}, {"block": "Dialect", "answer": 3}],
)
def test_corrupt_dialect_is_rejected(dialect):
    with pytest.raises(ValueError, match=r"cannot be read|takes str"):
        deserialize_dialect(dialect)


@pytest.mark.parametrize("dialect", tailrace.all_dialects(), ids=lambda dialect: dialect.name)
def test_dialect_serialization_round_trips(dialect):
    assert deserialize_dialect(serialize_dialect(dialect)) is dialect
    changed = dialect.with_reasoning(tailrace.Span(("<plan>", "<muse>"), "</plan>"))
    assert deserialize_dialect(json.loads(json.dumps(serialize_dialect(changed)))) == changed
