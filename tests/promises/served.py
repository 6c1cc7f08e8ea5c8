"""Sending a recorded request, and reducing its reply to what a release promises."""

import argparse
import contextlib
import io
import json
import re

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_cache.bench.tiny import tiny_tokenizer
from mlx_cache.cli.serve import run_serve
from tests.serving.support import save_scripted
from tests.support import build, save_model

ROOT = "$ROOT"  # stands for the folder of the models
# Their values depend on the moment, the machine, or how the store lays out its memory.
_BY_FORM = re.compile(
    r"created(_at)?|time|sequence_number|system_fingerprint|.*seconds.*|.*bytes|memory_.*|residents"
)
_ID_PREFIX = re.compile(r"chatcmpl-|cmpl-|msg_|resp_|rs_|fc_|")
_HEADERS = (
    *(f"Access-Control-Allow-{name}" for name in ("Methods", "Headers")),
    *("Vary", "Cache-Control", "X-Content-Type-Options", "Content-Security-Policy"),
)
_JOINED = {"role", "reasoning", "content", "text", "arguments", "thinking", "partial_json", "delta"}
_CHUNK_KINDS = ("role", "reasoning", "content", "text", "tool_calls", "finish_reason")


def save_models(root):
    save_scripted("llama", root / "scripted")
    save_model("llama", root / "llama")
    save_model("llama", root / "other", num_hidden_layers=1)
    (save_model("llama", root / "bare") / "chat_template.jinja").unlink()
    tiny_tokenizer(None).save_pretrained(root / "bare")
    model, lora = build("llama"), {"rank": 4, "scale": 2.0, "dropout": 0.0}
    model.freeze()
    linear_to_lora_layers(model, 2, lora)
    shapes = sorted((name, w.shape) for name, w in tree_flatten(model.trainable_parameters()))
    mx.random.seed(1)
    (root / "adapter").mkdir()
    weights = {name: 0.1 * mx.random.normal(shape) for name, shape in shapes}
    mx.save_safetensors(str(root / "adapter/adapters.safetensors"), weights)
    config = {"num_layers": 2, "lora_parameters": lora}
    (root / "adapter/adapter_config.json").write_text(json.dumps(config))


def in_folder(value, root):
    return json.loads(json.dumps(value).replace(ROOT, str(root)))


def flag_defaults():
    parser = argparse.ArgumentParser()
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        run_serve(parser, ["--help"])
    found = {}
    for action in parser._actions:
        is_parsed = action.type and isinstance(action.default, str)
        default = action.type(action.default) if is_parsed else action.default
        found |= dict.fromkeys(action.option_strings, default)
    return found | {"--cache-dir": type(found["--cache-dir"]).__name__}


def exchange(clients, root, route, body=None, headers=None):
    """The reply to a request. Its headers count only if the request has some."""
    response = clients.http(*route.split(), in_folder(body, root), headers)
    reply = {"status": response.status}
    if headers is not None:
        found = {name: response.getheader(name) for name in _HEADERS if response.getheader(name)}
        origin = "Access-Control-Allow-Origin"  # whose absence is promised too
        reply["headers"] = found | {origin: response.getheader(origin)}
    text = response.text.replace(str(root), ROOT)
    media_type = response.getheader("Content-Type", "").partition(";")[0]
    if response.status >= 400:  # only these two protocols had error objects, and words may change
        if route in ("POST /v1/messages", "POST /v1/responses"):
            reply["error"] = json.loads(text)["error"]["type"]
    elif response.status == 200:
        reply[media_type] = _by_form("", _READERS[media_type](text))
    return reply


def differences(recorded, found, where):
    """Each recorded field that is missing or has another value. New fields are allowed."""
    if isinstance(recorded, dict) and isinstance(found, dict):
        pairs = [(name, each, found.get(name, "<missing>")) for name, each in recorded.items()]
    elif isinstance(recorded, list) and isinstance(found, list) and len(recorded) == len(found):
        pairs = list(zip(range(len(found)), recorded, found, strict=True))
    else:
        are_floats = isinstance(recorded, float) and isinstance(found, float)
        is_same = abs(recorded - found) < 1e-3 if are_floats else recorded == found
        return [] if is_same else [f"{where}: {recorded!r} became {found!r}"]
    return [line for name, old, new in pairs for line in differences(old, new, f"{where}.{name}")]


def _by_form(name, value):
    if isinstance(value, dict):
        return {key: _by_form(key, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_by_form(name, each) for each in value]
    if isinstance(value, str) and value and re.fullmatch(r"(.*_)?id", name):
        return value if value.startswith(ROOT) else f"{_ID_PREFIX.match(value)[0]}*"
    if _BY_FORM.fullmatch(name) and value is not None:
        return "*" if isinstance(value, str) else "#"
    return round(value, 4) if isinstance(value, float) else value


def _read_json(text):
    value = json.loads(text)
    if value.get("object") == "list":  # without the models that this machine has downloaded
        value["data"] = [model for model in value["data"] if model["id"].startswith(ROOT)]
    return value


def _read_stream(text):
    """Neither keep-alives nor the places at which text was cut into chunks are promised."""
    events = []
    for lines in text.split("\n\n"):
        if fields := dict(re.findall(r"^(event|data): (.*)$", lines, re.MULTILINE)):
            event = {"done": True} if fields["data"] == "[DONE]" else json.loads(fields["data"])
            assert fields.get("event") == event.get("type")
            events.append(event)
    return _join_events(events) if "type" in events[0] else _join_chunks(events)


def _join_events(events):
    def place(event):
        return [event.get("type"), event.get("index"), event.get("output_index")]

    joined = [{}]
    for event in (event for event in events if event["type"] != "ping"):
        last = joined[-1]
        is_repeated = place(event) == place(last)
        if is_repeated and event["type"] == "content_block_delta":
            is_repeated = event["delta"]["type"] == last["delta"]["type"]
        joined[-1:] = [_merged("", last, event)] if is_repeated else [last, event]
    return joined[1:]


def _join_chunks(chunks):
    order, whole = [], {}
    for chunk in chunks:
        said = [choice | choice.get("delta", {}) for choice in chunk.get("choices", ())]
        kinds = [kind for each in said for kind in _CHUNK_KINDS if each.get(kind)]
        for kind in kinds + [kind for kind in ("usage", "cache", "done") if chunk.get(kind)]:
            order += [kind] * (order[-1:] != [kind])
        whole = _merged("", whole, chunk)
    return {"order": order, "whole": whole}


def _merged(name, old, new):
    if old is None or new is None:
        return new if old is None else old
    if isinstance(old, dict):
        return old | {key: _merged(key, old.get(key), value) for key, value in new.items()}
    if name in ("choices", "tool_calls"):
        by_index = [{each["index"]: each for each in items} for items in (old, new)]
        return list(_merged("", *by_index).values())
    return old + new if name in _JOINED else new


_READERS = {
    "application/json": _read_json,
    "text/event-stream": _read_stream,
    "text/html": lambda text: text[:15].lower(),
    "text/plain": lambda text: dict(re.findall(r"# TYPE (mlx_cache_\S+)(?<!_created) (\S+)", text)),
}
