"""Failures as HTTP knows them. Each protocol has its own wording for these."""

import logging
from http import HTTPStatus

from mlx_cache.chat.requests.fields import FieldError
from mlx_cache.engine.jobs import StoppingError
from mlx_cache.engine.sampling import SamplingError
from mlx_cache.errors import InputError, first_line
from mlx_cache.models.loading.served import LoadError

logger = logging.getLogger("mlx_cache")


class HttpError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        """``param`` is the field of the request that is at fault."""
        super().__init__(message)
        self.status, self.param, self.code = int(status), param, code


class ContextOverflowError(HttpError):
    """Agents shorten their history when they get this, if it is in the words that they know."""

    def __init__(self, num_tokens: int, context_length: int) -> None:
        # A prompt must leave room for one token of the reply.
        self.num_tokens, self.limit = num_tokens, context_length - (num_tokens == context_length)
        message = f"prompt is too long: {num_tokens} tokens > {self.limit} maximum"
        super().__init__(HTTPStatus.BAD_REQUEST, message, code="context_length_exceeded")


def refusal(param: str, why: str = "is not supported") -> HttpError:
    return HttpError(HTTPStatus.BAD_REQUEST, f"{param} {why}", param=param)


def as_http_error(error: Exception) -> HttpError:
    """Anything but the client's mistake and a stop is our own fault, and is logged."""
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
        case FieldError():
            return HttpError(HTTPStatus.BAD_REQUEST, first_line(error), param=error.path or None)
        case InputError() | RecursionError():
            return HttpError(HTTPStatus.BAD_REQUEST, first_line(error))
    logger.error("a request failed: %r", first_line(error), exc_info=error)
    return HttpError(HTTPStatus.INTERNAL_SERVER_ERROR, first_line(error) or type(error).__name__)
