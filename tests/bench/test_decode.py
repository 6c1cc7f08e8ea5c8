import argparse

import pytest

from mlx_cache.bench import compress, decode
from mlx_cache.bench.needles import FORMS, needles
from mlx_cache.bench.tiny import tiny_model

pytestmark = pytest.mark.slow


def parse(benchmark, *argv):
    parser = argparse.ArgumentParser()
    benchmark.add_arguments(parser)
    return parser.parse_args(argv)


class ByteTokenizer:
    has_chat_template = True

    def encode(self, text, add_special_tokens):
        return list(text.encode())

    def decode(self, tokens):
        return bytes(token % 256 for token in tokens).decode("latin-1")

    def apply_chat_template(self, chat, **_):
        return f"<user>{chat[0]['content']}<assistant>"


def test_decode_compares_runs_that_gave_the_same_tokens():
    assert decode.measure(tiny_model("llama"), 9, 4, 1)["same tokens"]


def test_compress_reports_every_method(monkeypatch):
    tokenizer = ByteTokenizer()
    monkeypatch.setattr(compress, "load_model", lambda *_: (tiny_model("llama"), tokenizer))
    monkeypatch.setattr(compress, "_REPLY_TOKENS", 2)
    [table] = compress.run(parse(compress, "--prompt-tokens=210", "--passkeys=1"), lambda _: None)
    assert [row["bytes %"] for row in table.rows] == [100, 25, 19, 10, 50, 25, 19]
    assert [row["found"] for row in table.rows] == [0] * 7


def test_each_prompt_has_its_answer_once_and_deeper_than_the_last_of_its_form():
    depths = {form: [] for form in FORMS}
    for needle in needles(ByteTokenizer(), 15, 900):
        text, answer = bytes(needle.text), needle.answer.encode()
        assert len(needle.text + needle.question) == 900
        assert text.count(answer) == 1
        assert answer not in bytes(needle.question)
        depths[needle.form].append(text.index(answer))
    assert all(len(d) == 3 and d == sorted(d) for d in depths.values())


@pytest.mark.full
def test_real_weights_find_a_fact_from_the_first_step_with_a_quarter_kept(smollm2):
    model, tokenizer = smollm2
    methods = compress._methods(model, 240)
    needle = next(needles(tokenizer, 5, 240))
    for method, is_found in [("compressed", True), ("asked later", True), ("max_kv_size", False)]:
        percent = 50 if method == "asked later" else 25
        assert compress._finds(methods[method, percent], needle, tokenizer) == is_found
