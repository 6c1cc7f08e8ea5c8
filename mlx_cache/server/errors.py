"""Failures as HTTP knows them. Each protocol has its own wording for these."""

import logging
from http import HTTPStatus

from mlx_cache.chat.errors import ContextOverflowError, FieldError
from mlx_cache.engine.jobs import StoppingError
from mlx_cache.engine.sampling import SamplingError
from mlx_cache.errors import InputError, first_line
from mlx_cache.models.loading.models import LoadError

logger = logging.getLogger("mlx_cache")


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


def as_http_error(error: Exception) -> HttpError:
    """Give an error its status. Any but a client's mistake or a stop is ours, and is logged."""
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
    logger.error("a request failed: %r", first_line(error), exc_info=error)
    return HttpError(HTTPStatus.INTERNAL_SERVER_ERROR, first_line(error) or type(error).__name__)
