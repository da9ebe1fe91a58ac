"""The baseline relay for our HTTP stack: a Starlette route forwards aiohttp's bytes to uvicorn without parsing them."""

import sys
from functools import cached_property

import aiohttp
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tailrace.server.http_server import HttpServer, create_listener, get_listener_url, raise_open_file_limit


class BareRelay:
    def __init__(self, upstream: str) -> None:
        self._url = f"{upstream}/completions"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._session.post(self._url, data=await Request(scope, receive).body()) as response:
            await send({"type": "http.response.start", "status": response.status, "headers": []})
            while data := await response.content.readany():
                await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())


if __name__ == "__main__":
    raise_open_file_limit()
    app = Starlette(routes=[Route("/v1/completions", BareRelay(sys.argv[1]), methods=["POST"])])
    listener = create_listener("127.0.0.1", 0)
    print(f"Base URL {get_listener_url(listener)}/v1", flush=True)
    HttpServer(app).run([listener])
