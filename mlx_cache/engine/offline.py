"""Running a fixed list of jobs to their ends, on the caller's thread."""

import statistics
from collections import Counter
from collections.abc import Sequence

from mlx_cache.engine.core import EngineCore, Limits
from mlx_cache.engine.jobs import Job
from mlx_cache.engine.rank_channel import RankChannel
from mlx_cache.engine.sequence import LiveSequence
from mlx_cache.errors import InputError
from mlx_cache.models.batching.batches import Batching
from mlx_cache.models.runner import MLXRunner
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.tokens import Tokens

# Beyond either, padding and merging cost more than a kernel for each sequence and layer does.
# They are near where the two ways are equally fast on a CPU.
_MEAN_PADDING = 128
_MEAN_LENGTH = 512


def fastest_batching(runner: MLXRunner, prompts: Sequence[Tokens]) -> Batching | None:
    """Ask for mlx-lm's padded batch, if that is the faster way for prompts of these lengths."""
    mean = statistics.fmean(map(len, prompts))
    is_faster = max(map(len, prompts)) - mean <= _MEAN_PADDING and mean <= _MEAN_LENGTH
    return Batching.PADDED if is_faster and runner.ranks.size == 1 else None


def run_offline(
    runner: MLXRunner, manager: StoreManager, limits: Limits, jobs: Sequence[Job]
) -> EngineCore:
    """Return the core when all jobs have ended. On several ranks, each gives the same jobs."""
    core = EngineCore(runner, limits, manager, RankChannel(runner.ranks), Counter())
    waiting = [LiveSequence(job, manager, runner) for job in jobs][::-1]  # which checks them all
    longest = max(each.status.max_length for each in waiting)
    with runner.ranks.together():
        if manager.total_nbytes and longest > (fitting := core.fitting_length()):
            raise InputError(
                f"a prompt and its reply may have {fitting:,} tokens within total_memory, "
                f"and one has {longest:,}"
            )
    try:
        if runner.ranks.rank == 0:
            _lead(core, waiting, 2 * limits.max_running)
        else:
            _follow(core, waiting)
    except RuntimeError:  # MLX has failed, and any array may hold garbage
        raise
    except BaseException:
        for sequence in core.sequences.values():
            sequence.request.end_early()
        raise
    finally:
        core.abandon()
        manager.cap_memory(core.bound)
    return core


def _lead(core: EngineCore, waiting: list[LiveSequence], max_sequences: int) -> None:
    """The core looks at all of its sequences for each step, so it gets only a few at a time."""
    while waiting or core.sequences:
        while waiting and len(core.sequences) < max_sequences:
            core.channel.note("add")
            core.add(waiting.pop())
        core.step()
    core.channel.give("stop")


def _follow(core: EngineCore, waiting: list[LiveSequence]) -> None:
    while True:
        for name, *values in core.channel.receive(False, core.unforeseen_share()):
            if name == "stop":
                return
            if name == "add":
                core.add(waiting.pop())
            else:
                core.obey(name, *values)
