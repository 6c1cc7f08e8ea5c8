"""What the clients of vLLM, llama.cpp and SGLang send, and editors that fill in the middle."""

import mlx_lm
import openai
import pytest

from mlx_cache.bench.tiny import tiny_tokenizer
from mlx_cache.chat.errors import FieldError
from mlx_cache.chat.requests.options import Defaults
from mlx_cache.chat.requests.reading import read_turn
from mlx_cache.chat.templates.infill import Infill
from tests.chat.requests.support import BODIES
from tests.server.support import ANSWER, running, user
from tests.support import save_model

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
IDLE = {
    **{"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "min_tokens": 0, "bad_words": []},
    **{"use_beam_search": False, "top_n_sigma": -1, "lora": [], "prompt_logprobs": None},
    "samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
}
REFUSED = {
    **{"mirostat": 2, "typical_p": 0.9, "min_tokens": 5, "bad_words": ["a"], "dry_multiplier": 1},
    **{"use_beam_search": True, "prompt_logprobs": 0, "truncate_prompt_tokens": -1},
    **{"samplers": ["temperature"], "chat_template": "x", "extra_key": "k", "lora_path": "a"},
    **{"separate_reasoning": False, "repeat_penalty": "high", "include_stop_str_in_output": True},
}


@pytest.mark.parametrize("protocol", BODIES)
def test_every_route_reads_or_refuses_the_same_fields(protocol):
    def turn(**fields):
        defaults = Defaults({"top_k": 5}, max_tokens=7, thinking_budget=3)
        return read_turn(BODIES[protocol] | fields, protocol, defaults)

    assert turn(**IDLE) == turn(seed=-1) == turn()
    assert turn(top_k=-1) == turn(top_k=0) != turn()
    assert min(turn(max_tokens=-1).max_tokens, turn(n_predict=-1).max_tokens) > 1 << 30
    assert turn(n_predict=4, thinking_token_budget=2) == turn(max_tokens=4, thinking_budget=2)
    for size, ours in ((64, (1.2, 64)), (-1, (1.2, 0)), (0, (0, 0))):
        sampling = turn(repeat_penalty=1.2, repeat_last_n=size).sampling
        assert (sampling.repetition_penalty, sampling.repetition_context_size) == ours
    assert turn(documents=[{"text": "a"}]).template_settings == {"documents": [{"text": "a"}]}
    for name, value in REFUSED.items():
        with pytest.raises(FieldError) as caught:
            turn(**{name: value})
        assert caught.value.path == name


def test_the_fields_for_a_replys_end_are_obeyed(server):
    def reply(max_tokens=-1, **fields):
        fields |= {"thinking": False, "top_k": -1}
        return server.openai.chat.completions.create(
            model="m", messages=[user("Hi")], max_tokens=max_tokens, seed=-1, extra_body=fields
        ).choices[0]

    def text(**fields):
        create = server.openai.completions.create
        bias = {str(tokenizer.convert_tokens_to_ids("<|start|>")): 1e6}
        return (
            create(model="m", prompt="a", max_tokens=1, logit_bias=bias, **fields).choices[0].text
        )

    tokenizer = server.scheduler.info.tokenizer
    assert (reply().message.content, reply().finish_reason) == (ANSWER, "stop")
    stopped = reply(stop_token_ids=[tokenizer.convert_tokens_to_ids(" day!")])
    assert (stopped.message.content, stopped.finish_reason) == ("It is sunny. Good", "stop")
    assert reply(8, ignore_eos=True).finish_reason == "length"
    assert (text(), text(extra_body={"skip_special_tokens": True})) == ("<|start|>", "")
    with pytest.raises(openai.BadRequestError, match="min_tokens is not supported"):
        reply(min_tokens=3)


def test_a_suffix_gives_mlx_lms_answer_and_each_key_press_hits(tmp_path):
    folder, tokenizer = save_model("mamba2", tmp_path, vocab_size=272), tiny_tokenizer()
    tokenizer.add_tokens(FIM)
    tokenizer.save_pretrained(folder)
    head, suffix = "# {a} line of code\n" * 20, "\nreturn x"
    with running(folder) as server:

        def fill(prefix, **fields):
            create = server.openai.completions.create
            return create(model="m", prompt=prefix, suffix=suffix, max_tokens=6, **fields)

        fill(f"{head}x = ")
        second = fill(f"{head}x = f")
        assert second.usage.prompt_tokens_details.cached_tokens > len(head) - 4
        model, wrapper = mlx_lm.load(str(folder))
        prompt = f"{FIM[0]}{head}x = f{FIM[1]}{suffix}{FIM[2]}"
        assert (
            second.choices[0].text.strip()
            == mlx_lm.generate(model, wrapper, prompt, max_tokens=6).strip()
        )
        (ended,) = fill("", logit_bias={str(tokenizer.encode(FIM[3])[-1]): 100}).choices
        assert (ended.text, ended.finish_reason) == ("", "stop")
        with pytest.raises(openai.BadRequestError, match="suffix needs a prompt that is text"):
            fill([1, 2])


def test_a_marker_in_the_users_file_stays_text_and_codestral_takes_the_suffix_first():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["[PREFIX]", "[SUFFIX]", "\u200b"])
    text = tokenizer.decode(Infill(tokenizer).prompt("a [SUFFIX]", "{b}").tokens.tolist())
    assert text == "[SUFFIX]{b}[PREFIX]a [\u200bSUFFIX]"
