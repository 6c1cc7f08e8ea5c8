"""A sample of a weight's bytes, by which a model is recognised without reading all of it."""

from typing import Any

_WHOLE_NBYTES = 4 << 20
_MAX_ROWS = 1 << 18
_WHOLE_ROWS = 64
_PATH_KEYS = ("_name_or_path", "name_or_path", "model_path")


def sample(weight: Any) -> list[Any]:
    """Slices of an array of any library: all of a small one; of a large one, the start of every
    row, so that one retrained embedding shows, and some rows in full."""
    if weight.nbytes <= _WHOLE_NBYTES or weight.ndim < 2:
        return [weight]
    rows = weight.reshape(-1, weight.shape[-1])
    return [rows[:: 1 + len(rows) // _MAX_ROWS, :4], rows[:: 1 + len(rows) // _WHOLE_ROWS]]


def without_paths(settings: Any) -> Any:
    """A model's settings, less where it was loaded from."""
    if isinstance(settings, dict):
        return {str(k): without_paths(v) for k, v in settings.items() if k not in _PATH_KEYS}
    return settings
