"""The multi-token head gives what mlx-vlm's drafter gives, from a folder that mlx-vlm has made."""

import contextlib
import copy
import functools
import json
from unittest import mock

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_flatten

from mlx_cache import CacheEngine, InputError
from mlx_cache.engine.drafts.trial import draft_verdict
from mlx_cache.models.token_head import (
    HeadState,
    is_token_head,
    load_token_head,
    reporting_hidden_states,
)
from tests import support, zoo
from tests.api.drivers import Server, Submitted
from tests.engine.drafts.support import CHEAP_PASSES, with_cheap_passes

pytest.importorskip("mlx_vlm")

from mlx_vlm.speculative.drafters import qwen3_5_mtp
from mlx_vlm.speculative.drafters.qwen3_5_mtp.split import Qwen3_5MTPSplitter, Qwen3NextMTPSplitter
from mlx_vlm.utils import load_model as load_with_mlx_vlm

TEXT = zoo.ALL["qwen3_5"]["config"]["text_config"] | {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "rope_parameters": {
        "type": "default",
        "mrope_section": [2, 1, 1],
        "rope_theta": 100,
        "partial_rotary_factor": 0.25,
    },
}
KINDS = {
    "dense": {},
    "tied": {"tie_word_embeddings": True},
    "experts": {"num_experts": 4},
    "two layers": {"mtp_num_hidden_layers": 2},
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Give a target, and the folder that mlx-vlm's splitter makes of a head with random weights."""

    @functools.cache
    def make(kind, **quantization):
        text, source = TEXT | KINDS[kind], tmp_path_factory.mktemp("source")
        target = support.build("qwen3_5", text_config=copy.deepcopy(text))
        config = {"model_type": "qwen3_5", "text_config": text}
        head = qwen3_5_mtp.Model(qwen3_5_mtp.ModelConfig.from_dict(copy.deepcopy(config)))
        zoo.reinit(head)
        weights = {f"mtp.{name}": each for name, each in tree_flatten(head.parameters())}
        mx.save_safetensors(source / "model.safetensors", weights, metadata={"format": "mlx"})
        (source / "config.json").write_text(json.dumps(config))
        output = str(tmp_path_factory.mktemp("head"))
        return target, Qwen3_5MTPSplitter().split(str(source), output, **quantization)

    return make


def pairs(target, num_tokens):
    """Return the target's hidden states on a random text, and the token that follows each."""
    tokens = mx.array(support.tokens(num_tokens + 1))
    return target.model(tokens[None, :-1])[0], tokens[1:]


def oracle(folder, target, hidden, tokens, num_tokens, start=0):
    """Return the guesses of mlx-vlm's drafter, and their probabilities."""
    config, chances = mlx_lm.utils.load_config(folder), []
    if "quantization" in config:
        drafter = load_with_mlx_vlm(folder)
    else:  # that loader forgets a second layer
        drafter = qwen3_5_mtp.Model(qwen3_5_mtp.ModelConfig.from_dict(config))
        drafter.load_weights(str(folder / "model.safetensors"))

    def sampler(logits):
        chances.append(mx.softmax(logits, axis=-1).max().item())
        return logits.argmax(axis=-1)

    drafter.reset(target)
    drafter.set_shared_kv({}, start)
    if len(tokens) > 1:
        fed = mx.concatenate([tokens[:1], tokens[:-1]])[None]  # the first is not read
        drafter.prefill_from_target_hidden(fed, hidden[None], tokens[-1].item(), sampler)
    block = drafter.draft_block(tokens[-1].item(), hidden[None, -1:], None, num_tokens + 1, sampler)
    return block[0].tolist(), pytest.approx(chances, rel=1e-3)


def proposed(state, num_tokens):
    return tuple(each.tolist() for each in state.propose(num_tokens))


@pytest.mark.parametrize(
    ("kind", "quantization"),
    [
        *((kind, {}) for kind in KINDS),
        ("dense", {"q_bits": 4, "q_group_size": 32}),
        ("experts", {"q_bits": 8, "q_group_size": 32}),
    ],
)
def test_every_round_proposes_what_mlx_vlm_does_from_the_kept_tokens(made, kind, quantization):
    target, folder = made(kind, **quantization)
    head = load_token_head(folder, target)
    assert ("scales" in head.layers[0].self_attn.q_proj) == bool(quantization)
    state, (hidden, tokens) = HeadState(head, target), pairs(target, 20)
    for start, end in [(0, 7), (7, 8), (8, 12), (12, 20)]:
        state.extend(hidden[start:end], tokens[start:end])
        expected = oracle(folder, target, hidden[:end], tokens[:end], 4)
        assert proposed(state, 4) == expected
        assert proposed(state, 4) == expected


def test_it_starts_from_the_last_token_of_a_prompt_that_was_a_hit(made):
    target, folder = made("dense")
    hidden, tokens = (each[-1:] for each in pairs(target, 50))
    state = HeadState(load_token_head(folder, target), target)
    assert proposed(state, 3) == ([], [])
    state.extend(hidden, tokens)
    assert proposed(state, 0) == ([], [])
    assert proposed(state, 5) == oracle(folder, target, hidden, tokens, 5, start=50)


def test_it_keeps_up_with_a_long_reply_in_which_it_is_seldom_asked(made):
    target, folder = made("dense")
    head = load_token_head(folder, target)
    state, (hidden, tokens) = HeadState(head, target), pairs(target, 300)
    for idx in range(300):
        state.extend(hidden[idx : idx + 1], tokens[idx : idx + 1])
        if idx == 253:  # the guesses cross the end of the rows' first allocation
            state.propose(6)
    assert proposed(state, 3) == oracle(folder, target, hidden, tokens, 3)
    assert sum(rows.nbytes for rows in state._cache) == 512 * head.nbytes_per_token


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next"])
def test_a_pass_reports_its_hidden_states_and_the_model_is_unchanged(name):
    model, reported, tokens = support.shared(name), [], mx.array([support.tokens(9)])
    logits = reporting_hidden_states(model, reported.append)(tokens, cache=model.make_cache())
    assert mx.array_equal(logits, model(tokens, cache=model.make_cache()))
    (hidden,) = reported
    assert mx.array_equal(hidden, model.model(tokens, model.make_cache()))


def test_a_head_of_qwen3_next_proposes_what_mlx_vlm_does(made, tmp_path):
    config = zoo.ALL["qwen3_next"]["config"]
    weights = mx.load(str(made("experts")[1] / "model.safetensors"))
    weights = {f"mtp.{name}": each for name, each in weights.items()}
    mx.save_safetensors(tmp_path / "model.safetensors", weights, metadata={"format": "mlx"})
    (tmp_path / "config.json").write_text(json.dumps(config))
    folder = Qwen3NextMTPSplitter().split(str(tmp_path), str(tmp_path / "head"))
    target = support.shared("qwen3_next")
    state, (hidden, tokens) = HeadState(load_token_head(folder, target), target), pairs(target, 9)
    state.extend(hidden, tokens)
    assert proposed(state, 4) == oracle(folder, target, hidden, tokens, 4)


def test_a_head_is_told_from_a_model_by_its_config(made, tmp_path):
    target, folder = made("dense")
    assert is_token_head(mlx_lm.utils.load_config(folder))
    assert not is_token_head(mlx_lm.utils.load_config(support.save_model("qwen3_5", tmp_path)))
    with pytest.raises(InputError, match="not a multi-token head"):
        load_token_head(tmp_path, target)


def test_loading_reads_no_weight(made):
    target, folder = made("dense")
    before = mx.get_active_memory()
    head = load_token_head(folder, target, "bfloat16")
    assert mx.get_active_memory() - before < head.fc.weight.nbytes
    assert head.fc.weight.dtype == mx.bfloat16


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", None, "the model's type is llama"),
        ("qwen3_5", {"hidden_size": 32}, "hidden_size of 64, and the model's is 32"),
        ("qwen3_5", {"vocab_size": 300}, "vocab_size of 256, and the model's is 300"),
        ("qwen3_5", {"num_experts": 4}, "num_experts of 0, and the model's is 4"),
    ],
)
def test_a_head_of_another_model_is_refused(made, name, changes, cause):
    other = support.build(name, **({"text_config": TEXT | changes} if changes else {}))
    with pytest.raises(InputError, match=f"does not fit the model: .*{cause}"):
        load_token_head(made("dense")[1], other)


def test_a_head_drafts_after_a_hit_changes_no_token_and_costs_no_hit(made, monkeypatch):
    (target, folder), prompt, fed = made("dense"), support.tokens(40), []
    expected, extend = support.cold(target, prompt, max_tokens=30), HeadState.extend
    right = mx.array(expected[0])

    def noted(state, hidden, tokens):
        fed.append((hidden, tokens))
        extend(state, hidden, tokens)

    def half_right(state, count):
        """Random weights guess nothing. These guesses are wrong at every fifth place."""
        own, chances = propose(state, count)
        guesses = mx.concatenate([right, right])[len(fed) :][:count]
        return mx.where((mx.arange(count) + len(fed)) % 5 == 0, own, guesses), chances

    propose = HeadState.propose
    monkeypatch.setattr(HeadState, "extend", noted)
    monkeypatch.setattr(HeadState, "propose", half_right)
    engine = CacheEngine(target, support.tokenizer())
    engine.prefill(prompt)
    how = {"draft_model": load_token_head(folder, target), "drafts": False, "max_tokens": 30}
    with with_cheap_passes():
        support.assert_same(support.run(engine.stream_generate(prompt, **how)), expected)
    assert (engine.last_reuse.cached_tokens, engine.last_reuse.drafted_tokens > 15) == (39, True)
    hidden, tokens = map(mx.concatenate, map(list, zip(*fed, strict=True)))
    plain = target.model(mx.array([prompt + expected[0]]))[0, 39 : 39 + len(tokens)]
    assert tokens.tolist() == expected[0][: len(tokens)]
    assert mx.allclose(hidden, plain, atol=1e-3)
    assert support.ask(engine, target, [*prompt, *expected[0], 5])[1].cached_tokens == 70


def test_the_server_takes_a_head_as_its_draft_model(made, tmp_path):
    (target, folder), prompts = made("dense"), [support.tokens(20, seed) for seed in range(2)]
    saved = support.save_model("qwen3_5", tmp_path, text_config=copy.deepcopy(TEXT))
    with contextlib.closing(Server(saved, "--draft-model", folder)) as server:
        verdict = draft_verdict(server.scheduler.runner)
        assert verdict.drafting_cost > 0
        verdict.costs, verdict.drafting_cost = CHEAP_PASSES, 0.0
        jobs = [Submitted(prompt, length) for prompt, length in zip(prompts, (8, 30), strict=True)]
        with mock.patch.object(
            HeadState, "propose", autospec=True, side_effect=HeadState.propose
        ) as propose:
            server.scheduler.submit(*(each.job for each in jobs))
            found = [each.answer().tokens for each in jobs]
    assert propose.called
    assert found == [
        support.cold(target, p, max_tokens=len(f))[0] for p, f in zip(prompts, found, strict=True)
    ]
