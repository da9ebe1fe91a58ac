"""A mock of llama-swap that follows its source, and proxies `/upstream/NAME/` to a running server."""

import aiohttp
from aiohttp import web

from tests.upstream.mock import MockUpstream


class MockLlamaSwap(MockUpstream):
    def __init__(self, urls_by_name, aliases):
        super().__init__()
        self.requested_models = []  # each of these requests would load its model
        self._urls_by_name = urls_by_name
        first_name = next(iter(urls_by_name))
        entries = [_build_entry(first_name, type="model", aliases=aliases)]
        entries += [_build_entry(alias, type="alias", modelID=first_name) for alias in aliases]
        entries += [_build_entry(name, type="model") for name in urls_by_name if name != first_name]
        self.routes = {"/v1/models": {"data": entries}, "/api/version": {"version": "288", "commit": "abc"}}

    async def _handle_request(self, request):
        name = next((name for name in self._urls_by_name if request.path.startswith(f"/upstream/{name}/")), None)
        if name is None:
            return await super()._handle_request(request)
        self.requested_models.append(name)
        url = self._urls_by_name[name] + request.path.removeprefix(f"/upstream/{name}")
        async with aiohttp.request(request.method, url, params=request.query, data=await request.read()) as upstream:
            response = web.StreamResponse(status=upstream.status, headers={"Content-Type": upstream.content_type})
            await response.prepare(request)
            async for chunk in upstream.content.iter_any():
                await response.write(chunk)
        return response


def _build_entry(name, **metadata):
    return {"id": name, "owned_by": "llama-swap", "status": {"value": "unloaded"}, "meta": {"llamaswap": metadata}}
