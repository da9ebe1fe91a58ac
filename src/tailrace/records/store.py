"""Stores records in a directory. Every method does blocking I/O, so call them outside the event loop.

Several workers share one directory without a lock. A file is written under a temporary name and atomically renamed,
so a visible file is complete and immutable. File names start with a timestamp, so they sort by age. Only files whose
names match that pattern are read or deleted.

A record that has an owner ends its name with a prefix of the owner's digest, so access is checked without reading it.
"""

import errno
import os
import re
import secrets
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from tailrace.errors import SetupError

MAX_FILES = 2000  # the directory is listed on each write

_PARTIAL_SUFFIX = ".part"
_RECORD_NAME_PATTERN = re.compile(
    r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d\.\d{6}Z-[0-9a-f]{8}(?P<owner_suffix>(?:-[0-9a-f]{16})?)\.json", re.ASCII
)
_DIRECTORY_MODE, _FILE_MODE = 0o700, 0o600


def _format_owner_suffix(owner: str) -> str:
    return owner and f"-{owner[:16]}"


def _is_record_of_owner(name: str, owner: str) -> bool:
    name_match = _RECORD_NAME_PATTERN.fullmatch(name)
    return name_match is not None and name_match["owner_suffix"] == _format_owner_suffix(owner)


class RecordStore:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path = path
        self._max_bytes = max_bytes
        self._sizes: dict[str, int] = {}

    def prepare_directory(self) -> None:
        """Create the directory, or raise `SetupError` if it is not writable. If it has other files, keep its mode."""
        try:
            self.ensure_directory()
            if self._list_record_files() == sorted(os.listdir(self.path)):
                with suppress(PermissionError):  # owned by another user, such as a container volume
                    self.path.chmod(_DIRECTORY_MODE)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            cause = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
            raise SetupError(f"--record: cannot write to {self.path}: {cause}") from error

    def ensure_directory(self) -> bool:
        """Create the directory if it is missing, and return whether it was."""
        if self.path.is_dir():
            return False
        self.path.mkdir(_DIRECTORY_MODE, parents=True, exist_ok=True)
        return True

    def write_record(self, data: bytes, owner: str = "") -> None:
        """Write one record atomically. On failure, raise `OSError` and leave no partial file."""
        if len(data) > self._max_bytes:  # evicting every other record would not make it fit
            raise OSError(errno.EFBIG, "it is larger than --record-max-mib")
        name = f"{datetime.now(UTC):%Y-%m-%dT%H-%M-%S.%fZ}-{secrets.token_hex(4)}{_format_owner_suffix(owner)}.json"
        partial_path = self.path / (name + _PARTIAL_SUFFIX)
        self._evict_oldest(len(data))
        try:
            with open(partial_path, "xb", opener=lambda path, flags: os.open(path, flags, _FILE_MODE)) as file:
                file.write(data)
            partial_path.replace(self.path / name)
        finally:
            partial_path.unlink(missing_ok=True)

    def list_names(self, owner: str = "") -> list[str]:
        """Return the file names of the records of `owner`, newest first."""
        try:
            return [name for name in reversed(self._list_record_files()) if _is_record_of_owner(name, owner)]
        except OSError:
            return []

    def get_path(self, name: str, owner: str = "") -> Path | None:
        """Return the path of the file `name`, or None if that is not the name of a record of `owner`."""
        return self.path / name if _is_record_of_owner(name, owner) else None

    def _list_record_files(self) -> list[str]:
        """Return the records' file names, oldest first, including partial files left by a crash."""
        return sorted(
            name for name in os.listdir(self.path) if _RECORD_NAME_PATTERN.fullmatch(name.removesuffix(_PARTIAL_SUFFIX))
        )

    def _evict_oldest(self, required_bytes: int) -> None:
        self._sizes = {name: self._sizes.get(name) or self._get_file_size(name) for name in self._list_record_files()}
        file_count, total_bytes = len(self._sizes) + 1, sum(self._sizes.values()) + required_bytes
        for name, size in self._sizes.items():
            if file_count <= MAX_FILES and total_bytes <= self._max_bytes:
                return
            (self.path / name).unlink(missing_ok=True)  # another worker may have deleted it
            file_count, total_bytes = file_count - 1, total_bytes - size

    def _get_file_size(self, name: str) -> int:
        try:
            return (self.path / name).stat().st_size
        except FileNotFoundError:
            return 0
