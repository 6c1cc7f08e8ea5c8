"""The server's generation thread, in this process: images, and requests that overlap."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import server
from mlx_lm.models import gemma3_text
from mlx_lm.models.cache import LRUPromptCache
from mlx_lm.processors import muse_spark
from PIL import Image

from mlx_cache.bench.tiny import tiny_tokenizer
from tests.frontends import drivers
from tests.serving.support import running, user
from tests.support import cold, save_model, shared, tokens

TEMPLATE = (
    "{% for m in messages %}<|start|>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text or '<|patch|>' }}{% endfor %}{% endif %}<|end|>{% endfor %}"
)


@pytest.fixture
def vision_model(tmp_path, monkeypatch):
    """mlx-lm's one vision model runs only on Metal. This is its processor on a text model, whose
    embeddings of a picture's tokens are shifted by an amount that depends on the pixels."""

    def embed_inputs(model, inputs, pixel_values):
        shift = mx.where(inputs == 256, 50 * pixel_values[0].mean(), 0)
        return model.model.embed_tokens(inputs) + shift[:, None]

    monkeypatch.setattr(gemma3_text.Model, "embed_inputs", embed_inputs, raising=False)
    monkeypatch.setattr(server, "load_processor", lambda *_: muse_spark.Processor())
    folder, tokenizer = (
        save_model("gemma3_text", tmp_path, vocab_size=260),
        tiny_tokenizer(TEMPLATE),
    )
    tokenizer.add_tokens(["<|patch|>", "<|image_start|>", "<|image_end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def about(seed, question, earlier=(), kind="png"):
    pixels, file = np.random.default_rng(seed).integers(0, 255, (84, 84, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    url = f"data:image/{kind};base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    messages = [*earlier, {"role": "user", "content": parts}]
    return server.CompletionRequest("chat", "", messages, None, None)


def test_an_image_request_is_reused_like_any_other_and_answered_as_by_mlx_lm(vision_model):
    folder = vision_model
    asked = [(0, "What is in this picture, please?"), (0, "What is in this picture, please?")]
    asked += [(0, "What is in this picture, now?"), (1, "What is in this picture, please?")]
    provider = server.ModelProvider(drivers.server_arguments("--model", str(folder)))
    stock = server.ResponseGenerator(provider, LRUPromptCache(0))
    try:
        expected = [
            list(stock.generate(about(*a), drivers.generation_arguments(3))[1]) for a in asked
        ]
    finally:
        stock.stop_and_join()
    ours = drivers.Server(folder)
    try:
        found = [ours.send(about(*each), len(e)) for each, e in zip(asked, expected, strict=True)]
    finally:
        ours.close()
    for answer, responses in zip(found, expected, strict=True):
        assert answer.tokens == [response.token for response in responses]
        np.testing.assert_allclose(answer.logprobs, [r.logprob for r in responses], atol=2e-4)
    assert found[0].logprobs != found[3].logprobs
    first, repeat, reworded, other_picture = (answer.cached for answer in found)
    assert (first, repeat) == (0, 44)
    assert reworded == 37
    assert other_picture <= 2


def test_a_picture_keeps_the_text_before_it_and_is_known_by_its_pixels(vision_model, tmp_path):
    text = [{"role": "user", "content": "Some words to begin with. " * 4}]
    with running(vision_model, cache_dir=tmp_path / "cache") as server:
        length = server.chat(text, max_tokens=1)["prompt_tokens"]
        first = server.chat(about(0, "And this?", text).messages, max_tokens=1)
        assert first["cached_tokens"] >= length
    url = about(0, "", kind="bmp").messages[0]["content"][0]["image_url"]["url"]
    source = {"type": "base64", "media_type": "image/bmp", "data": url.partition(",")[2]}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "And this?"}]
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "And this?"}]
    with running(vision_model, cache_dir=tmp_path / "cache") as server:
        message = server.anthropic.messages.create(
            model="x", max_tokens=1, system=text[0]["content"], messages=[user(blocks)]
        )
        response = server.openai.responses.create(
            model="x", max_output_tokens=1, instructions=text[0]["content"], input=[user(parts)]
        )
    assert message.cache["tier"] == "disk"
    for again in (message, response):
        assert again.cache["cached_tokens"] == first["prompt_tokens"] - 1


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
@pytest.mark.slow
def test_requests_that_overlap_keep_their_own_salts_and_answers(name, tmp_path):
    ours = drivers.Server(save_model(name, tmp_path), "--prefill-step-size", "16", block_size=16)
    asked = [(tokens(60) + tokens(n, n), "ab"[n % 2]) for n in range(1, 7)]
    try:
        with ThreadPoolExecutor(6) as pool:
            found = list(pool.map(lambda each: ours.ask(each[0], 3, salt=each[1]), asked))
        assert [a.tokens for a in found] == [
            cold(shared(name), p, max_tokens=3)[0] for p, _ in asked
        ]
        assert ours.ask(asked[0][0], 1, salt="b").cached == 60
        assert ours.ask(asked[0][0], 1).cached == 0
    finally:
        ours.close()
