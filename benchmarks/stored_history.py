"""Compares the server's CPU time for continuing a stored history with that for receiving the same history whole.

usage: python benchmarks/stored_history.py [TURNS [POSTGRESQL_URL]]
"""

import asyncio
import json
import statistics
import sys
from contextlib import closing
from http.client import HTTPConnection
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from harness.apis import SENTENCE, Json
from harness.processes import Server, start_mock_upstream, start_tailrace
from harness.workloads import Workload
from starlette.datastructures import Headers

from tailrace import Finish, ResponsesWriter, Text
from tailrace.server.auth import AccessPolicy
from tailrace.store.client import Queries, Store
from tailrace.store.entries import History, Turn
from tailrace.store.settings import StoreSettings

ROUND_COUNT = 15
USER_MESSAGE = {"role": "user", "content": Workload(0, 1, literal=SENTENCE).format_as_text()}


def store_chain(location: str, turn_count: int) -> tuple[list[Json], str | None]:
    """Store a chain directly, since the server would render every prefix of it. Returns its items and last id."""

    def save_turns(queries: Queries) -> tuple[list[Json], str | None]:
        items, previous_id = [], None
        for _ in range(turn_count):
            response = ResponsesWriter("hermes", model="mock").body([Text(SENTENCE), Finish("stop")])
            queries.responses.save_turn(Turn(History(response_id=previous_id), [USER_MESSAGE], response))
            items += [USER_MESSAGE, *response["output"]]
            previous_id = response["id"]
        return items, previous_id

    with closing(Store(StoreSettings(location))) as store:
        return asyncio.run(store.write(AccessPolicy().identify_owner(Headers()), save_turns))


def post_json(server: Server, path: str, body: Json) -> Json:
    with closing(HTTPConnection(urlsplit(server.url).netloc)) as connection:
        connection.request("POST", f"/v1/{path}", json.dumps(body))
        response = json.load(connection.getresponse())
    assert not response.get("error"), response
    return response


def compare_cpu_time(turn_count: int, location: str) -> None:
    items, previous_id = store_chain(location, turn_count)
    request_count = max(3, 50 // turn_count)  # per sample, since the CPU clock has ticks of 10 ms
    flags = ("--context-length", "1000000", "--store", location)
    with start_mock_upstream() as upstream, start_tailrace(upstream, *flags) as server:
        conversation_id = post_json(server, "conversations", {"items": items})["id"]
        bodies = {
            "whole": {"input": [*items, USER_MESSAGE]},
            "whole, store: false": {"input": [*items, USER_MESSAGE], "store": False},
            "previous_response_id": {"input": [USER_MESSAGE], "previous_response_id": previous_id},
            "conversation": {"input": [USER_MESSAGE], "conversation": conversation_id},  # it grows with each request
        }
        prompt_lengths = {post_json(server, "responses/input_tokens", body)["input_tokens"] for body in bodies.values()}
        assert len(prompt_lengths) == 1
        seconds = {name: [] for name in bodies}
        for _ in range(ROUND_COUNT):
            for name, body in bodies.items():
                start = server.get_cpu_seconds()
                for _ in range(request_count):
                    post_json(server, "responses", body)
                seconds[name].append((server.get_cpu_seconds() - start) / request_count)
    print(f"{turn_count} turns, {prompt_lengths.pop()} tokens")
    for name, samples in seconds.items():
        ratios = [sample / baseline for sample, baseline in zip(samples, seconds["whole"], strict=True)]
        print(f"{name:22} {statistics.median(samples) * 1000:6.1f} ms  {statistics.median(ratios):.2f} of whole")


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        compare_cpu_time(int(sys.argv[1]) if sys.argv[1:] else 1000, (sys.argv[2:] or [f"{directory}/store"])[0])
