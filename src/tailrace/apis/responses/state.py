"""Loads the stored items that a Responses request refers to, and saves its response."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tailrace.apis.protocol import HandlerContext
from tailrace.apis.request_fields import reject_fields
from tailrace.apis.request_limits import MAX_ENTRIES, check_count
from tailrace.apis.responses.compaction import count_compacted_items, select_retained_items
from tailrace.apis.responses.input_items import find_item_references
from tailrace.apis.responses.reader import ResponsesRequest
from tailrace.apis.writer_utils import JsonObject
from tailrace.errors import RequestError
from tailrace.store.client import Queries
from tailrace.store.entries import History, NotFoundError, Turn, check_history_size, describe_missing_id, encode_value


class TurnState:
    """The history and input of one request. Both are complete after `load_items`, or at once if nothing is stored."""

    def __init__(self, api_request: ResponsesRequest, context: HandlerContext) -> None:
        self.history = History()
        self.input_items = list(api_request.get_input_items())
        self._context = context
        self._is_stored = api_request.store is not False
        self._previous_id = api_request.previous_response_id
        self._conversation_id = api_request.get_conversation_id()
        self._references = find_item_references(self.input_items)
        self._referenced_history_ids: list[str] = []
        has_both = self._previous_id and self._conversation_id
        reject_fields(("conversation", has_both, "it cannot be combined with previous_response_id"))

    @property
    def refers_to_stored_items(self) -> bool:
        return bool(self._previous_id or self._conversation_id or self._references)

    async def load_items(self) -> None:
        """Load the history and resolve item references. Raises `RequestError` for an id that is not found."""
        connection, max_bytes = self._context.connection, self._context.max_history_bytes
        cached_history = connection.get_history(self._previous_id) if connection else None
        if cached_history:
            check_history_size(cached_history.size_bytes, max_bytes)
            self.history = cached_history
        if self._references or not cached_history:
            operation = partial(self._query_items, loads_history=not cached_history)
            await self._context.store.read(self._context.owner, operation)
        if self._previous_id:
            self._drop_compacted_history()
            _check_call_ids(self.history.items, self.input_items)
        check_count(len(self.history.items) + len(self.input_items), MAX_ENTRIES, "stored and new items", "input")

    async def save_response(self, response: JsonObject) -> None:
        """Store the response, or with `store: false` on a WebSocket, cache it for the connection's next turn."""
        if self._is_stored:
            turn = Turn(self.history, self.input_items, response, self._referenced_history_ids)
            await self._context.store.write(self._context.owner, lambda queries: queries.responses.save_turn(turn))
        elif self._context.connection and response["status"] != "failed":
            new_items = [*self.input_items, *response["output"]]
            size_bytes = self.history.size_bytes + len(encode_value(new_items))
            history = History([*self.history.items, *new_items], size_bytes, response["id"])
            self._context.connection.latest_history = history

    def _query_items(self, queries: Queries, *, loads_history: bool) -> None:
        max_bytes = self._context.max_history_bytes
        if self._previous_id and loads_history:
            try:
                self.history = queries.responses.load_history(self._previous_id, max_bytes)
            except NotFoundError as error:  # Open Responses specifies this status and code
                message = f"previous_response_id: {describe_missing_id('response', self._previous_id)}"
                raise RequestError(message, param="previous_response_id", code="previous_response_not_found") from error
        if self._conversation_id:
            self.history = queries.conversations.load_history(self._conversation_id, max_bytes)
        if self._references:
            self._referenced_history_ids = resolve_references(queries, self.input_items, max_bytes)

    def _drop_compacted_history(self) -> None:
        """Drop the items that a compaction item replaces. The response then starts a new chain in the store."""
        if count := count_compacted_items(items := self.history.items):
            items = [*select_retained_items(items[:count], keeps_user_messages=False), *items[count:]]
            self.history = replace(self.history, items=items, size_bytes=len(encode_value(items)), response_id=None)


def resolve_references(queries: Queries, items: list[JsonObject], max_bytes: float, field: str = "input") -> list[str]:
    """Replace the first `item_reference` to each id in `items`, and return the ids of the histories that it read."""
    references = find_item_references(items, field)
    stored_items, history_ids = queries.responses.find_items(references, max_bytes)
    for item_id, index in references.items():
        if item_id not in stored_items:
            raise NotFoundError("item", item_id, f"{field}[{index}].id")
        items[index] = stored_items[item_id]
    return history_ids


def _check_call_ids(history_items: Sequence[JsonObject], input_items: Sequence[JsonObject]) -> None:
    """Reject a tool output that answers no call, since the client has continued from the wrong response."""
    output_types = ("function_call_output", "custom_tool_call_output")
    outputs = {index: item for index, item in enumerate(input_items) if item.get("type") in output_types}
    if not outputs:
        return
    call_types = ("function_call", "custom_tool_call")
    call_ids = {str(item.get("call_id")) for item in (*history_items, *input_items) if item.get("type") in call_types}
    for index, item in outputs.items():
        problem = "no tool call in the previous responses or in input has this id"
        reject_fields((f"input[{index}].call_id", str(item.get("call_id")) not in call_ids, problem))
