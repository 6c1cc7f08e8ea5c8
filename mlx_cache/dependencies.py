"""What mlx-cache needs of the libraries around it."""

import importlib
from importlib import metadata
from types import ModuleType

from mlx_cache.errors import UnsupportedError

_INSTALL_MLX_LM = "pip install 'mlx-lm>=0.32.2,<0.33'"


def mlx_lm_version() -> str:
    """Return the installed version of mlx-lm, whose cache classes change between minor releases."""
    try:
        version = metadata.version("mlx-lm")
    except metadata.PackageNotFoundError:
        raise UnsupportedError(f"mlx-lm is not installed. Run: {_INSTALL_MLX_LM}") from None
    if not version.startswith("0.32."):
        raise UnsupportedError(
            f"mlx-cache works with mlx-lm 0.32, but {version} is installed. Run: {_INSTALL_MLX_LM}"
        )
    return version


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"{purpose} needs {module}, which is not installed. "
            f"In mlx-cache's folder, run: pip install '.[{extra}]'"
        ) from error
