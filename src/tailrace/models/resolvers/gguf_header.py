"""Reads the metadata in a GGUF file's header.

The `gguf` package is not used: it creates a numpy view of each vocabulary string, which takes many seconds.
"""

import mmap
import struct
from pathlib import Path
from typing import Any

from tailrace.errors import SetupError

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_STRUCT_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


def read_header(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise SetupError(f"{path} is not a GGUF file")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _GgufHeaderReader(data, path).read_metadata()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except (EOFError, KeyError, RecursionError, struct.error) as error:
        raise SetupError(f"{path}: the GGUF header is corrupt or truncated; download the file again") from error


class _GgufHeaderReader:
    def __init__(self, data: mmap.mmap, path: Path) -> None:
        self._data = data
        self._path = path
        self._offset = len(_MAGIC)

    def read_metadata(self) -> dict[str, Any]:
        version, _tensors, count = self._unpack("IQQ")
        if version not in _VERSIONS:
            raise SetupError(f"{self._path} is GGUF version {version}, and only little-endian 2 and 3 can be read")
        return {self._read_value(_STRING): self._read_value(*self._unpack("I")) for _ in range(count)}

    def _read_value(self, value_type: int) -> Any:
        if value_type == _STRING:
            return self._read_bytes(*self._unpack("Q")).decode(errors="replace")
        if value_type != _ARRAY:
            return self._unpack(_STRUCT_FORMATS[value_type])[0]
        value_type, count = self._unpack("IQ")
        if value_type in _STRUCT_FORMATS:
            return list(self._unpack(f"{count}{_STRUCT_FORMATS[value_type]}"))
        return [self._read_value(value_type) for _ in range(count)]

    def _unpack(self, struct_format: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{struct_format}", self._read_bytes(struct.calcsize(f"<{struct_format}")))

    def _read_bytes(self, size: int) -> bytes:
        start, self._offset = self._offset, self._offset + size
        if self._offset > len(self._data):
            raise EOFError
        return self._data[start : self._offset]
