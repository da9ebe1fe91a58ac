"""Queries on conversations. Each public method raises `NotFoundError` for an id that the owner cannot see."""

import secrets
from collections.abc import Iterator, Sequence
from itertools import batched

from sqlalchemy import bindparam, delete, func, insert, select, update

from tailrace.store.entries import (
    History,
    Item,
    NotFoundError,
    check_history_size,
    decode_value,
    encode_value,
    is_valid_id,
)
from tailrace.store.histories import ID_BATCH_SIZE, IS_VISIBLE, ROW_OVERHEAD_BYTES, Transaction
from tailrace.store.schema import conversation_items as items_table
from tailrace.store.schema import histories

_MAX_POSITION = 2**63 - 1
_IN_CONVERSATION = items_table.c.history_id == bindparam("conversation_id")
_HAS_ID = items_table.c.id.in_(bindparam("ids", expanding=True))
_SELECT_CONVERSATION = select(histories.c.conversation, histories.c.size_bytes).where(
    histories.c.id == bindparam("conversation_id"), histories.c.conversation.is_not(None), IS_VISIBLE
)
_SELECT_ITEMS = select(items_table.c.position, items_table.c.body).where(_IN_CONVERSATION)
_SELECT_CONTEXT = _SELECT_ITEMS.where(items_table.c.position <= bindparam("end")).order_by(items_table.c.position)
_SELECT_EXISTING_IDS = select(items_table.c.id).where(_IN_CONVERSATION, _HAS_ID)
_SELECT_REFERENCED = select(items_table.c.history_id, items_table.c.body).join(histories).where(_HAS_ID, IS_VISIBLE)
_INSERT_ITEM = insert(items_table)


class ConversationQueries:
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction

    def create_conversation(self, conversation: Item, items: Sequence[Item]) -> None:
        body = encode_value(conversation)
        self._transaction.create_history(conversation["id"], len(body), body)
        self.append_items(conversation["id"], items)

    def get_conversation(self, conversation_id: str) -> Item:
        conversation: Item = decode_value(self._get_row(conversation_id)[0])
        return conversation

    def update_metadata(self, conversation_id: str, metadata: Item) -> Item:
        old_body, _ = self._get_row(conversation_id)
        conversation: Item = decode_value(old_body) | {"metadata": metadata}
        body = encode_value(conversation)
        statement = update(histories).where(histories.c.id == conversation_id).values(conversation=body)
        self._transaction.connection.execute(statement)
        self._transaction.resize_history(conversation_id, len(body) - len(old_body))
        return conversation

    def delete_conversation(self, conversation_id: str) -> None:
        self._get_row(conversation_id)
        self._transaction.delete_histories([conversation_id])

    def append_items(self, conversation_id: str, items: Sequence[Item]) -> list[Item]:
        """Append `items` and return them as stored. An item whose id is missing or already used gets a new one."""
        self._get_row(conversation_id)
        used_ids: set[str] = set()
        for ids in batched((item["id"] for item in items if is_valid_id(item.get("id"))), ID_BATCH_SIZE):
            used_ids.update(
                self._transaction.query(_SELECT_EXISTING_IDS, conversation_id=conversation_id, ids=ids).scalars()
            )
        stored_items, rows, size_bytes = [], [], 0
        for item in items:
            if not is_valid_id(item.get("id")) or item["id"] in used_ids:
                item = item | {"id": f"item_{secrets.token_hex(16)}"}
            used_ids.add(item["id"])
            stored_items.append(item)
            rows.append({"history_id": conversation_id, "id": item["id"], "body": (body := encode_value(item))})
            size_bytes += len(body) + ROW_OVERHEAD_BYTES
        if rows:
            self._transaction.resize_history(conversation_id, size_bytes)
            self._transaction.connection.execute(_INSERT_ITEM, rows)
        return stored_items

    def load_history(self, conversation_id: str, max_bytes: float, end_position: int = _MAX_POSITION) -> History:
        _, size_bytes = self._get_row(conversation_id, param="conversation")
        check_history_size(size_bytes, max_bytes)
        rows = self._transaction.query(_SELECT_CONTEXT, conversation_id=conversation_id, end=end_position).all()
        items = decode_value(b"[%b]" % b",".join([body for _, body in rows]))
        return History(items, size_bytes, None, conversation_id, rows[-1][0] if rows else 0)

    def list_items(self, conversation_id: str, after: str | None, limit: int, *, is_descending: bool) -> list[Item]:
        self._get_row(conversation_id)
        position = items_table.c.position
        statement = _SELECT_ITEMS.order_by(position.desc() if is_descending else position).limit(limit)
        if after is not None:
            cursor, _ = self._get_item_row(conversation_id, after, param="after")
            statement = statement.where(position < cursor if is_descending else position > cursor)
        return [decode_value(row.body) for row in self._transaction.query(statement, conversation_id=conversation_id)]

    def get_item(self, conversation_id: str, item_id: str) -> Item:
        self._get_row(conversation_id)
        item: Item = decode_value(self._get_item_row(conversation_id, item_id)[1])
        return item

    def delete_item(self, conversation_id: str, item_id: str) -> Item:
        """Delete the item, and return the conversation."""
        conversation = self.get_conversation(conversation_id)
        position, _ = self._get_item_row(conversation_id, item_id)
        statement = delete(items_table).where(items_table.c.position == position)
        size_bytes = self._transaction.connection.execute(statement.returning(func.length(items_table.c.body)))
        self._transaction.resize_history(conversation_id, -size_bytes.scalar_one() - ROW_OVERHEAD_BYTES)
        return conversation

    def iter_referenced_items(self, item_ids: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Yield the history id, and a serialized list of items, for each of `item_ids` that is in a conversation."""
        with self._transaction.query(_SELECT_REFERENCED, ids=item_ids) as rows:
            yield from ((history_id, b"[%b]" % body) for history_id, body in rows)

    def _get_row(self, conversation_id: str, param: str | None = None) -> tuple[bytes, int]:
        """Return the serialized conversation and the size of its history."""
        if is_valid_id(conversation_id) and (
            row := self._transaction.query(_SELECT_CONVERSATION, conversation_id=conversation_id).first()
        ):
            return row.conversation, row.size_bytes
        raise NotFoundError("conversation", conversation_id, param)

    def _get_item_row(self, conversation_id: str, item_id: str, param: str | None = None) -> tuple[int, bytes]:
        statement = _SELECT_ITEMS.where(_HAS_ID)
        if is_valid_id(item_id) and (
            row := self._transaction.query(statement, conversation_id=conversation_id, ids=[item_id]).first()
        ):
            return row.position, row.body
        raise NotFoundError("item", item_id, param)
