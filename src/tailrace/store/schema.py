"""The tables, as of the latest migration. To change one, add a revision to `migrations/versions`.

A history is the unit of ownership and retention. It is either a conversation, or a tree of responses linked by
`previous_response_id`. It expires or is evicted as a whole, so no response outlives the context that it depends on.

A response holds only its own input and output, so a chain takes linear space. Its context is the concatenation of its
ancestors' items:

    resp_a  parent_id NULL    input [user "Tide?"]             output [function_call]
    resp_b  parent_id resp_a  input [function_call_output]     output [message "At 06:10."]

Items are opaque JSON in binary columns, because PostgreSQL's text and JSON types reject NUL.
"""

from sqlalchemy import BigInteger, Column, Double, ForeignKey, Integer, LargeBinary, MetaData, Table, Text

VERSION_TABLE = "tailrace_schema_version"

metadata = MetaData()

# One row. Each write transaction locks it first, which serializes writers and so prevents deadlocks.
usage = Table(
    "tailrace_usage",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("size_bytes", BigInteger, nullable=False),  # the sum over all histories
)

histories = Table(
    "tailrace_histories",
    metadata,
    Column("id", Text, primary_key=True),  # of the conversation, or of the root response
    Column("owner", Text, nullable=False),
    Column("used_at", Double, nullable=False, index=True),  # Unix time of the last write
    Column("size_bytes", BigInteger, nullable=False),
    Column("conversation", LargeBinary),  # the conversation object; NULL for a tree of responses
)

responses = Table(
    "tailrace_responses",
    metadata,
    Column("id", Text, primary_key=True),
    Column("history_id", ForeignKey(histories.c.id, ondelete="CASCADE"), nullable=False, index=True),
    Column("parent_id", Text, index=True),
    Column("conversation_id", Text),  # if set, the context starts with this conversation,
    Column("conversation_position", BigInteger),  # up to this position
    Column("size_bytes", BigInteger, nullable=False),
    Column("output_items", LargeBinary, nullable=False),
    Column("input_items", LargeBinary, nullable=False),
    Column("body", LargeBinary),  # the response without its output; NULL if deleted, while it has descendants
)

# Resolves an `item_reference` to the response that generated the item.
output_item_ids = Table(
    "tailrace_output_item_ids",
    metadata,
    Column("id", Text, primary_key=True),
    Column("response_id", ForeignKey(responses.c.id, ondelete="CASCADE"), nullable=False, index=True),
)

conversation_items = Table(
    "tailrace_conversation_items",
    metadata,
    Column("position", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("history_id", ForeignKey(histories.c.id, ondelete="CASCADE"), nullable=False, index=True),
    Column("id", Text, nullable=False, index=True),
    Column("body", LargeBinary, nullable=False),
    sqlite_autoincrement=True,  # or a deleted item's position is reused
)
