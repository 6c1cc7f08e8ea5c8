"""Chats with pictures, and stock mlx-vlm's answers to them."""

import base64
import functools
import io

import mlx_vlm
import numpy as np

from tests.models.vision.tiny import _LETTERS_ONLY
from tests.server.support import ROUTES, user

# As SmolVLM's does, it reads only lists of parts. It shows no picture in a tool's result.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}:{% for p in m.content %}"
    "{% if p.type == 'text' %}{{ p.text }}{% elif p.type == 'image' and m.role == 'user' %}@"
    "{% endif %}{% endfor %}<|end|>{% endfor %}<|start|>assistant:"
)
BIAS = {str(token): bias for token, bias in _LETTERS_ONLY.items()}


def file_of(image, kind="png", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def url_of(image, kind="png", **options):
    data = base64.b64encode(file_of(image, kind, **options)).decode()
    return f"data:image/{kind};base64,{data}"


def parts(*items):
    """Of texts, PIL images, and URLs in tuples."""
    urls = [None if isinstance(i, str) else i[0] if type(i) is tuple else url_of(i) for i in items]
    return [
        {"type": "image_url", "image_url": {"url": url}} if url else {"type": "text", "text": item}
        for item, url in zip(items, urls, strict=True)
    ]


def body(*items, max_tokens=4):
    messages = [user(parts(*items))]
    return {"messages": messages, "max_tokens": max_tokens, "logprobs": True, "logit_bias": BIAS}


def ask(server, *items, **more):
    return server.call("POST", ROUTES["chat"], body(*items) | more)


def logprobs(reply):
    return [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]


class Stock:
    def __init__(self, folder):
        self.model, self.processor = mlx_vlm.load(str(folder))
        self.mark = (folder / "chat_template.jinja").read_text().split("'user' %}")[1].split("{")[0]

    def prompt(self, *items):
        """Of one user message, with its pictures."""
        text = "".join(item if isinstance(item, str) else self.mark for item in items)
        images = [item for item in items if not isinstance(item, str)]
        return f"<|start|>user:{text}<|end|><|start|>assistant:", images or None

    def check(self, reply, *items):
        self.check_prompt(reply, *self.prompt(*items))

    def check_prompt(self, reply, prompt, images, tolerance=3e-4, **options):
        found = logprobs(reply)
        options |= {"max_tokens": len(found), "logit_bias": _LETTERS_ONLY, "temperature": 0}
        results = list(
            mlx_vlm.stream_generate(self.model, self.processor, prompt, images, **options)
        )
        assert reply["usage"]["prompt_tokens"] == results[0].prompt_tokens
        expected = [each.logprobs[each.token].item() for each in results[: len(found)]]
        np.testing.assert_allclose(found, expected, atol=tolerance)


stock = functools.cache(Stock)
