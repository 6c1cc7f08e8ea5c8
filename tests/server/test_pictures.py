"""Pictures, for the models that mlx-lm gives a processor."""

import base64
import io

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models import gemma3_text
from mlx_lm.processors import muse_spark
from PIL import Image

from mlx_cache import CacheEngine
from mlx_cache.bench.tiny import tiny_tokenizer
from mlx_cache.cli.agent_server import ServerAddress
from mlx_cache.models.loading import given
from mlx_cache.models.loading import served as models
from tests.server.support import ROUTES, running, user
from tests.support import save_model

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
    monkeypatch.setattr(models, "load_processor", lambda *_: muse_spark.Processor())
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
    return [*earlier, user(parts)]


def stock_logprobs(folder, messages):
    model, tokenizer = mlx_lm.load(folder)
    url = messages[0]["content"][0]["image_url"]["url"]
    image = np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    text, pixel_values = muse_spark.Processor()(text, images=[image])
    prompt = mx.array(tokenizer.encode(text, add_special_tokens=False))
    embeddings = model.embed_inputs(prompt, pixel_values)
    steps = generate_step(prompt, model, max_tokens=3, input_embeddings=embeddings)
    return [logprobs[token].item() for token, logprobs in steps]


def test_an_image_request_is_reused_like_any_other_and_answered_as_by_mlx_lm(vision_model):
    asked = [(0, "What is in this picture, please?"), (0, "What is in this picture, please?")]
    asked += [(0, "What is in this picture, now?"), (1, "What is in this picture, please?")]
    with running(vision_model) as server:
        assert ServerAddress("127.0.0.1", server.port, None).endpoint(None).sees_pictures
        body = {"max_tokens": 3, "logprobs": True}
        replies = [
            server.call("POST", ROUTES["chat"], body | {"messages": about(*a)}) for a in asked
        ]
    found = [[t["logprob"] for t in r["choices"][0]["logprobs"]["content"]] for r in replies]
    expected = [stock_logprobs(vision_model, about(*each)) for each in asked]
    np.testing.assert_allclose(found, expected, atol=2e-4)
    assert found[0] != found[3]
    first, repeat, reworded, other_picture = (r["cache"]["cached_tokens"] for r in replies)
    assert (first, repeat) == (0, 44)
    assert reworded == 37
    assert other_picture <= 2


def test_a_picture_keeps_the_text_before_it_and_is_known_by_its_pixels(vision_model, tmp_path):
    text = [{"role": "user", "content": "Some words to begin with. " * 4}]
    with running(vision_model, cache_dir=tmp_path / "cache") as server:
        length = server.chat(text, max_tokens=1)["prompt_tokens"]
        first = server.chat(about(0, "And this?", text), max_tokens=1)
        assert first["cached_tokens"] >= length
    url = about(0, "", kind="bmp")[0]["content"][0]["image_url"]["url"]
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


def test_the_librarys_chats_give_mlx_lms_processor_their_pictures(vision_model, monkeypatch):
    monkeypatch.setattr(given, "load_processor", models.load_processor)
    messages = about(0, "What is in this picture, please?")
    with CacheEngine(*mlx_lm.load(vision_model)) as engine:
        reply = engine.chat(messages, max_tokens=3, logprobs=True)
    found = [each.logprob for each in reply.logprobs]
    np.testing.assert_allclose(found, stock_logprobs(vision_model, messages), atol=2e-4)
