"""Converts vLLM's exceptions to API errors.

vLLM's message may quote the prompt, so it follows a colon: the log omits the text after the first colon.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.exceptions import GracefulHTTPError, RetryableRequestError, VLLMClientError

from tailrace.errors import EngineError, ReplyError, RequestError, get_first_line


class VllmUnavailableError(EngineError):
    """vLLM's engine is dead or paused, or its queue is full. The client can retry, possibly on another replica."""

    status = 503
    headers = (("retry-after", "1"),)


@contextmanager
def convert_validation_errors() -> Iterator[None]:
    """Convert vLLM's validation errors to `RequestError`. Its older checks raise a plain `ValueError`."""
    try:
        yield
    except (ValueError, VLLMClientError) as error:
        raise _build_request_error(error) from error


def convert_engine_error(error: Exception, client: Any) -> ReplyError:
    if client.errored:
        return VllmUnavailableError("vLLM's engine has died; see vLLM's log for the cause")
    if isinstance(error, VLLMClientError):
        return _build_request_error(error)
    if isinstance(error, GracefulHTTPError | RetryableRequestError):
        return VllmUnavailableError(f"vLLM is temporarily unavailable: {get_first_line(error)}")
    cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
    return EngineError(f"vLLM failed with {type(cause).__name__}: {get_first_line(cause)}")


def _build_request_error(error: Exception) -> RequestError:
    return RequestError(
        f"vLLM rejected the request: {get_first_line(error):.400}", param=getattr(error, "parameter", None)
    )
