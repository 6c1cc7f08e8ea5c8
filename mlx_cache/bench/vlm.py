"""The first token of another question about a picture, beside mlx-vlm and its own cache."""

import argparse
import base64
import io
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mlx_cache.bench.report import Progress, Spread, Table, in_turn
from mlx_cache.bench.serve import servers
from mlx_cache.bench.subject import add_model_arguments, positive
from mlx_cache.chat.requests.parts import image_part, text_part
from mlx_cache.dependencies import require
from mlx_cache.models.loading.models import naming_failures, set_dtype

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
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
Reply = tuple[float, int, str]  # milliseconds to the first token, tokens skipped, and the text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, DEFAULT_MODEL, with_tiny=False)
    counts = range(1, len(_QUESTIONS))
    parser.add_argument("--repeats", type=positive, default=5, choices=counts, metavar="1..7")


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    mlx_vlm = require("mlx_vlm", extra="vlm", purpose="this benchmark")
    progress(f"Loading {args.model}")
    with naming_failures(args.model):
        model, processor = mlx_vlm.load(args.model)
    set_dtype(model, args.dtype)
    if hasattr(getattr(processor, "image_processor", None), "do_image_splitting"):
        processor.image_processor.do_image_splitting = False
    questions = [_INSTRUCTION + question for question in _QUESTIONS[: args.repeats + 1]]
    runs = _ask_libraries(mlx_vlm, model, processor, questions, progress)
    progress("Asking over HTTP")
    with tempfile.TemporaryDirectory() as folder:
        served = _ask_server(Path(model.model_path), Path(folder), questions, args.dtype)
    table = Table("Another question about one picture", note="Each time includes the processor's.")
    cold_ms, _, cold_texts = zip(*runs[_COLD], strict=True)
    for name, replies in (runs | {"mlx-cache serve, over HTTP": served}).items():
        times, skipped, texts = zip(*replies, strict=True)
        table.rows.append(
            {
                "cache": name,
                "first token ms": Spread.of(times),
                "× sooner": Spread.of(cold_ms).median / Spread.of(times).median,
                "skipped": min(skipped),
                "same text": texts == cold_texts,
            }
        )
    return [table]


def _ask_libraries(
    mlx_vlm: Any, model: Any, processor: Any, questions: list[str], progress: Progress
) -> dict[str, list[Reply]]:
    """Return each cache's replies to the questions after the first, which fills it."""
    from mlx_cache import CacheEngine, vlm
    from mlx_cache.models.vision.compat import stream_generate

    stock, ours = (partial(f, model, processor) for f in (stream_generate, vlm.stream_generate))
    caches = {
        "mlx-vlm, prompt_cache_state": partial(
            stock, prompt_cache_state=mlx_vlm.PromptCacheState()
        ),
        "mlx-cache, memory": partial(ours, engine=CacheEngine(model, processor)),
    }
    first, *prompts = (
        mlx_vlm.apply_chat_template(processor, model.config, question, num_images=1)
        for question in questions
    )
    picture, streams = _picture(), {_COLD: stock} | caches
    for stream in caches.values():
        _ask(stream, first, picture)

    def ask(name: str, idx: int) -> Reply:
        progress(f"Question {idx + 1} of {len(prompts)}: {name}")
        return _ask(streams[name], prompts[idx], picture)

    return dict(zip(streams, in_turn(list(streams), ask, len(prompts)), strict=True))


def _ask_server(model: Path, folder: Path, questions: list[str], dtype: str) -> list[Reply]:
    """Ask the questions over HTTP, with the picture as a PNG. Leave out the first answer."""
    file = io.BytesIO()
    _picture().save(file, "png")
    picture = image_part(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")
    served = _without_tiles(model, folder / "model")
    server = servers.ServerProcess(served, folder / "served", flags=["--dtype", dtype])
    answers = []
    with servers.running(server):
        for question in questions:
            server.await_idle()
            content = [picture, text_part(question)]
            answers.append(server.chat([{"role": "user", "content": content}], _REPLY_TOKENS))
    return [(a.first_token_ms, a.cached_tokens or 0, a.text.strip()) for a in answers[1:]]


def _without_tiles(model: Path, folder: Path) -> Path:
    """Link to the model's files, but with the processor's tiling off, as in this process."""
    folder.mkdir()
    for path in model.iterdir():
        if path.name in ("preprocessor_config.json", "processor_config.json"):
            config = json.loads(path.read_text())
            for part in (config, config.get("image_processor", {})):
                if "do_image_splitting" in part:
                    part["do_image_splitting"] = False
            (folder / path.name).write_text(json.dumps(config))
        else:
            (folder / path.name).symlink_to(path.resolve())
    return folder


def _ask(stream: Stream, prompt: str, picture: Any) -> Reply:
    started = time.perf_counter()
    results = stream(prompt, [picture], max_tokens=_REPLY_TOKENS, temperature=0.0)
    first = next(results)
    ms = (time.perf_counter() - started) * 1e3
    every = [first, *results]
    return ms, every[-1].cached_tokens, "".join(each.text for each in every).strip()


def _picture() -> Any:
    """Draw a picture of 640 × 480, with red rising to the right and green downwards."""
    from PIL import Image

    rows, columns = np.mgrid[0:255:480j, 0:255:640j]
    return Image.fromarray(np.dstack([columns, rows, 255 - columns]).astype(np.uint8))
