"""Log configuration and formatting. Prompts, model output and API keys are never logged."""

import json
import logging
import traceback
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Literal

from tailrace.errors import ReplyError, RequestError

logger = logging.getLogger(__name__)

LOG_FIELDS_ATTRIBUTE = "tailrace"  # the `LogRecord` attribute that holds a request's structured fields
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)  # of the request being served


@dataclass(frozen=True, slots=True)
class LogSettings:
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["text", "json"] = "text"


def configure_logging(settings: LogSettings, *, is_mounted: bool = False) -> None:
    """Log tailrace's records at `settings.level` and above.

    Unless `is_mounted`, also log the warnings of uvicorn, asyncio, OpenTelemetry and `warnings`.
    """
    handler = logging.StreamHandler()
    handler.setLevel(settings.level.upper())
    handler.setFormatter(_JsonFormatter() if settings.format == "json" else _TextFormatter())
    logging.getLogger("tailrace").addHandler(handler)
    logging.getLogger("tailrace").setLevel(handler.level)
    if is_mounted:
        return
    logging.captureWarnings(True)
    for name in ("uvicorn", "asyncio", "opentelemetry", "py.warnings"):
        logging.getLogger(name).addHandler(handler)
    if settings.level == "debug":
        logging.getLogger("uvicorn").setLevel(logging.INFO)  # startup and shutdown messages


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        request_id_prefix = (
            f"request_id={request_id.get()} " if request_id.get() and not hasattr(record, LOG_FIELDS_ATTRIBUTE) else ""
        )
        return f"{_format_timestamp(record)} {record.levelname} {request_id_prefix}{_format_message(record)}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {"time": _format_timestamp(record), "level": record.levelname.lower()}
        if fields := getattr(record, LOG_FIELDS_ATTRIBUTE, None):
            return json.dumps(line | {"message": "request"} | fields)
        request_id_field = {"request_id": request_id.get()} if request_id.get() else {}
        return json.dumps(line | {"message": _format_message(record)} | request_id_field)


def _format_timestamp(record: logging.LogRecord) -> str:
    return f"{_format_second(int(record.created))}.{int(record.msecs):03}Z"


@lru_cache(maxsize=1)
def _format_second(timestamp: int) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%dT%H:%M:%S}"


def _format_message(record: logging.LogRecord) -> str:
    message, error = record.getMessage().rstrip(), record.exc_info and record.exc_info[1]
    return f"{message}\n{_format_redacted_traceback(error)}" if error else message


def log_and_convert_error(error: Exception) -> ReplyError:
    """Return the `ReplyError` to send for `error`, and log it unless it is a client error."""
    if not isinstance(error, ReplyError):
        logger.error("a reply failed\n%s", _format_redacted_traceback(error))
        return ReplyError(f"the reply failed with {type(error).__name__}; the server's log says where")
    if not isinstance(error, RequestError):
        # Log only the text before the colon: an engine's message may follow it, and can quote the prompt.
        logger.error("a reply failed with %d: %s", error.status, str(error).partition(": ")[0])
    return error


def _format_redacted_traceback(error: BaseException) -> str:
    """Format the exception chain without messages, which often quote the value that caused the error."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
        chain.append(cause)
    return "\nwhich led to\n".join(
        "".join(traceback.format_tb(exception.__traceback__)) + type(exception).__name__
        for exception in reversed(chain)
    )
