"""The location and limits of the store."""

import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tailrace.errors import SetupError
from tailrace.extras import require_extra

_TEMPORARY_MAX_MIB = 256
_PERSISTENT_MAX_MIB = 8192


@dataclass(frozen=True, slots=True)
class StoreSettings:
    location: str | None = field(default=None, repr=False)  # a SQLite path or a PostgreSQL URL; None is temporary
    max_mib: float | None = None
    max_days: float = 30
    temporary_directory: str | None = None  # with no location: shared by the workers. None keeps the data in memory

    def __post_init__(self) -> None:
        for flag, limit in {"--store-max-mib": self.max_mib, "--store-max-days": self.max_days}.items():
            if limit is not None and not limit > 0:
                raise SetupError(f"{flag} must be above 0, not {limit}")
        require_extra("store", needed_by="the Responses API")
        if self.is_postgresql:
            require_extra("postgresql", needed_by="--store postgresql://")
        elif self.location is not None and ("://" in self.location or self.location.strip() in ("", ":memory:")):
            raise SetupError("--store must be the path of a SQLite file, or a URL that starts with postgresql://")

    @property
    def is_postgresql(self) -> bool:
        return (self.location or "").startswith(("postgresql://", "postgres://"))

    @property
    def sqlite_path(self) -> str | None:
        """The path of the SQLite file, or None for an in-memory database."""
        if self.location:
            return os.path.expanduser(self.location)
        return self.temporary_directory and os.path.join(self.temporary_directory, "store.sqlite")

    @property
    def max_bytes(self) -> float:
        return (self.max_mib or (_PERSISTENT_MAX_MIB if self.location else _TEMPORARY_MAX_MIB)) * 2**20

    @contextmanager
    def share_between_workers(self) -> Iterator["StoreSettings"]:
        """Yield settings that several processes can open. A temporary store gets an owner-only directory."""
        if self.location:
            yield self
            return
        with tempfile.TemporaryDirectory(prefix="tailrace-store-") as directory:
            yield replace(self, temporary_directory=directory)

    def remove_orphaned_directory(self) -> None:
        """In a worker, remove the temporary directory if the parent was killed before it could."""
        parent = multiprocessing.parent_process()
        if self.temporary_directory and parent and not parent.is_alive():
            shutil.rmtree(self.temporary_directory, ignore_errors=True)
