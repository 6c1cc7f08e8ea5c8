"""The contract between the store and an array library."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from mlx_cache.errors import UnsupportedError
from mlx_cache.store.backends.tensors import Bits, Spec, Specs

Array = Any  # an mx.array or a torch.Tensor: opaque outside its backend
Arrays = Mapping[str, Array]


@dataclass
class Staging:
    """New arrays that are being filled through ``views``, from any thread."""

    views: dict[str, Bits]
    _finish: Callable[[], dict[str, Array]]

    def finish(self) -> dict[str, Array]:
        """Return the arrays, which are the caller's alone."""
        self.views.clear()  # a view would count as a second owner, and force a copy on write
        return self._finish()


class Backend(ABC):
    """Call it on the thread that runs the model. The host memory it gives may cross threads."""

    @abstractmethod
    def spec(self, array: Array) -> Spec:
        """Return the array's dtype and shape, without computing it."""

    @abstractmethod
    def to_host(self, arrays: Arrays, rows: slice | None = None) -> dict[str, Bits]:
        """Return the bits of the arrays, or of those rows of each. They may alias: do not write."""

    @abstractmethod
    def allocate(self, specs: Specs) -> Staging:
        """Allocate new arrays with undefined contents."""

    @abstractmethod
    def retain(self, arrays: Arrays) -> tuple[dict[str, Array], int]:
        """Return the arrays, uncopied, and the bytes that they keep alive. Their owner may write to
        them again only in a library that copies on write, as MLX does and torch does not."""

    def release_freed_memory(self) -> None:
        """Give the system the buffers of freed arrays, which a library may keep for later use."""
        return

    def describe_device(self) -> str:
        """Return a text that differs between two devices, or libraries, that round differently."""
        return ""

    def working_set_nbytes(self) -> int:
        """Return how much of the host's memory the device may use, weights included."""
        return sys.maxsize

    def specs(self, arrays: Arrays) -> dict[str, Spec]:
        return {name: self.spec(array) for name, array in arrays.items()}


class NoArrays(Backend):
    """The backend of a store that only counts requests, since no array library can be used."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("this store has no array library")

    spec = to_host = allocate = retain = _refuse
