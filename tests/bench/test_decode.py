import argparse

import pytest

from mlx_cache.bench import compress, decode
from mlx_cache.bench.tiny import tiny_model
from mlx_cache.errors import InputError

pytestmark = pytest.mark.slow


def parse(benchmark, *argv):
    parser = argparse.ArgumentParser()
    benchmark.add_arguments(parser)
    return parser.parse_args(argv)


class ByteTokenizer:
    def encode(self, text, add_special_tokens):
        return list(text.encode())


def test_decode_compares_runs_that_gave_the_same_tokens(monkeypatch):
    monkeypatch.setattr(decode, "TINY", ("llama",))  # each architecture builds its own kernels
    argv = "--tiny-only", "--prompt-tokens=9", "--tiny-tokens=4", "--repeats=1"
    [table] = decode.run(parse(decode, *argv), lambda _: None)
    assert [row["model"] for row in table.rows] == ["tiny llama"]
    assert all(row["same tokens"] for row in table.rows)


def test_compress_reports_every_method_at_every_share():
    argv = "--prompt-tokens=210", "--passkeys=2", "--texts=2", "--scored-tokens=3"
    model = tiny_model("llama")
    [table] = compress.measure(model, ByteTokenizer(), parse(compress, *argv), lambda _: None)
    assert [row["rows"] for row in table.rows] == [210] + [105] * 5 + [52] * 5 + [21] * 5
    assert len({row["perplexity"] for row in table.rows}) == 16
    assert sum(row["passkeys, question hidden"] is not None for row in table.rows) == 4


def test_each_passkey_prompt_has_its_answer_once_and_deeper_than_the_last():
    tokenizer = ByteTokenizer()
    task = compress._passkeys(tokenizer, compress._passages(tokenizer, 300), 5, 300)
    pairs = [(bytes(p), bytes(a)) for p, a in zip(task.prompts, task.answers, strict=True)]
    assert all(len(prompt) == 300 and prompt.count(answer) == 1 for prompt, answer in pairs)
    depths = [prompt.index(answer) for prompt, answer in pairs]
    assert depths == sorted(set(depths))


@pytest.mark.parametrize(
    ("benchmark", "flag"), [(decode, "--repeats"), (compress, "--prompt-tokens")]
)
def test_a_count_that_is_too_small_is_named(benchmark, flag):
    with pytest.raises(InputError, match=f"{flag} must be at least"):
        benchmark.run(parse(benchmark, flag, "0"), lambda _: None)
