"""The replay of drafts finds each reply once, and counts its passes rightly."""

import json

import pytest

from mlx_cache.bench import drafts
from mlx_cache.bench.drafts import PUBLISHED_COSTS, DecodeTally, replay_reply
from mlx_cache.bench.tiny import tiny_tokenizer
from mlx_cache.chat.requests.chat import tool_call
from mlx_cache.cli import main
from mlx_cache.engine.drafts.drafter import Drafter, Proposal
from mlx_cache.engine.drafts.policy import Drafts, PassCosts

PANGRAM = "Pack my box with five dozen liquor jugs. " * 4


class Scripted(Drafter):
    def __init__(self, tokens):
        self.rest = tokens

    def extend(self, token):
        self.rest = self.rest[1:]

    def propose(self, max_tokens):
        return Proposal(self.rest, [1.0] * len(self.rest))


def said(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[idx % 2], "content": text} for idx, text in enumerate(texts)]


@pytest.fixture
def bench(tmp_path):
    """The tokenizer has one token a character, and its folder has no weights."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.chat_template = tokenizer.chat_template.replace("<|", "<|im_")
    tokenizer.save_pretrained(tmp_path / "model")

    def run(requests, *flags):
        trace, out = tmp_path / "trace.jsonl", tmp_path / "out.json"
        trace.write_text("\n".join(map(json.dumps, requests)))
        code = main(["bench", "drafts", str(trace), *map(str, flags), "--json", str(out)])
        return code or json.loads(out.read_text())["tables"][0]

    return run


def test_passes_and_waits_are_charged_as_the_engine_would_make_them():
    reply, tally = list(range(10)), DecodeTally()
    expected = [*reply[:6], 99, *reply[7:]]
    replay_reply(Drafts([Scripted(expected)], PassCosts(((4, 1.5),))), reply, tally)
    # After one wait, the drafts are 1 2 3, then 5 99 7, then 7 8 9, which ends the reply.
    assert tally == DecodeTally(9, 6, pytest.approx(0.05 + 3 * 1.55))


@pytest.mark.parametrize("costs", PUBLISHED_COSTS.values())
def test_a_reply_without_drafts_costs_a_step_a_token(costs):
    tally = DecodeTally()
    replay_reply(Drafts([], costs), list(range(10)), tally)
    assert tally == DecodeTally(9, 0, 9)


def test_each_reply_is_replayed_once_and_a_copy_gains(bench, tmp_path):
    chat = said(PANGRAM, PANGRAM, "Again.", PANGRAM + "!", "Thanks.")
    table = bench([chat[:1], chat[:3], chat], "--model", tmp_path / "model")
    assert table["title"] == "Drafts on 2 replies, computed from published costs"
    assert "no thinking" in table["note"]
    assert [row["tokens"] for row in table["rows"]] == [2 * len(PANGRAM) + 1] * 2
    assert all(row["× decode speed"] > 1.5 and row["% from drafts"] > 80 for row in table["rows"])


def test_calls_are_written_as_xml_by_default(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(drafts, "DEFAULT_MODEL", str(tmp_path / "model"))
    call = tool_call("1", "edit", json.dumps({"path": "a\nb", "items": [1, 2]}))
    reply = {"role": "assistant", "content": "Now.", "reasoning": "Hm.", "tool_calls": [call]}
    written = (
        "<think>\nHm.\n</think>\n\nNow.\n\n<tool_call>\n<function=edit>\n"
        "<parameter=path>\na\nb\n</parameter>\n<parameter=items>\n[1, 2]\n</parameter>\n"
        "</function>\n</tool_call>"
    )
    table = bench([[*said("Edit."), reply]])
    assert table["rows"][0]["tokens"] == len(written)
    assert "no thinking" not in table["note"]


@pytest.mark.parametrize(
    ("requests", "model", "cause"),
    [
        ([said("Hi")], "model", "holds no reply"),
        ([{"hash_ids": [1, 2]}], "model", "drafts need the replies' text"),
        ([said("Hi", "Hello")], "missing", "there is no such folder"),
    ],
)
def test_bad_input_is_named(bench, tmp_path, capsys, requests, model, cause):
    assert bench(requests, "--model", tmp_path / model) == 2
    assert cause in capsys.readouterr().err
