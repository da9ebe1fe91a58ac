"""Run by Alembic: applies the revisions in the transaction that `database` opened."""

from alembic import context

from tailrace.store.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
