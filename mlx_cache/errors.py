"""The errors that a caller can meet. A fault of the cache itself is a miss, never one of these."""


class CacheError(Exception):
    """The base of every error that mlx-cache raises."""


class InputError(CacheError, ValueError):
    """An argument, file or option that cannot be used. Nothing was changed."""


class UnsupportedError(CacheError):
    """A model, cache class, device or library version that mlx-cache cannot work with."""


class DtypeError(InputError):
    """A caller's cache would fit the model, but for its dtype."""


class NonFiniteError(CacheError):
    """State that holds NaN or infinity, which is never stored."""


def first_line(error: BaseException) -> str:
    """Return the part of another library's error that is worth quoting in one of ours."""
    first, *rest = [line.strip() for line in str(error).strip().split("\n")]
    if rest and first.endswith(":"):  # the cause itself is on the next line
        return f"{first} {rest[0]}" + " …" * (len(rest) > 1)
    return first
