"""The routes that read and change stored responses and conversations. None of them runs a model."""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tailrace.apis.request_fields import reject_fields
from tailrace.apis.request_limits import BoundedList
from tailrace.apis.responses.input_items import validate_items
from tailrace.apis.responses.state import resolve_references
from tailrace.apis.responses.stored_items import complete_item
from tailrace.apis.serialization import decode_json, encode_json, encode_openai_error
from tailrace.apis.writer_utils import JsonObject, generate_random_id
from tailrace.errors import RequestError
from tailrace.server.auth import AccessPolicy
from tailrace.server.limits import ConcurrencyLimiter, ServerLimits
from tailrace.server.logs import log_and_convert_error
from tailrace.server.metrics import Metrics
from tailrace.server.request_body import RequestBodyReader
from tailrace.server.request_log import get_log_entry
from tailrace.store.client import Queries, Store
from tailrace.store.entries import NotFoundError, is_valid_id

_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class _PageQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class _CreateConversationBody(Struct):
    items: BoundedList[dict[str, Any]] | None = None
    metadata: _Metadata | None = None


class _UpdateConversationBody(Struct):
    metadata: _Metadata | None


class _CreateItemsBody(Struct):
    items: BoundedList[dict[str, Any]]


class _StoreRequest:
    """One request's parameters, and the transactions of its owner."""

    def __init__(self, request: Request, store: Store, owner: str, body_reader: RequestBodyReader, max_bytes: float):
        self.id: str = request.path_params.get("id", "")
        self.item_id: str = request.path_params.get("item_id", "")
        self.query = request.query_params
        self.max_bytes = max_bytes
        self._request, self._store, self._owner, self._body_reader = request, store, owner, body_reader

    def read[Result](self, operation: Callable[[Queries], Result]) -> Awaitable[Result]:
        return self._store.read(self._owner, operation)

    def write[Result](self, operation: Callable[[Queries], Result]) -> Awaitable[Result]:
        return self._store.write(self._owner, operation)

    async def decode_body[Body](self, body_type: type[Body]) -> Body:
        def decode(text: bytes) -> Body:
            body = decode_json(text or b"{}", body_type)
            validate_items(getattr(body, "items", None) or [], "items")
            return body

        return await self._body_reader.decode_body(await self._body_reader.receive_body(self._request), decode)

    def parse_page_query(self) -> _PageQuery:
        try:
            return msgspec.convert(dict(self.query), _PageQuery, strict=False)
        except msgspec.ValidationError as error:
            name = str(error).rpartition("$.")[2].rstrip("`")
            expected = "asc or desc" if name == "order" else "an integer from 1 to 100"
            raise RequestError(f"{name}: must be {expected}", param=name) from error

    def prepare_items(self, queries: Queries, items: list[JsonObject]) -> list[JsonObject]:
        resolve_references(queries, items, self.max_bytes, "items")
        return [complete_item(item) for item in items if item.get("type") != "item_reference"]


async def _retrieve_response(request: _StoreRequest) -> JsonObject:
    is_streaming = request.query.get("stream", "false").lower() != "false"
    reject_fields(("stream", is_streaming, "only a background response can be resumed, and there are none"))
    return await request.read(lambda queries: queries.responses.get_response(request.id))


async def _delete_response(request: _StoreRequest) -> JsonObject:
    await request.write(lambda queries: queries.responses.delete_response(request.id))
    return {"id": request.id, "object": "response.deleted", "deleted": True}


async def _cancel_response(request: _StoreRequest) -> JsonObject:
    raise RequestError("only a background response can be cancelled by id: close the connection to cancel any other")


async def _list_input_items(request: _StoreRequest) -> JsonObject:
    page = request.parse_page_query()

    def load_page(queries: Queries) -> list[JsonObject]:
        history = queries.responses.load_history(request.id, 2 * request.max_bytes, includes_output=False)
        items_by_id: dict[str, JsonObject] = {}  # a cursor needs ids that are unique, and the same on each request
        for index, item in enumerate(history.items):
            has_usable_id = is_valid_id(item.get("id")) and item["id"] not in items_by_id
            item = complete_item(item if has_usable_id else item | {"id": None}, f"{request.id[5:]}{index}")
            items_by_id[item["id"]] = item
        ids = list(reversed(items_by_id) if page.order == "desc" else items_by_id)
        if page.after is not None and page.after not in items_by_id:
            raise NotFoundError("item", page.after, "after")
        start = 0 if page.after is None else ids.index(page.after) + 1
        return [items_by_id[item_id] for item_id in ids[start : start + page.limit + 1]]

    return _build_page(await request.read(load_page), page.limit)


async def _create_conversation(request: _StoreRequest) -> JsonObject:
    body = await request.decode_body(_CreateConversationBody)
    conversation = {
        "id": f"conv_{generate_random_id(24)}",
        "object": "conversation",
        "created_at": int(time.time()),
        "metadata": body.metadata or {},
    }
    await request.write(
        lambda queries: queries.conversations.create_conversation(
            conversation, request.prepare_items(queries, body.items or [])
        )
    )
    return conversation


async def _retrieve_conversation(request: _StoreRequest) -> JsonObject:
    return await request.read(lambda queries: queries.conversations.get_conversation(request.id))


async def _update_conversation(request: _StoreRequest) -> JsonObject:
    body = await request.decode_body(_UpdateConversationBody)
    return await request.write(lambda queries: queries.conversations.update_metadata(request.id, body.metadata or {}))


async def _delete_conversation(request: _StoreRequest) -> JsonObject:
    await request.write(lambda queries: queries.conversations.delete_conversation(request.id))
    return {"id": request.id, "object": "conversation.deleted", "deleted": True}


async def _create_items(request: _StoreRequest) -> JsonObject:
    body = await request.decode_body(_CreateItemsBody)
    items = await request.write(
        lambda queries: queries.conversations.append_items(request.id, request.prepare_items(queries, body.items))
    )
    return _build_page(items, len(items))


async def _list_items(request: _StoreRequest) -> JsonObject:
    page = request.parse_page_query()
    items = await request.read(
        lambda queries: queries.conversations.list_items(
            request.id, page.after, page.limit + 1, is_descending=page.order == "desc"
        )
    )
    return _build_page([complete_item(item) for item in items], page.limit)


async def _retrieve_item(request: _StoreRequest) -> JsonObject:
    return complete_item(
        await request.read(lambda queries: queries.conversations.get_item(request.id, request.item_id))
    )


async def _delete_item(request: _StoreRequest) -> JsonObject:
    return await request.write(lambda queries: queries.conversations.delete_item(request.id, request.item_id))


def _build_page(items: Sequence[JsonObject], limit: int) -> JsonObject:
    """Return the first `limit` items as a list object. An additional item only sets `has_more`."""
    data = items[:limit]
    first_id, last_id = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first_id, "last_id": last_id, "has_more": len(items) > limit}


type _Operation = Callable[[_StoreRequest], Awaitable[JsonObject]]

STORE_OPERATIONS: dict[str, dict[str, _Operation]] = {
    "/v1/responses/{id}": {"GET": _retrieve_response, "DELETE": _delete_response},
    "/v1/responses/{id}/input_items": {"GET": _list_input_items},
    "/v1/responses/{id}/cancel": {"POST": _cancel_response},
    "/v1/conversations": {"POST": _create_conversation},
    "/v1/conversations/{id}": {
        "GET": _retrieve_conversation,
        "POST": _update_conversation,
        "DELETE": _delete_conversation,
    },
    "/v1/conversations/{id}/items": {"GET": _list_items, "POST": _create_items},
    "/v1/conversations/{id}/items/{item_id}": {"GET": _retrieve_item, "DELETE": _delete_item},
}


def create_store_routes(
    store: Store,
    access: AccessPolicy,
    limits: ServerLimits,
    body_reader: RequestBodyReader,
    limiter: ConcurrencyLimiter,
    metrics: Metrics,
) -> list[Route]:
    async def run_operation(path: str, operation: _Operation, request: Request) -> Response:
        owner = access.identify_owner(request.headers)
        try:
            async with limiter.acquire_slot():
                result = await operation(_StoreRequest(request, store, owner, body_reader, limits.max_body_bytes))
            response = Response(encode_json(result), media_type="application/json")
        except Exception as error:
            failure = log_and_convert_error(error)
            get_log_entry(request.scope).error_code = failure.code
            response = Response(encode_openai_error(failure), failure.status, dict(failure.headers), "application/json")
        metrics.count_request(path, response.status_code, key_name=get_log_entry(request.scope).key_name)
        return response

    return [
        Route(path, partial(run_operation, path, operation), methods=[method])
        for path, operations in STORE_OPERATIONS.items()
        for method, operation in operations.items()
    ]
