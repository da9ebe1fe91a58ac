"""Queries on responses. Each public method raises `NotFoundError` for an id that the owner cannot see."""

from collections.abc import Iterable, Sequence
from itertools import batched, chain
from operator import itemgetter
from typing import Any

from sqlalchemy import CTE, Row, Select, bindparam, delete, insert, literal_column, select, update

from tailrace.store.conversations import ConversationQueries
from tailrace.store.entries import (
    History,
    Item,
    NotFoundError,
    Turn,
    check_history_size,
    decode_value,
    encode_value,
    is_valid_id,
)
from tailrace.store.histories import ID_BATCH_SIZE, IS_VISIBLE, ROW_OVERHEAD_BYTES, Transaction
from tailrace.store.schema import histories, output_item_ids, responses

_IS_READABLE = responses.c.body.is_not(None) & IS_VISIBLE


def _select_response(*columns: Any) -> Select[*tuple[Any, ...]]:
    statement = select(*columns).select_from(responses.join(histories))
    return statement.where(responses.c.id == bindparam("response_id"), _IS_READABLE)


def _build_ancestors_query() -> CTE:
    """Return the query for a response and its ancestors. `depth` is 0 for the response, and largest for the root."""
    names = ("parent_id", "input_items", "output_items", "conversation_id", "conversation_position")
    columns = [responses.c[name] for name in names]
    ancestors = _select_response(literal_column("0").label("depth"), *columns).cte(recursive=True)
    return ancestors.union_all(select(ancestors.c.depth + 1, *columns).where(responses.c.id == ancestors.c.parent_id))


_ANCESTORS = _build_ancestors_query().c
_SELECT_CHAIN = select(
    _ANCESTORS.depth,
    _ANCESTORS.input_items,
    _ANCESTORS.output_items,
    _ANCESTORS.conversation_id,
    _ANCESTORS.conversation_position,
)
_SELECT_BODY = _select_response(responses.c.body, responses.c.output_items)
_SELECT_HISTORY_ID = _select_response(responses.c.history_id)
_SELECT_REFERENCED = (
    select(responses.c.history_id, responses.c.output_items)
    .join(histories)
    .where(
        responses.c.id.in_(
            select(output_item_ids.c.response_id).where(output_item_ids.c.id.in_(bindparam("ids", expanding=True)))
        ),
        _IS_READABLE,
    )
)
_CHILDREN = responses.alias()
_DELETE_UNREFERENCED = (
    delete(responses)
    .where(
        responses.c.id == bindparam("response_id"),
        responses.c.body.is_(None),
        ~select(_CHILDREN.c.id).where(_CHILDREN.c.parent_id == bindparam("response_id")).exists(),
    )
    .returning(responses.c.parent_id, responses.c.size_bytes)
)
_INSERT_RESPONSE = insert(responses)
_INSERT_ITEM_ID = insert(output_item_ids)


class ResponseQueries:
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._conversations = ConversationQueries(transaction)

    def save_turn(self, turn: Turn) -> None:
        """Insert the response. If its parent is not stored, it becomes a root that contains the whole history."""
        history, response, transaction = turn.history, turn.response, self._transaction
        history_id = None
        if history.response_id:
            history_id = transaction.query(_SELECT_HISTORY_ID, response_id=history.response_id).scalar()
        is_history_stored = history_id or history.conversation_id
        blobs = {
            "input_items": encode_value(turn.input_items if is_history_stored else [*history.items, *turn.input_items]),
            "output_items": encode_value(response["output"]),
            "body": encode_value(response | {"output": []}),
        }
        size_bytes = sum(map(len, blobs.values())) + ROW_OVERHEAD_BYTES * (1 + len(response["output"]))
        if history_id:
            transaction.resize_history(history_id, size_bytes)
        else:
            transaction.create_history(response["id"], size_bytes)
        row = {
            "id": response["id"],
            "history_id": history_id or response["id"],
            "parent_id": history_id and history.response_id,
            "conversation_id": history.conversation_id,
            "conversation_position": history.conversation_position,
            "size_bytes": size_bytes,
        }
        transaction.connection.execute(_INSERT_RESPONSE, {**row, **blobs})
        if item_rows := [{"id": item["id"], "response_id": response["id"]} for item in response["output"]]:
            transaction.connection.execute(_INSERT_ITEM_ID, item_rows)
        if history.conversation_id and response["status"] != "failed":  # a retry would duplicate a failed turn
            self._conversations.append_items(history.conversation_id, [*turn.input_items, *response["output"]])
        transaction.renew_histories(turn.referenced_history_ids)

    def get_response(self, response_id: str) -> Item:
        (row,) = self._select_rows(_SELECT_BODY, response_id)
        response: Item = decode_value(row.body) | {"output": decode_value(row.output_items)}
        return response

    def load_history(self, response_id: str, max_bytes: float, *, includes_output: bool = True) -> History:
        """Return the context of the response, followed by its output if `includes_output`."""
        rows = sorted(self._select_rows(_SELECT_CHAIN, response_id), key=itemgetter(0), reverse=True)
        arrays = list(chain.from_iterable(map(itemgetter(1, 2), rows)))
        text = b"[%b]" % b",".join(
            [array[1:-1] for array in arrays[: None if includes_output else -1] if array != b"[]"]
        )
        root, prefix = rows[0], History()
        if root.conversation_id:
            prefix = self._conversations.load_history(root.conversation_id, max_bytes, root.conversation_position)
        check_history_size(size_bytes := prefix.size_bytes + len(text), max_bytes)
        return History([*prefix.items, *decode_value(text)], size_bytes, response_id)

    def delete_response(self, response_id: str) -> None:
        """Delete the response. Its items are part of its descendants' context, and are deleted with the last one."""
        ((history_id,),) = self._select_rows(_SELECT_HISTORY_ID, response_id)
        connection = self._transaction.connection
        connection.execute(update(responses).where(responses.c.id == response_id).values(body=None))
        freed_bytes = 0
        while row := connection.execute(_DELETE_UNREFERENCED, {"response_id": response_id}).first():
            if row.parent_id is None:
                self._transaction.delete_histories([history_id])
                return
            response_id, freed_bytes = row.parent_id, freed_bytes + row.size_bytes
        self._transaction.resize_history(history_id, -freed_bytes)

    def find_items(self, item_ids: Iterable[str], max_bytes: float) -> tuple[dict[str, Item], list[str]]:
        """Return the stored items among `item_ids`, by id, and the ids of their histories."""
        items: dict[str, Item] = {}
        history_ids, size_bytes = set(), 0
        for ids in batched(filter(is_valid_id, item_ids), ID_BATCH_SIZE):
            for source in (self._select_referenced_outputs, self._conversations.iter_referenced_items):
                if missing_ids := [item_id for item_id in ids if item_id not in items]:
                    for history_id, array in source(missing_ids):
                        check_history_size(size_bytes := size_bytes + len(array), max_bytes)
                        items.update((item["id"], item) for item in decode_value(array))
                        history_ids.add(history_id)
        return items, list(history_ids)

    def _select_referenced_outputs(self, item_ids: Sequence[str]) -> Iterable[tuple[str, bytes]]:
        return [(history_id, array) for history_id, array in self._transaction.query(_SELECT_REFERENCED, ids=item_ids)]

    def _select_rows(self, statement: Select[*tuple[Any, ...]], response_id: str) -> Sequence[Row[*tuple[Any, ...]]]:
        if is_valid_id(response_id) and (rows := self._transaction.query(statement, response_id=response_id).all()):
            return rows
        raise NotFoundError("response", response_id)
