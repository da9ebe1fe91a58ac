"""The asynchronous interface of the store. Transactions run on its own threads, so they never block the event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from tailrace.errors import SetupError
from tailrace.store.entries import StoreError
from tailrace.store.settings import StoreSettings

# SQLAlchemy and Alembic are slow to import, and a server that gets no Responses request never needs them.
if TYPE_CHECKING:
    from tailrace.store.conversations import ConversationQueries
    from tailrace.store.database import Database
    from tailrace.store.responses import ResponseQueries

logger = logging.getLogger(__name__)

_POSTGRESQL_CONNECTION_COUNT = 4
_QUEUE_TIMEOUT_SECONDS = 30.0


class Queries(NamedTuple):
    """The queries of one transaction, restricted to one owner."""

    responses: "ResponseQueries"
    conversations: "ConversationQueries"


class Store:
    """Opens the database on first use, or when `open_database` is called."""

    def __init__(self, settings: StoreSettings | None = None) -> None:
        self._settings = settings or StoreSettings()
        self._connection_count = _POSTGRESQL_CONNECTION_COUNT if self._settings.is_postgresql else 1
        self._executor = ThreadPoolExecutor(self._connection_count, thread_name_prefix="tailrace-store")
        self._open_lock = threading.Lock()
        self._database: Database | None = None

    def open_database(self) -> "Database":
        """Connect and migrate the schema, unless that is already done. Raises `SetupError`."""
        from tailrace.store.database import Database

        with self._open_lock:
            self._database = self._database or Database(self._settings, self._connection_count)
            return self._database

    async def read[Result](self, owner: str, operation: Callable[[Queries], Result]) -> Result:
        """Run `operation` in a read transaction. Raises `StoreError` if the database fails."""
        return await self._submit_transaction(owner, operation, is_write=False)

    async def write[Result](self, owner: str, operation: Callable[[Queries], Result]) -> Result:
        """Run `operation` in a write transaction, and return after it commits. Cancellation does not abort it."""
        future = self._submit_transaction(owner, operation, is_write=True)
        future.add_done_callback(asyncio.Future.exception)  # or asyncio logs an error that no caller awaits
        return await asyncio.shield(future)

    def close(self) -> None:
        """Wait for the pending transactions, and disconnect."""
        self._executor.shutdown()
        if self._database:
            self._database.close()
        self._settings.remove_orphaned_directory()

    def _submit_transaction[Result](
        self, owner: str, operation: Callable[[Queries], Result], *, is_write: bool
    ) -> asyncio.Future[Result]:
        deadline = time.monotonic() + _QUEUE_TIMEOUT_SECONDS

        def run_before_deadline() -> Result:
            if time.monotonic() > deadline:  # or each queued request would wait for an unreachable database in turn
                logger.error("the response store did not start a transaction in %g seconds", _QUEUE_TIMEOUT_SECONDS)
                raise StoreError
            return self._run_transaction(owner, operation, is_write)

        return asyncio.wrap_future(self._executor.submit(run_before_deadline))

    def _run_transaction[Result](self, owner: str, operation: Callable[[Queries], Result], is_write: bool) -> Result:
        from tailrace.store.conversations import ConversationQueries
        from tailrace.store.histories import Transaction
        from tailrace.store.responses import ResponseQueries

        try:
            database = self._database or self.open_database()
        except SetupError as error:
            logger.error("%s", error)
            raise StoreError from error
        with database.begin_transaction(is_write=is_write) as connection:
            transaction = Transaction(connection, self._settings, owner)
            result = operation(Queries(ResponseQueries(transaction), ConversationQueries(transaction)))
            if is_write:
                transaction.enforce_limits()
            return result


def prepare_store(settings: StoreSettings) -> None:
    """Create or migrate the database now, so that an unusable one raises `SetupError` at startup."""
    Store(settings).open_database().close()
