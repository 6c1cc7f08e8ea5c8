"""Carrying over the pins that no longer hit after an upgrade."""

import copy
import functools
import re
from collections.abc import Iterator

import numpy as np

from mlx_cache.reuse.keys import PromptKeys, Salt, salt_digits
from mlx_cache.reuse.labels import label_name
from mlx_cache.reuse.origins import origin_of
from mlx_cache.reuse.replay import is_beyond_checking
from mlx_cache.reuse.runner import ModelRunner
from mlx_cache.store import Chain, PrefixStore
from mlx_cache.store.tiers.base import UNKNOWN, Label, prompt_id
from mlx_cache.tokens import TOKEN_DTYPE, Tokens

# Version 0.1 recorded no version. It ran on mlx-lm 0.32, and a wrong guess matches no key.
_UNRECORDED_LIBRARIES = [f"mlx-lm 0.32.{patch}" for patch in range(16)]


class OutdatedPin:
    """A prompt that another version pinned. Warm and pin ``tokens`` with the runner and the salt
    that found it, and then call ``release``."""

    def __init__(self, store: PrefixStore, old: Chain, keys: PromptKeys) -> None:
        self.id = prompt_id(old.key)
        self.tokens: Tokens = keys.prompt
        self._store, self._old, self._new = store, old, keys.prompt_chain()

    def release(self) -> bool:
        """Release the old pin if the disk has the new one, and tell whether it does."""
        self._store.flush()
        if all(chain.key != self._new.key for chain, _ in self._store.pinned_on_disk()):
            return False
        self._store.unpin(self._old)
        return True


def outdated_pins(
    store: PrefixStore, runner: ModelRunner, salt: Salt = None, *, block_size: int = 256
) -> list[OutdatedPin]:
    """Return the pins on disk that this runner would hit under this salt, but for the library's
    version, or but for an earlier release's digest that no short replay can check.

    A name proves nothing. A pin is taken only if this runner, with the other version's number in
    its identity, works out the pin's very key. That key covers the weights, the options, the salt
    and ``block_size``. This runs no model, and changes nothing.
    """
    found = []
    for old, label in _text_pins(store, runner):
        tokens = _proven_prompt(old, label, runner, salt, block_size)
        if tokens is not None:
            found.append(OutdatedPin(store, old, _keys(runner, tokens, salt, block_size, store)))
    return found


def unproven_pins(
    store: PrefixStore, runner: ModelRunner, salt: Salt = None, *, block_size: int = 256
) -> list[OutdatedPin]:
    """Return another version's pins that have this runner's name, dtype and salt but not its key.

    Either the upgrade has changed the model's own fields, or they were made with other weights or
    options. Only the user can tell, so nothing may take these unasked.
    """
    ours, name = origin_of(runner, salt_digits(salt)), label_name(runner.name)
    return [
        OutdatedPin(store, old, _keys(runner, _tokens(old), salt, block_size, store))
        for old, label in _text_pins(store, runner)
        if label.origin.library not in ("", UNKNOWN, ours.library)
        and (label.model, label.origin._replace(library=ours.library)) == (name, ours)
        and _proven_prompt(old, label, runner, salt, block_size) is None
    ]


def _text_pins(store: PrefixStore, runner: ModelRunner) -> list[tuple[Chain, Label]]:
    """Return the pins that can be outdated and made again. A ``model_id`` holds no version, and a
    picture cannot be made from its tokens."""
    pins = [] if runner.is_claimed else store.pinned_on_disk()
    return [(chain, label) for chain, label in pins if _tokens(chain).min() >= 0]


def _proven_prompt(
    old: Chain, label: Label, runner: ModelRunner, salt: Salt, block_size: int
) -> Tokens | None:
    """Return the prompt for which the runner had that chain before an upgrade, if there is one."""
    stored = _tokens(old)
    # Some options store all but a prompt's last token, which is then in no key, so any will do.
    prompts = stored, np.append(stored, stored[-1:])
    for former in (*_former_runners(runner, label.origin.library), runner):
        for tokens in prompts:
            chains = _keys(former, tokens, salt, block_size, None).readable_chains()
            chains = chains[1:] if former is runner else chains  # today's is not outdated
            if any(each.namespace == old.namespace and each.key == old.key for each in chains):
                is_outdated = former is not runner or is_beyond_checking(runner, len(tokens) - 1)
                return tokens if is_outdated else None
    return None


def _former_runners(runner: ModelRunner, recorded: str) -> Iterator[ModelRunner]:
    """Yield copies of the runner, each with the identity that it had under another version."""
    for library in _UNRECORDED_LIBRARIES if recorded == UNKNOWN else [recorded]:
        former = copy.copy(runner)
        for package in re.finditer(r"(\w[\w.-]*) \d[\w.+!]*", library):
            installed = rf"{re.escape(package[1])} \d[\w.+!]*"
            former.identity = re.sub(installed, package[0], former.identity)
        if former.identity != runner.identity:
            yield former


def _tokens(chain: Chain) -> Tokens:
    return np.frombuffer(chain.tokens, TOKEN_DTYPE)


_keys = functools.partial(PromptKeys, images=None, sees_prefill=True)
