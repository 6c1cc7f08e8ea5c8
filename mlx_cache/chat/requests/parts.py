"""The parts of a message's content, and what stands in for those that a model cannot read."""

import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from mlx_cache.chat.requests.fields import Json, field, read_each
from mlx_cache.errors import InputError

MARK = "cache_control"  # on a part or a tool: the client expects to resume after it

# Claude Code's, which changes with every request and is not meant for the model.
_BILLING_HEADER = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*")
_BOOKKEEPING = ("type", "id", "call_id", "tool_use_id", "caller", "signature", "fingerprint")
_HIDDEN = re.compile("encrypted_|cache_control|prompt_cache_breakpoint")  # at any depth
_ENCODED_FILE = re.compile(r"data:[^,\s]*;base64,.*|[A-Za-z0-9+/=_-]{1000,}", re.DOTALL)


def text_part(text: str, mark: Any = None) -> Json:
    return {"type": "text", "text": encodable(text)} | ({MARK: mark} if mark else {})


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def omitted(kind: str) -> Json:
    return text_part(f"[{kind:.100} omitted: this model cannot read it]")


def unknown_part(part: Json) -> Json:
    """Return the text of a part whose type no reader knows, or a note if it has none."""
    kind = part["type"]
    text = part.get("text") or (part.get("refusal") if kind == "refusal" else None)
    return text_part(text) if isinstance(text, str) else omitted(kind)


def described(item: Json) -> Json:
    """Show as text an item that templates have no place for, such as a hosted tool's result."""
    shown = json.dumps(readable_fields(item), ensure_ascii=False, sort_keys=True)
    return text_part(f"[{item['type']:.100}: {shown}]")


def readable_fields(item: Json) -> Json:
    """Return an item without its type, ids, nulls, encrypted text and the bytes of files."""
    return dict(_readable({name: v for name, v in item.items() if name not in _BOOKKEEPING}))


def _readable(value: Any) -> Any:
    if isinstance(value, dict):
        kept = (name for name in value if not _HIDDEN.match(name) and value[name] is not None)
        return {name: _readable(value[name]) for name in kept}
    if isinstance(value, list):
        return list(map(_readable, value))
    is_file = isinstance(value, str) and _ENCODED_FILE.fullmatch(value)
    return omitted("file")["text"] if is_file else value


def encodable(value: Any) -> Any:
    """Replace each half of a surrogate pair, as in a cut emoji, since no tokenizer takes one."""
    try:
        return _with_texts(value, lambda text: text.encode(errors="replace").decode())
    except RecursionError:
        raise InputError("the request has a value that is nested too deeply") from None


def defused(value: Any, marker: re.Pattern[str]) -> Any:
    """Put a zero-width space into each marker in a value's texts, so that it is read as text."""
    return _with_texts(value, partial(marker.sub, lambda m: f"{m[0][0]}\u200b{m[0][1:]}"))


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_with_texts(k, change): _with_texts(each, change) for k, each in value.items()}
    if isinstance(value, list):
        return [_with_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def content_list(content: str | list[Any]) -> list[Any]:
    """Return content as a list of parts. Every protocol also takes plain text for one."""
    return [text_part(content)] if isinstance(content, str) else content


def result_parts(
    name: str, content: str | list[Any], read: Callable[[Any], list[Json]]
) -> list[Json]:
    """Read the parts of a tool's result. The tool wrote them, so one that is malformed gets a
    note."""

    def parts(block: Any) -> list[Json]:
        kind = field(block, "type", str)
        try:
            return read(block)
        except InputError:
            return [omitted(kind)]

    return paragraphs(read_each(name, content_list(content), parts))


def marked(parts: list[Json], mark: Any) -> list[Json]:
    is_possible = mark and parts and parts[-1]["type"] == "text"
    return [*parts[:-1], parts[-1] | {MARK: mark}] if is_possible else parts


def unmarked(item: Json) -> Json:
    return {name: value for name, value in item.items() if name != MARK}


def without_billing_header(parts: Iterable[Json]) -> list[Json]:
    kept = (p | {"text": _BILLING_HEADER.sub("", p["text"])} if "text" in p else p for p in parts)
    return [part for part in kept if part.get("text") != ""]


def add_paragraph(parts: list[Json], more: list[Json]) -> None:
    """Extend ``parts`` in place, with a blank line between two texts."""
    if parts and more and parts[-1]["type"] == more[0]["type"] == "text":
        parts.append(text_part("\n\n"))
    parts.extend(more)


def paragraphs(groups: Iterable[list[Json]]) -> list[Json]:
    joined: list[Json] = []
    for group in groups:
        add_paragraph(joined, group)
    return joined
