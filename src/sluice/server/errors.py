"""The errors with which a request is refused or fails, in any protocol."""

import logging
import traceback
from typing import Any

from sluice.errors import ContextError, InputError, SluiceError

log = logging.getLogger("sluice.server")

CONTEXT_FULL = "context_length_exceeded"


class ApiError(Exception):
    """An error with an HTTP status. `code` names the cause for programs, and `param` the field at fault.

    If the message `quotes` the request, or may, the log leaves its quotations out.
    """

    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        *,
        quotes: bool = True,
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param, self.quotes = status, message, code, param, quotes


class Disconnected(ApiError):
    """The client has gone. The status, 499, is the one that nginx logs for this."""

    def __init__(self) -> None:
        super().__init__(499, "the client closed the connection")


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down; try again later", "shutting_down")


def missing(param: str) -> ApiError:
    return ApiError(400, f"{param} is missing; add it", "missing_required_parameter", param)


def unsupported(param: str, what: str, remedy: str = "leave it out") -> ApiError:
    return ApiError(400, f"{what} is not supported; {remedy}", "unsupported_value", param)


def as_api_error(error: BaseException) -> ApiError:
    """Converts an error for the client. An unexpected one may quote anything, so only its place is logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextError):
        return ApiError(400, str(error), CONTEXT_FULL)
    if isinstance(error, SluiceError):
        return ApiError(400 if isinstance(error, InputError) else 500, str(error))
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("a request failed\nTraceback (most recent call last):\n%s%s", frames, type(error).__name__)
    log.debug("its error was %r", error)
    return ApiError(500, f"unexpected {type(error).__name__}; the server's log has the traceback")


def openai_error(error: ApiError) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if error.status >= 500 else kinds.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}
