"""Several API keys, through the command line."""

import json

import pytest

from tests.server.harness import wait_until

KEYS = {"ci": "key-for-ci-0001", "web": "key-for-web-0002"}


@pytest.mark.parametrize("is_named", [True, False])
def test_each_key_is_reported_by_name_and_sees_only_its_own_data(start_server, chat_upstream, tmp_path, is_named):
    own_key, other_key = KEYS.values()
    config = chat_upstream.table | {"record": "records"} | ({"api-key": KEYS} if is_named else {})
    server = start_server(config, *(() if is_named else ("--api-key", own_key, "--api-key", other_key)))
    name = "ci" if is_named else "key-1"
    assert server.post_chat(key="wrong")[0] == 401

    body = {"model": "first", "input": f"The environment has {other_key}."}
    status, response = server.send_request("POST", "/v1/responses", body, key=own_key)
    assert status == 200

    def list_records(key):
        return server.send_request("GET", "/inspector/status", key=key)[1]["records"]

    (summary,) = wait_until(lambda: list_records(own_key))
    assert list_records(other_key) == []
    for path in (f"/v1/responses/{response['id']}", f"/inspector/records/{summary['name']}"):
        assert [server.send_request("GET", path, key=key)[0] for key in (own_key, other_key)] == [200, 404]

    metrics = server.fetch_metrics(own_key, by_key=True)
    assert metrics["requests_total", name, "/v1/responses", "200"] == 1
    assert metrics["completion_tokens_total", name] == 2
    assert [line["key"] for line in server.read_request_lines() if line["path"] == "/v1/responses"] == [name]
    record_text = (tmp_path / "records" / summary["name"]).read_text()
    assert json.loads(record_text)["key_name"] == name
    assert not [key for key in KEYS.values() if key in f"{record_text}{metrics}{server.read_log()}{server.banner}"]
    server.stop_server()
