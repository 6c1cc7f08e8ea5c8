"""Overlapping requests on our server, mlx_lm.server and any peers, which take turns."""

import argparse
import contextlib
import itertools
import shlex
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mlx_cache.bench.report import Cell, Progress, Spread, Table, in_turn
from mlx_cache.bench.serve.arrivals import WORKLOADS, Client, Figures, Workload
from mlx_cache.bench.serve.layouts import LayoutModel
from mlx_cache.bench.serve.servers import FAILURES, Answer, Peer, ServerProcess
from mlx_cache.bench.subject import on_our_blas
from mlx_cache.errors import CacheError

# glibc keeps freed buffers of up to 32 MB and reuses them, which would hide later growth. With
# this it returns them at once. That costs page faults, so no timed server runs with it.
_RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536"}
_MEMORY_NOTE = "Memory is measured once. RSS is sampled, and does not show Metal's buffers."


@dataclass
class _Result:
    """One server's runs of one workload."""

    server: ServerProcess
    figures: list[Figures] = field(default_factory=list)
    answers: dict[str, Answer] = field(default_factory=dict)  # by the request's messages
    failure: str = ""

    def spread(self, name: str) -> Spread | None:
        values = [value for run in self.figures if (value := run[name]) is not None]
        return Spread.of(values) if values else None

    def ratio(self, base: "_Result", name: str) -> Spread | None:
        """Divide a figure by the other server's, in each round in which both gave one."""
        rounds = zip(self.figures, base.figures, strict=False)  # the other may have failed
        pairs = [(own[name], other[name]) for own, other in rounds]
        ratios = [own / other for own, other in pairs if own is not None and other]
        return Spread.of(ratios) if ratios else None

    def cached_tokens(self) -> int | None:
        """Return the mean of a run's cached tokens, which shows whether a hit was one."""
        counts = [a.cached_tokens for a in self.answers.values() if a.cached_tokens is not None]
        return sum(counts) // len(self.figures) if counts else None


def add_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, metavar="NAME", help="of: %(choices)s")
    add("--library", action="store_true", help="add a small app on CacheEngine's chats")
    add(
        "--peer",
        type=_peer,
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help="add an OpenAI-compatible server, which must serve the folder {model} as "
        "default_model on 127.0.0.1:{port}. {folder} is an empty folder for its own files",
    )


def _peer(text: str) -> tuple[str, list[str]]:
    name, _, command = text.partition("=")
    if not name or "{port}" not in command:
        raise argparse.ArgumentTypeError("must be NAME=COMMAND, with {port} in the command")
    return name, shlex.split(command)


def compare(args: argparse.Namespace, layout: LayoutModel, progress: Progress) -> Table:
    chosen = {name: w for name, w in WORKLOADS.items() if name in (args.workloads or WORKLOADS)}
    servers = [
        ServerProcess(layout.saved, None),
        ServerProcess(layout.saved, layout.folder / "cache"),
    ]
    app = [*on_our_blas("mlx_cache.bench.serve.app"), "{model}", "{folder}", "{port}"]
    library = [("mlx-cache library", app)] * args.library
    for idx, (name, command) in enumerate(library + args.peer):
        servers.append(Peer(name, command, layout.saved, layout.folder / f"peer-{idx}"))
    notes = [f"{name}: {workload.about}." for name, workload in chosen.items()]
    notes += ["A ratio is to mlx_lm.server's figure in the same round."]
    notes += [f"--shrink has divided these lengths by up to {layout.shrink}."] * (layout.shrink > 1)
    notes += [_MEMORY_NOTE] * ("memory" in chosen)
    table = Table(f"Overlapping requests on {layout.name}", note="\n".join(notes))
    first_seed = 1

    def run(result: _Result, round_idx: int) -> None:
        if not result.failure:
            progress(f"{layout.name}: {name}, round {round_idx + 1}, {result.server.name}")
            _run(workload, Client(result.server, layout, first_seed + round_idx), result)

    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.callback(server.stop)
        for name, workload in chosen.items():
            results = [_Result(server) for server in servers]
            rounds = args.repeats if workload.is_timed else 1
            in_turn(results, run, rounds)
            first_seed += rounds
            table.rows += _rows(name, results, layout)
    return table


def _run(workload: Workload, client: Client, result: _Result) -> None:
    server = client.server
    try:
        if workload.needs_new_server or not server.is_running:
            _start_anew(server, workload)
        result.figures.append(workload.run(client))
        server.await_idle()  # so that no server works while the next is timed
        for answer in client.answers:
            _check_lengths(answer, client.layout)
            result.answers[str(answer.messages)] = answer
    except FAILURES as error:
        result.failure = str(error) if isinstance(error, CacheError) else repr(error)
        server.stop()


def _check_lengths(answer: Answer, layout: LayoutModel) -> None:
    """Raise unless the prompt and the reply had the lengths that every server is given."""
    if answer.is_cut:
        return
    if answer.prompt_tokens != (num_tokens := len(layout.tokens(answer.messages))):
        raise CacheError(f"a prompt has {answer.prompt_tokens} tokens instead of {num_tokens}")
    if answer.tokens != answer.max_tokens:
        raise CacheError(f"a reply has {answer.tokens} tokens instead of {answer.max_tokens}")


def _start_anew(server: ServerProcess, workload: Workload) -> None:
    server.stop()
    if server.folder:
        shutil.rmtree(server.folder, ignore_errors=True)
        server.folder.mkdir()
    server.start(None if workload.is_timed else _RETURN_FREED_MEMORY)
    server.await_ready()
    server.await_idle()


def _agree(answer: Answer, text: str) -> bool:
    """Compare an answer with a text. A stream that was cut off is compared as far as it got."""
    length = min(len(answer.text), len(text)) if answer.is_cut else None
    return answer.text[:length] == text[:length]


def _rows(
    workload: str, results: Sequence[_Result], layout: LayoutModel
) -> Iterator[dict[str, Cell]]:
    stock, ours = results[:2]

    def is_right(request: str, answer: Answer) -> bool:
        """Accept a text that ours and mlx_lm.server both give, or else a cold run's."""
        both = (result.answers.get(request) for result in (stock, ours))
        if all(other and _agree(answer, other.text) for other in both):
            return True
        return _agree(answer, layout.cold_text(answer))

    finished = [result for result in results if not result.failure]
    same_text = [all(itertools.starmap(is_right, r.answers.items())) for r in finished]
    for name in finished[0].figures[0] if finished else ():
        for result, is_same in zip(finished, same_text, strict=True):
            yield {
                "workload": workload,
                "figure": name,
                "cache": result.server.name,
                "median (range)": result.spread(name),
                "× mlx_lm.server": None if result is stock else result.ratio(stock, name),
                "cached tokens a run": result.cached_tokens(),
                "same text": is_same,
            }
    for result in results:
        if result.failure:
            yield {
                "workload": workload,
                "figure": f"failed: {result.failure}",
                "cache": result.server.name,
                "same text": False if result is ours else None,  # ours fails the command too
            }
