"""What can be done to a stored prompt without running the model. Every rank does it together."""

from enum import StrEnum, auto
from typing import Any

from mlx_cache.models.runner import MLXRunner
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.repinning import outdated_pins
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.reuse.warming import require_pinnable


class PromptAction(StrEnum):
    EXPLAIN = auto()  # gives an ``Explanation``
    REQUIRE_ROOM_TO_PIN = auto()
    PIN = auto()
    UNPIN = auto()  # gives whether it was pinned
    RELEASE_OUTDATED = auto()  # its pin from another version of mlx-lm, if it has a new one


def act_on_prompt(
    action: PromptAction, manager: StoreManager, request: CachedRequest[MLXRunner]
) -> Any:
    runner = request.runner
    if action is PromptAction.EXPLAIN:
        return request.explain_on_all_ranks()
    if action is PromptAction.UNPIN:
        return any(runner.ranks.gather(request.unpin()))
    if action is PromptAction.PIN:
        return request.pin()
    if action is PromptAction.REQUIRE_ROOM_TO_PIN:
        return require_pinnable(manager, request)
    with runner.ranks.together():
        for old in outdated_pins(manager.store, runner, block_size=manager.block_size):
            if old.tokens.tobytes() == request.tokens.tobytes():
                old.release()
    return None
