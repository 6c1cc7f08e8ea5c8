"""The marks by which backup programs know that a folder is a cache."""

import ctypes
import logging
import os
import plistlib
from pathlib import Path

logger = logging.getLogger("mlx_cache")

TAG_NAME = "CACHEDIR.TAG"
TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n# mlx-cache can compute all of this again.\n"

_ATTRIBUTE = b"com.apple.metadata:com_apple_backup_excludeItem"
_VALUE = plistlib.dumps("com.apple.backupd", fmt=plistlib.FMT_BINARY)


def exclude_from_time_machine(folder: Path) -> None:
    """Set the attribute that ``tmutil addexclusion`` sets. macOS only, where Python has no
    ``os.setxattr`` and the C function takes a position as well as flags."""
    libc, size = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(len(_VALUE))
    if libc.setxattr(os.fsencode(folder), _ATTRIBUTE, _VALUE, size, 0, 0):
        logger.info("Time Machine may back up %s: %s", folder, os.strerror(ctypes.get_errno()))
