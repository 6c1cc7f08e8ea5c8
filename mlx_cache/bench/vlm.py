"""The first token of a second question about a picture: in the library, over HTTP, and with
mlx-vlm's own caches."""

import argparse
import base64
import io
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mlx_cache.bench.report import Cell, Progress, Spread, Table
from mlx_cache.bench.serve import servers
from mlx_cache.bench.subject import add_model_arguments, positive
from mlx_cache.chat.requests.parts import image_part, text_part
from mlx_cache.dependencies import require
from mlx_cache.models.loading.models import naming_failures, set_dtype

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# mlx-vlm's apc_manager reuses whole blocks of 16 tokens, so it needs shared text after a picture.
_INSTRUCTION = "Answer the question below in a few words, and use only plain English for it. "
_QUESTIONS = (
    "Describe this picture.",
    "What colours are there?",
    "Is it a photograph?",
    "How bright is it?",
    "Where is the red?",
    "Name one shape.",
    "Does it show people?",
    "Which side is darker?",
)
_REPLY_TOKENS = 4
_COLD = "mlx-vlm, no cache"

Stream = Callable[..., Iterator[Any]]  # takes a prompt, a picture and options
Runs = dict[str, list[tuple[float, Any]]]  # by cache, what ``_ask`` gave for each question


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, DEFAULT_MODEL, with_tiny=False)
    add = parser.add_argument
    add("--tiles", action="store_true", help="let the processor cut the picture into tiles")
    add("--no-server", action="store_true", help="leave out the questions over HTTP")
    add("--repeats", type=positive, default=5, choices=range(1, len(_QUESTIONS)), metavar="1..7")


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    mlx_vlm = require("mlx_vlm", extra="vlm", purpose="this benchmark")
    progress(f"Loading {args.model}")
    with naming_failures(args.model):
        model, processor = mlx_vlm.load(args.model)
    set_dtype(model, args.dtype)
    if hasattr(getattr(processor, "image_processor", None), "do_image_splitting"):
        processor.image_processor.do_image_splitting = args.tiles
    prompts = [
        mlx_vlm.apply_chat_template(processor, model.config, _INSTRUCTION + question, num_images=1)
        for question in _QUESTIONS[: args.repeats + 1]
    ]
    with tempfile.TemporaryDirectory() as folder:
        runs, opening_ms = _race(model, processor, prompts, Path(folder), progress)
        table = _table(runs, opening_ms)
        if not args.no_server:
            progress("Asking over HTTP")
            answers = _ask_server(Path(model.model_path), Path(folder), args)
            table.rows.append(_served_row(answers, runs[_COLD]))
    return [table]


def _race(
    model: Any, processor: Any, prompts: list[str], folder: Path, progress: Progress
) -> tuple[Runs, list[float]]:
    from mlx_vlm import PromptCacheState
    from mlx_vlm.apc import APCManager, DiskBlockStore

    from mlx_cache import vlm
    from mlx_cache.api.cache_engine import CacheEngine
    from mlx_cache.models.vision.compat import stream_generate

    stock, ours = (partial(f, model, processor) for f in (stream_generate, vlm.stream_generate))
    picture, state, in_memory = _picture(), PromptCacheState(), CacheEngine(model, processor)
    runs: Runs = {}
    opening_ms = []
    for number, prompt in enumerate(prompts):
        progress(f"Question {number + 1} of {len(prompts)}")
        # A new one each time: it serves a picture only from its disk, and only if its memory
        # does not hold the prompt.
        apc, started = APCManager(disk=DiskBlockStore(folder / "apc")), time.perf_counter()
        with CacheEngine(model, processor, cache_dir=folder / "ours") as engine, closing(apc):
            opening_ms.append((time.perf_counter() - started) * 1e3)
            streams: dict[str, Stream] = {_COLD: stock} if number else {}
            streams |= {
                "mlx-vlm, prompt_cache_state": partial(stock, prompt_cache_state=state),
                "mlx-vlm, disk, new apc_manager": partial(stock, apc_manager=apc),
                "mlx-cache, memory": partial(ours, engine=in_memory),
                "mlx-cache, disk, new engine": partial(ours, engine=engine),
            }
            for name, stream in streams.items():
                run = _ask(stream, prompt, picture)
                apc.disk.flush()  # so that no writer runs beside the next contestant
                engine.flush()
                if number:
                    runs.setdefault(name, []).append(run)
    return runs, opening_ms


def _ask_server(model: Path, folder: Path, args: argparse.Namespace) -> list[servers.Answer]:
    """Ask the questions over HTTP, with the picture as a PNG. Leave out the first answer."""
    file = io.BytesIO()
    _picture().save(file, "png")
    picture = image_part(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")
    served = _with_tiles(model, folder / "model", args.tiles)
    server = servers.ServerProcess(served, folder / "served", flags=["--dtype", args.dtype])
    answers = []
    with servers.running(server):
        for question in _QUESTIONS[: args.repeats + 1]:
            server.await_idle()
            content = [picture, text_part(_INSTRUCTION + question)]
            answers.append(server.chat([{"role": "user", "content": content}], _REPLY_TOKENS))
    return answers[1:]


def _with_tiles(model: Path, folder: Path, has_tiles: bool) -> Path:
    """Link to the model's files, but with the processor's tiling set as in this process."""
    folder.mkdir()
    for path in model.iterdir():
        if path.name in ("preprocessor_config.json", "processor_config.json"):
            config = json.loads(path.read_text())
            for part in (config, config.get("image_processor", {})):
                if "do_image_splitting" in part:
                    part["do_image_splitting"] = has_tiles
            (folder / path.name).write_text(json.dumps(config))
        else:
            (folder / path.name).symlink_to(path.resolve())
    return folder


def _served_row(answers: list[servers.Answer], cold: list[tuple[float, Any]]) -> dict[str, Cell]:
    """Return the server's row. A client sees no tokens, so this compares the texts."""
    times = Spread.of(answer.first_token_ms for answer in answers)
    return {
        "cache": "mlx-cache serve, over HTTP",
        "first token ms": times,
        "× sooner": Spread.of(ms for ms, _ in cold).median / times.median,
        "skipped": min(answer.cached_tokens or 0 for answer in answers),
        "same tokens": [a.text.strip() for a in answers] == [r.text.strip() for _, r in cold],
    }


def _table(runs: Runs, opening_ms: list[float]) -> Table:
    cold = runs[_COLD]
    cold_ms = Spread.of(ms for ms, _ in cold).median
    table = Table(
        f"Another question about one picture ({cold[-1][1].prompt_tokens} tokens)",
        note=f"Each time includes the processor's. A new engine took {Spread.of(opening_ms)} ms "
        "to make, which is not in its row.",
    )
    for name, own in runs.items():
        times = Spread.of(ms for ms, _ in own)
        table.rows.append(
            {
                "cache": name,
                "first token ms": times,
                "× sooner": cold_ms / times.median,
                "skipped": min(last.cached_tokens for _, last in own),
                "same tokens": [r.token_ids for _, r in own] == [r.token_ids for _, r in cold],
            }
        )
    return table


def _ask(stream: Stream, prompt: str, picture: Any) -> tuple[float, Any]:
    """Return the milliseconds to the first token, and the last result, with the whole text."""
    started = time.perf_counter()
    results = stream(prompt, [picture], max_tokens=_REPLY_TOKENS, temperature=0.0)
    first = next(results)
    ms = (time.perf_counter() - started) * 1e3
    every = [first, *results]
    every[-1].text = "".join(each.text for each in every)
    return ms, every[-1]


def _picture() -> Any:
    """Draw a picture of 640 × 480, with red rising to the right and green downwards."""
    from PIL import Image

    rows, columns = np.mgrid[0:255:480j, 0:255:640j]
    return Image.fromarray(np.dstack([columns, rows, 255 - columns]).astype(np.uint8))
