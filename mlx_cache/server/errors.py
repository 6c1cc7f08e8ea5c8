"""Failures as HTTP knows them. Each protocol has its own wording for these."""

import logging
import traceback
from http import HTTPStatus
from urllib.parse import quote

from starlette.types import Scope

from mlx_cache.chat.errors import ContextOverflowError, FieldError
from mlx_cache.engine.jobs import StoppingError
from mlx_cache.engine.sampling import SamplingError
from mlx_cache.errors import InputError, first_line
from mlx_cache.models.loading.models import LoadError

logger = logging.getLogger("mlx_cache")

_MAX_SHOWN_CHARACTERS = 400


class HttpError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        overflow: ContextOverflowError | None = None,
    ) -> None:
        """``param`` is the field of the request that is at fault."""
        super().__init__(message)
        self.status, self.param, self.overflow = int(status), param, overflow
        self.code = "context_length_exceeded" if overflow else code


def _as_http_error(error: Exception) -> HttpError:
    """Give an error its status. Any but a client's mistake or a stop is ours."""
    match error:
        case HttpError():
            return error
        case LoadError():
            return HttpError(
                HTTPStatus.NOT_FOUND, str(error), param="model", code="model_not_found"
            )
        case StoppingError():
            return HttpError(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        case SamplingError():
            return HttpError(HTTPStatus.BAD_REQUEST, str(error), param=error.name)
        case ContextOverflowError():
            return HttpError(HTTPStatus.BAD_REQUEST, str(error), overflow=error)
        case FieldError():
            return HttpError(HTTPStatus.BAD_REQUEST, first_line(error), param=error.path or None)
        case InputError() | RecursionError():
            return HttpError(HTTPStatus.BAD_REQUEST, first_line(error))
    return HttpError(HTTPStatus.INTERNAL_SERVER_ERROR, first_line(error) or type(error).__name__)


def for_owner(error: Exception, *, is_private: bool) -> str:
    """Word an error for the log and the page. A message may quote its request, so that of a salted
    or no-store request is left out, unless it is of a kind that never does."""
    if is_private and not isinstance(error, ContextOverflowError | StoppingError | LoadError):
        return "the cause is not shown for a salted or no-store request"
    return first_line(error)[:_MAX_SHOWN_CHARACTERS] or type(error).__name__


def logged(scope: Scope, error: Exception, *, is_private: bool) -> HttpError:
    """Log an error, with the client's text escaped, and return it as the client is to get it."""
    failure, path = _as_http_error(error), quote(scope["path"], errors="replace")
    said = for_owner(error, is_private=is_private)
    line = f"{scope['method']} {path:.200} got a {failure.status}: {said!r}"
    if failure.status == HTTPStatus.INTERNAL_SERVER_ERROR:  # exc_info would add the raw message
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("%s\n%s%s", line, frames, type(error).__name__)
    else:
        logger.warning("%s", line)
    return failure
