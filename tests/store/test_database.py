"""Retention, database failures, startup errors and schema versions."""

import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import openai
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tailrace.errors import SetupError
from tailrace.server.limits import ServerLimits
from tailrace.store import schema
from tailrace.store.client import Store, prepare_store
from tailrace.store.settings import StoreSettings
from tests.responses_client import stream_events, validate_event_stream
from tests.store.servers import get_prompt_lines, get_used_bytes, run_sql, run_turn, serve_with_store

VERSION_1_SAMPLE = Path(__file__).with_name("version_1.sql")
SAMPLE_RESPONSE_ID = "resp_8aCE3m1gx2g4UhlEd1hYELtT"
SAMPLE_ITEM_ID = "msg_aGRKnHz8wJ5hCPQSaQDbIZlK"
SAMPLE_CONVERSATION_ID = "conv_xhUJuxP7X86tbcznKe7L4nCJ"


def is_stored(client, response):
    try:
        return bool(client.sdk.responses.retrieve(response.id))
    except openai.NotFoundError:
        return False


def test_least_recently_used_chain_is_evicted_whole(location):
    with serve_with_store(location, max_mib=0.05) as client:
        active, idle = run_turn(client, "a" * 15_000), run_turn(client, "b" * 15_000)
        idle_child = run_turn(client, "c", previous_response_id=idle.id)
        active_child = run_turn(client, "d", previous_response_id=active.id)
        run_turn(client, "e" * 20_000)
        stored = [is_stored(client, response) for response in (active, active_child, idle, idle_child)]
        assert stored == [True, True, False, False]
        assert get_used_bytes(client) <= 0.05 * 2**20
        with pytest.raises(openai.APIStatusError, match="--store-max-mib") as error:
            run_turn(client, "f" * 40_000, previous_response_id=active.id)
        assert error.value.status_code == 507
        assert is_stored(client, active_child)


def test_history_expires_after_its_last_use(location):
    def advance_days(days):
        run_sql(client, f"UPDATE tailrace_histories SET used_at = used_at - {days * 86_400}")

    with serve_with_store(location) as client:
        idle, continued, referenced = (run_turn(client, text) for text in "abc")
        advance_days(20)
        run_turn(client, [{"id": referenced.output[0].id}], previous_response_id=continued.id)
        advance_days(20)
        assert [is_stored(client, response) for response in (idle, continued, referenced)] == [False, True, True]
        advance_days(20)
        run_turn(client, "d")
        assert run_sql(client, "SELECT count(*) FROM tailrace_responses") == [(1,)]
        assert get_used_bytes(client) < 3000


def test_stored_history_has_the_size_limit_of_a_body():
    with serve_with_store(limits=ServerLimits(max_body_mib=0.01)) as client:
        second = run_turn(client, "b" * 6000, previous_response_id=run_turn(client, "a" * 6000).id)
        with pytest.raises(openai.BadRequestError, match="--max-body-mib"):
            client.sdk.responses.create(model="any", input="c", previous_response_id=second.id)


def test_full_disk_fails_the_response(tmp_path):
    with serve_with_store(str(tmp_path / "store")) as client:
        first = run_turn(client, "One")
        run_sql(client, "PRAGMA max_page_count = 1")  # the file cannot grow, and SQLite reports a full disk
        with pytest.raises(openai.APIStatusError, match="disk of the response store is full") as error:
            run_turn(client, "x" * 50_000)
        assert error.value.status_code == 507
        client.engine.add("Ebb")
        failed = validate_event_stream(stream_events(client, input="x" * 50_000))
        assert (failed["status"], failed["store"]) == ("failed", False)
        assert "is full" in failed["error"]["message"]
        assert run_turn(client, "x" * 50_000, previous_response_id=first.id, store=False).status == "completed"


def test_lost_database_fails_requests_until_it_returns(postgresql, caplog):
    with serve_with_store(postgresql.create_database()) as client:
        first = run_turn(client, "One")
        postgresql.stop()
        try:
            with pytest.raises(openai.InternalServerError, match="store is unavailable"):
                client.sdk.responses.retrieve(first.id)
            with pytest.raises(openai.InternalServerError, match="store is unavailable"):
                run_turn(client, "Lost")
            assert run_turn(client, "Stateless", store=False).status == "completed"
        finally:
            postgresql.start()
        run_turn(client, "Two", previous_response_id=first.id)
        assert get_prompt_lines(client) == ["user: One", "assistant: Ebb", "user: Two"]
    assert postgresql.password not in caplog.text


def test_transaction_fails_after_the_queue_timeout(monkeypatch):
    monkeypatch.setattr("tailrace.store.client._QUEUE_TIMEOUT_SECONDS", -1)
    with serve_with_store() as client, pytest.raises(openai.InternalServerError, match="store is unavailable"):
        client.sdk.conversations.create()


def test_concurrent_servers_migrate_and_append_without_loss(location):
    with ThreadPoolExecutor(8) as executor, serve_with_store(location) as left, serve_with_store(location) as right:
        conversation, _ = executor.map(lambda client: client.sdk.conversations.create(), (left, right))

        def append_item(index):
            items = [{"role": "user", "content": str(index)}]
            (left, right)[index % 2].sdk.conversations.items.create(conversation.id, items=items)

        list(executor.map(append_item, range(24)))
        items = left.sdk.conversations.items.list(conversation.id)
        assert sorted(int(item.content[0].text) for item in items) == list(range(24))
        assert get_used_bytes(left)


def test_migrations_produce_the_declared_schema(location):
    with (
        closing(Store(StoreSettings(location))) as store,
        store.open_database().begin_transaction(is_write=False) as connection,
    ):
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []


def test_version_1_sample_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store")) as connection:
        connection.executescript(VERSION_1_SAMPLE.read_text(encoding="utf-8"))
    with serve_with_store(str(tmp_path / "store"), max_days=float("inf")) as client:
        assert client.sdk.responses.retrieve(SAMPLE_RESPONSE_ID).output_text == "At 06:10."
        run_turn(
            client,
            [{"id": SAMPLE_ITEM_ID}, {"role": "user", "content": "Thanks"}],
            previous_response_id=SAMPLE_RESPONSE_ID,
        )
        assert get_prompt_lines(client) == [
            "user: Marée?",
            'assistant: (Moon) tide_table{"port": "Oban"}',
            "tool: 06:10",
            "assistant: At 06:10.",
            "",
            "Ebb",
            "user: Thanks",
        ]
        assert client.sdk.conversations.retrieve(SAMPLE_CONVERSATION_ID).metadata == {"port": "Oban"}
        run_turn(client, "Again", conversation=SAMPLE_CONVERSATION_ID)
        assert get_prompt_lines(client) == ["user: Hello", "assistant: Ebb", "user: Again"]


def test_newer_schema_is_refused(location):
    with serve_with_store(location) as client:
        run_sql(client, "UPDATE tailrace_schema_version SET version_num = '999'")
    with pytest.raises(SetupError, match="schema is newer"):
        prepare_store(StoreSettings(location))


def test_sqlite_files_are_owner_only(tmp_path):
    with serve_with_store(str(tmp_path / "store")) as client:
        run_turn(client, "One")
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}


@pytest.mark.parametrize(
    ("path", "message"), [("missing/store", "No such file"), (".", "directory"), ("notes.txt", "not a database")]
)
def test_unusable_path_is_a_setup_error(tmp_path, path, message):
    (tmp_path / "notes.txt").write_text("High tide is at 06:10.")
    with pytest.raises(SetupError, match=message):
        prepare_store(StoreSettings(str(tmp_path / path)))
    assert (tmp_path / "notes.txt").read_text() == "High tide is at 06:10."


def test_url_errors_omit_the_password(postgresql):
    url = postgresql.create_database()
    for invalid_url, message in [
        (url.replace(postgresql.password, "hunter2"), "authentication failed"),
        (url.replace(postgresql.password, "a@hunter2"), "%40"),
        ("postgresql://user:hunter2", "not a URL"),
        ("mysql://user:hunter2@127.0.0.1/tides", "starts with postgresql://"),
    ]:
        with pytest.raises(SetupError, match=message) as error:
            prepare_store(StoreSettings(invalid_url))
        assert "hunter2" not in str(error.value)
