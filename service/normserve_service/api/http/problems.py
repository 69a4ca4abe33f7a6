"""Converts exceptions to problem details."""

import logging
from http import HTTPStatus
from typing import Any, NamedTuple

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from normserve.errors import InvalidInput, NormserveError, Unavailable
from normserve.utils.messages import format_value
from normserve_service.runtime.resources import is_out_of_descriptors

MEDIA_TYPE = "application/problem+json"
_HEADERS_BY_STATUS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.REQUEST_TIMEOUT: {"Connection": "close"},
    HTTPStatus.UNSUPPORTED_MEDIA_TYPE: {"Accept-Encoding": "gzip, deflate"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}

logger = logging.getLogger(__name__)


class Problem(NamedTuple):
    """The public details of an error, before they are formatted for a specific API."""

    status: int
    code: str
    detail: str
    headers: dict[str, str]

    @staticmethod
    def from_error(error: Exception) -> Problem:
        """Convert `error`. The details of an unexpected exception are logged, not returned."""
        if is_out_of_descriptors(error):
            error = Unavailable("The server is out of file descriptors. Try again.")
        elif not isinstance(error, NormserveError):
            logger.error("A request failed unexpectedly.", exc_info=error)
            error = NormserveError("The server failed unexpectedly. Its log has the cause.")
        elif error.status == HTTPStatus.INTERNAL_SERVER_ERROR:
            logger.error("%s", error)
        return Problem(
            error.status, error.code, str(error), _HEADERS_BY_STATUS.get(error.status, {})
        )


def translate_validation_error(error: RequestValidationError | ValidationError) -> InvalidInput:
    """Convert pydantic's `error`. FastAPI's default handler fails if the input contains NaN."""

    def describe_error(details: Any) -> str:
        location = [part for part in details["loc"] if part not in ("query", "path", "header")]
        subject = format_value(".".join(map(str, location))) if location else "The body"
        if details["type"] == "extra_forbidden":
            return f"{subject} is not a parameter of this route."
        actual_text = (
            "" if details["type"] == "missing" else f", but got {format_value(details['input'])}"
        )
        return f"{subject}: {details['msg']}{actual_text}."

    return InvalidInput(" ".join(map(describe_error, error.errors()[:5])))
