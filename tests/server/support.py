"""A real server on loopback in this process, the official clients, and a model that uses a tool."""

import contextlib
import http.client
import itertools
import json
import threading
import time

import anthropic
import mlx.core as mx
import openai
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_cache.bench.tiny import tiny_tokenizer
from mlx_cache.engine.sequence import LiveSequence
from mlx_cache.server.access import Access
from mlx_cache.server.lifecycle import Server
from tests.api import drivers
from tests.support import ZOO, build, save_model

# Like Qwen3.5's: it refuses a late system message, and keeps thinking only since the last question.
TEMPLATE = """
{%- set last = namespace(user=0) %}
{%- for m in messages if m.role == 'system' and not m is sameas messages[0] %}
  {{- raise_exception('a system message must come first') }}
{%- endfor %}
{%- for m in messages %}
  {%- if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}
{%- endfor %}
{%- for tool in tools or [] %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}
    {{- '<|answer|>' if messages[loop.index0 - 1].role == 'tool' else '<|reply|>' }}
    {%- if m.reasoning_content and loop.index0 > last.user %}
      {{- '<think>' + m.reasoning_content + '</think>' }}
    {%- endif %}
    {{- m.content }}
    {%- for call in m.tool_calls or [] %}{% set tool_call = call.function %}
      {{- '\\n<tool_call>{"name": "' + tool_call.name + '", "arguments": ' }}
      {{- tool_call.arguments | tojson }}}</tool_call>
    {%- endfor %}<|end|>
  {%- else %}<|start|>{{ m.role + '\\n' + m.content }}<|end|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|answer|>' if messages[-1].role == 'tool' or enable_thinking is false else '<|reply|>' }}
{%- endif %}"""
THOUGHT = "I should look that up."
CALL = '{"name": "weather", "arguments": {"city": "Zürich", "input": "x"}}'
SCRIPTS = [
    ["<|reply|>", "<think>", THOUGHT, "</think>", "\n", "<tool_call>", CALL, "</tool_call>"],
    ["<|answer|>", "It is sun", "ny. Good", " day!"],
]
ANSWER = "It is sunny. Good day!"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
SYSTEM = "You report the weather, in as few words as will do, and you never guess."
ROUTES = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}


def save_scripted(name, folder):
    """A model of mlx-lm's own class whose weights make it follow ``SCRIPTS``: each embedding
    outweighs what the layers add to it, and the output layer maps it to the next token."""
    tokenizer, changes = tiny_tokenizer(TEMPLATE), {"vocab_size": 272, "tie_word_embeddings": False}
    tokenizer.add_tokens([piece for script in SCRIPTS for piece in script if len(piece) > 1])
    model = build(name, **changes)
    embeddings = model.model.embed_tokens
    embeddings.weight = 1000 * mx.random.normal(embeddings.weight.shape)
    model.lm_head.weight = mx.zeros_like(model.lm_head.weight)
    for script in SCRIPTS:
        for token, following in itertools.pairwise(tokenizer.encode("".join(script) + "<|end|>")):
            model.lm_head.weight[following] += embeddings.weight[token] / 1000
    folder.mkdir(parents=True, exist_ok=True)
    model.save_weights(str(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(ZOO[name]["config"] | changes))
    tokenizer.save_pretrained(folder)
    return folder


class Clients:
    """They check each response against their own types."""

    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        strict = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **strict)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **strict)

    def http(self, method, path, body=None, headers=None):
        """The response, with its ``text`` read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        with contextlib.closing(connection):
            connection.request(method, path, data, headers or {})
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def send(self, body):
        """Send a chat, and return the connection without reading the reply."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        connection.request("POST", ROUTES["chat"], json.dumps(body))
        return connection

    def call(self, method, path, body=None):
        response = self.http(method, path, body)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def rows(self, key="requests"):
        return self.call("GET", "/cache/requests")[key]

    def chat(self, messages, **body):
        """The ``cache`` object of a chat completion."""
        return self.call("POST", ROUTES["chat"], {"messages": messages, **body})["cache"]


@contextlib.contextmanager
def running(model, *flags, host="127.0.0.1", **cache_options):
    """``host`` is where the server believes that it listens."""
    with Server(drivers.server_settings(model, *flags, **cache_options)) as server:
        clients = Clients(server.port)
        clients.service, clients.scheduler = server.service, server.scheduler
        server.app.access = Access(server.service.settings, host)
        yield clients
        server.scheduler.finish()
        assert server.scheduler.manager.store.check() == []


@contextlib.contextmanager
def held_prefill(monkeypatch, after_tokens):
    """Holds the model inside the first prefill step past that position, until the block ends."""
    prefill, is_held, may_go_on = LiveSequence.prefill, threading.Event(), threading.Event()

    def held(sequence, *given, **how):
        if sequence.status.position >= after_tokens:
            is_held.set()
            assert may_go_on.wait(60)
        prefill(sequence, *given, **how)

    monkeypatch.setattr(LiveSequence, "prefill", held)
    try:
        yield is_held
    finally:
        may_go_on.set()


def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.005)


def user(text):
    return {"role": "user", "content": text}


def system(text=SYSTEM):
    return {"role": "system", "content": text}


def save_models(root):
    save_model("llama", root / "llama")
    save_model("llama", root / "other", num_hidden_layers=1)
    (save_model("llama", root / "bare") / "chat_template.jinja").unlink()
    tiny_tokenizer(None).save_pretrained(root / "bare")
    save_adapter(root / "adapter")


def save_adapter(folder, seed=1, kind="lora"):
    """For the tiny llama, as ``mlx_lm.lora`` writes it."""
    model, lora = build("llama"), {"rank": 4, "scale": 2.0, "dropout": 0.0}
    model.freeze()
    linear_to_lora_layers(model, 2, lora, use_dora=kind == "dora")
    shapes = sorted((name, w.shape) for name, w in tree_flatten(model.trainable_parameters()))
    mx.random.seed(seed)
    folder.mkdir(exist_ok=True)
    weights = {name: 0.1 * mx.random.normal(shape) for name, shape in shapes}
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"num_layers": 2, "lora_parameters": lora, "fine_tune_type": kind}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def events(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line[:7] == "data: {"]
