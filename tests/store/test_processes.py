"""The store under `tailrace serve`: workers, restarts, several servers and signals."""

import json
import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest
from websockets.exceptions import ConnectionClosed

from tests.responses_client import open_websocket, receive_events
from tests.server.harness import wait_until


def continue_chain(client, previous_id, **fields):
    return client.sdk.responses.create(
        model="any", input="Next", previous_response_id=previous_id, max_output_tokens=1, **fields
    )


def count_input_items(client, response_id):
    return len(list(client.sdk.responses.input_items.list(response_id, limit=100)))


def test_two_servers_continue_one_chain_and_sigkill_loses_nothing(start_server, location):
    with start_server("--store", location) as left, start_server(TAILRACE_STORE=location) as right:
        clients, chain = [left.client, right.client], [None]
        for turn in range(4):
            chain.append(continue_chain(clients[turn % 2], chain[-1]).id)
        received_ids = []

        def stream_until_killed():
            with suppress(openai.APIConnectionError, ConnectionError):
                while True:
                    with continue_chain(clients[0], chain[-1], stream=True) as events, suppress(Exception):
                        received_ids.extend(e.response.id for e in events if e.type == "response.incomplete")

        with ThreadPoolExecutor() as executor:
            streams = [executor.submit(stream_until_killed) for _ in range(4)]
            try:
                wait_until(lambda: len(received_ids) >= 8)
            finally:
                left.process.kill()
        assert [stream.result() for stream in streams] == [None] * 4
        assert {count_input_items(clients[1], response_id) for response_id in received_ids} == {9}


def test_workers_share_a_private_file_that_is_removed(start_server, tmp_path):
    with start_server("--workers", 2) as server:
        (directory,) = tmp_path.glob("tailrace-store-*")
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700
        response_id = None
        for paused_worker in server.workers:  # so that the other worker must accept the connection
            paused_worker.suspend()
            response_id = continue_chain(server.client, response_id).id
            paused_worker.resume()
        assert count_input_items(server.client, response_id) == 3
        os.kill(server.process.pid, signal.SIGKILL)
        wait_until(lambda: not directory.exists())


def test_sigterm_lets_a_websocket_turn_finish(start_server):
    with start_server() as server, open_websocket(server.client) as connection:
        connection.send(json.dumps({"type": "response.create", "input": "Hello", "max_output_tokens": 30}))
        connection.recv(30)
        server.process.terminate()
        assert receive_events(connection)[-1]["response"]["usage"]["output_tokens"] == 30
        with pytest.raises(ConnectionClosed, match="1012"):
            connection.recv(30)
        server.wait_for_clean_exit()
