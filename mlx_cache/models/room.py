"""Whether a prompt's state will fit in the store, found out before anything is computed."""

from mlx_cache.models.runner import MLXRunner, as_array
from mlx_cache.reuse import room
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.store.backends.tensors import total_nbytes, with_rows


def require_room(
    manager: StoreManager, request: CachedRequest[MLXRunner], *, for_pin: bool = False
) -> None:
    """Raise unless the whole prompt can be stored. A request that stores nothing passes."""
    if request.refusal is None:
        room.require_room(manager, request, state_size(request), for_pin=for_pin)


def state_size(request: CachedRequest[MLXRunner]) -> room.StateSize:
    """This also raises what mlx-lm would, later on, for a ``kv_bits`` that it cannot apply."""
    request.require_feedable()
    runner, length = request.runner, len(request.tokens)
    token_nbytes = runner.token_nbytes
    if runner.draft:
        token_nbytes += total_nbytes(runner.draft.layout.rows or {})
    if runner.schedule.quantization_cut(length) is not None:
        cache = runner.new_cache(quantized=True)[: runner.target.layout.config.num_layers]
        runner.target.model(as_array(request.inputs[:1])[None], cache=cache)  # never evaluated
        if request.keys.spans[-1].quantized_at is not None:
            specs = runner.tracked.backend.specs(runner.rows(cache))
            token_nbytes = total_nbytes(with_rows(specs, 1))
    window = runner.target.layout.config.get_max_window_size()  # which a short prompt does not fill
    share = min(1.0, length / window) if window else 1.0
    return room.StateSize(token_nbytes, int(runner.checkpoint_nbytes * share))
