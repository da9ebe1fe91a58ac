"""Connects to SQLite or PostgreSQL, migrates the schema, and converts driver errors. Only this module knows which."""

import logging
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, StaticPool, create_engine, event, func, make_url, select
from sqlalchemy.exc import SQLAlchemyError

from tailrace.errors import SetupError, get_first_line
from tailrace.store.entries import StoreError, StoreFullError
from tailrace.store.schema import usage
from tailrace.store.settings import StoreSettings

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_MIGRATION_LOCK_KEY = int.from_bytes(b"tailrace")
_ALEMBIC_LOCK = threading.Lock()  # its context is a module global, and a process may have several stores
_POSTGRESQL_DISK_FULL = "53100"
_LOCK_USAGE_ROW = select(usage.c.id).with_for_update()


class Database:
    """An open database at the latest schema version. Raises `SetupError` if it cannot be opened."""

    def __init__(self, settings: StoreSettings, connection_count: int) -> None:
        self._is_postgresql = settings.is_postgresql
        self._engine = (
            _create_postgresql_engine(settings.location or "", connection_count)
            if self._is_postgresql
            else _create_sqlite_engine(settings)
        )
        try:
            self._migrate_schema()
        except (SQLAlchemyError, CommandError) as error:
            self.close()
            name = self._engine.url.set(drivername="postgresql", query={}) if self._is_postgresql else settings.location
            cause = get_first_line(getattr(error, "orig", error))
            if isinstance(error, CommandError):
                cause = f"its schema is newer than this release of tailrace ({cause})"
            raise SetupError(f"cannot open --store {name}: {cause}") from error

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def begin_transaction(self, *, is_write: bool) -> Iterator[Connection]:
        """Yield a connection, and commit when the block ends. A write transaction excludes all other writers."""
        try:
            with self._engine.begin() as connection:
                if not self._is_postgresql:
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if is_write else "BEGIN")
                elif is_write:
                    connection.execute(_LOCK_USAGE_ROW)
                yield connection
        except SQLAlchemyError as error:
            raise _convert_error(getattr(error, "orig", error)) from error

    def _migrate_schema(self) -> None:
        """Upgrade the schema in one transaction, under a lock, since several servers may start at once."""
        config = Config()
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        with _ALEMBIC_LOCK, self._engine.begin() as connection:
            if self._is_postgresql:
                connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
                connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK_KEY)))
            else:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            config.attributes["connection"] = connection
            command.upgrade(config, "head")


def _create_sqlite_engine(settings: StoreSettings) -> Engine:
    if path := settings.sqlite_path:
        try:
            # SQLite would create it world-readable. An existing file is not opened: closing it would release the
            # POSIX locks of this process's other connections.
            if not os.path.isfile(path):
                os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        except OSError as error:
            raise SetupError(f"cannot open --store {path}: {error.strerror}") from error
    engine = create_engine(
        URL.create("sqlite", database=path),
        poolclass=StaticPool,
        hide_parameters=True,
        connect_args={"timeout": _TIMEOUT_SECONDS, "check_same_thread": False, "isolation_level": None},
    )

    @event.listens_for(engine, "connect")
    def configure_connection(connection: sqlite3.Connection, _: object) -> None:
        synchronous = "FULL" if settings.location else "OFF"
        _enable_write_ahead_log(connection)
        for pragma in (f"synchronous = {synchronous}", "foreign_keys = ON", "secure_delete = ON"):
            connection.execute(f"PRAGMA {pragma}")

    return engine


def _enable_write_ahead_log(connection: sqlite3.Connection) -> None:
    """Retry while another server opens the same new file. SQLite does not apply its busy timeout to this statement."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _create_postgresql_engine(location: str, connection_count: int) -> Engine:
    try:
        url = make_url(location).set(drivername="postgresql+psycopg")
    except (ValueError, SQLAlchemyError):  # its message may quote the password
        raise SetupError("--store is not a URL of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE") from None
    if "@" in (url.host or ""):  # the host would contain a part of the password
        raise SetupError("--store has an @ in its password: write it as %40")
    timeout_ms = _TIMEOUT_SECONDS * 1000
    defaults = {"connect_timeout": str(_TIMEOUT_SECONDS), "tcp_user_timeout": str(timeout_ms), "keepalives_idle": "10"}
    engine = create_engine(
        url.set(query={**defaults, **url.query}), pool_size=connection_count, pool_pre_ping=True, hide_parameters=True
    )

    @event.listens_for(engine, "connect")
    def configure_connection(connection: Any, _: object) -> None:
        # A server that stalls in a write transaction must not block the others indefinitely.
        connection.execute(f"SET idle_in_transaction_session_timeout = {timeout_ms}")
        connection.execute(f"SET statement_timeout = {2 * timeout_ms}")
        connection.commit()

    return engine


def _convert_error(error: Exception) -> StoreError | StoreFullError:
    """Log the driver's message, which can name hosts and users, and return the error for the client."""
    logger.error("the response store failed: %s", get_first_line(error))
    codes = (getattr(error, "sqlite_errorcode", None), getattr(error, "sqlstate", None))
    if sqlite3.SQLITE_FULL in codes or _POSTGRESQL_DISK_FULL in codes:
        message = "the disk of the response store is full: free some space, or send store: false"
        return StoreFullError(message, code="store_full")
    return StoreError()
