"""Version 1: responses and conversations."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, ForeignKey, Integer, LargeBinary, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    usage = op.create_table(
        "tailrace_usage",
        Column("id", Integer, primary_key=True, autoincrement=False),
        Column("size_bytes", BigInteger, nullable=False),
    )
    op.bulk_insert(usage, [{"id": 1, "size_bytes": 0}])
    op.create_table(
        "tailrace_histories",
        Column("id", Text, primary_key=True),
        Column("owner", Text, nullable=False),
        Column("used_at", Double, nullable=False, index=True),
        Column("size_bytes", BigInteger, nullable=False),
        Column("conversation", LargeBinary),
    )
    op.create_table(
        "tailrace_responses",
        Column("id", Text, primary_key=True),
        _create_foreign_key_column("history_id", "tailrace_histories.id"),
        Column("parent_id", Text, index=True),
        Column("conversation_id", Text),
        Column("conversation_position", BigInteger),
        Column("size_bytes", BigInteger, nullable=False),
        Column("output_items", LargeBinary, nullable=False),
        Column("input_items", LargeBinary, nullable=False),
        Column("body", LargeBinary),
    )
    op.create_table(
        "tailrace_output_item_ids",
        Column("id", Text, primary_key=True),
        _create_foreign_key_column("response_id", "tailrace_responses.id"),
    )
    op.create_table(
        "tailrace_conversation_items",
        Column("position", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        _create_foreign_key_column("history_id", "tailrace_histories.id"),
        Column("id", Text, nullable=False, index=True),
        Column("body", LargeBinary, nullable=False),
        sqlite_autoincrement=True,
    )


def _create_foreign_key_column(name: str, target: str) -> Column[str]:
    return Column(name, Text, ForeignKey(target, ondelete="CASCADE"), nullable=False, index=True)
