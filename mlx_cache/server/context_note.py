"""What the server says at its start about the context, and what would lengthen it."""

from mlx_cache.models.measuring import DeviceMemory
from mlx_cache.sizes import format_size

_LEAST_SYSTEM_NBYTES = 4 << 30  # of a Mac's memory, which the GPU should never wire
_SYSTEM_DIVISOR = 8


def context_note(
    stated: int | None, fitting: int, total_nbytes: int, device: DeviceMemory, *, can_quantize: bool
) -> str:
    """Describe the limit on a request. ``stated`` is the model's own, or the flag's."""
    total = format_size(total_nbytes)
    if stated and stated <= fitting:
        return (
            f"a prompt and its reply may have {stated:,} tokens ({fitting:,} would fit in {total})"
        )
    remedies = ["--kv-bits 8"] if can_quantize else []
    safe_nbytes = device.nbytes - max(_LEAST_SYSTEM_NBYTES, device.nbytes // _SYSTEM_DIVISOR)
    if total_nbytes < device.default_total_nbytes:
        remedies.append("a larger --total-memory")
    elif device.working_set_nbytes and safe_nbytes > max(device.working_set_nbytes, total_nbytes):
        flag = (
            "" if total_nbytes == device.default_total_nbytes else " with a larger --total-memory"
        )
        remedies.append(f"`sudo sysctl iogpu.wired_limit_mb={safe_nbytes >> 20}`{flag}")
    return (
        f"memory limits a prompt and its reply to {fitting:,} tokens in {total}"
        + (f", of the {stated:,} that they could have" if stated else "")
        + f". For more, use {' or '.join(remedies or ['a smaller model'])}"
    )
