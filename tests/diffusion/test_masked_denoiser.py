import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_cache.diffusion import FeatureCache, MaskedDenoiser
from mlx_cache.errors import InputError, UnsupportedError
from tests.diffusion import tiny

PROMPT, RESPONSE = 5, 8


class ComputeAndMask:
    """The paper's method at its plainest: compute every row, and keep the old where it says so."""

    def __init__(self, model, cache):
        self.model, self.cache, self.kept = model.language_model, cache, {}

    def __call__(self, canvas, step):
        x = self.model.model.word_embeddings(canvas)
        in_prompt = mx.arange(canvas.shape[1]) < PROMPT
        due = mx.where(in_prompt, self.cache.refresh_prompt(step), self.cache.refresh_gen(step))
        for index, layer in enumerate(self.model.layers):
            self.index, self.fresh = index, due | (index == 0)
            x = x + self.keep("attention", layer.attention(layer.input_layernorm(x), cache=self))
            x = x + self.keep("mlp", layer.mlp(layer.post_attention_layernorm(x)))
        return self.model.lm_head(self.model.model.norm(x))[:, PROMPT:]

    offset = 0

    def update_and_fetch(self, keys, values):
        in_response = mx.arange(keys.shape[2]) >= PROMPT
        if not self.fresh[-1]:
            new, old = (
                v[0].swapaxes(0, 1).flatten(1) for v in (values, self.kept[self.index, "v"])
            )
            cosine = nn.losses.cosine_similarity_loss(new, old)[PROMPT:]
            picked = mx.argsort(cosine)[: int(self.cache.transfer_ratio * RESPONSE)]
            self.fresh[PROMPT + picked] = True
        return self.keep("k", keys), self.keep("v", values, also=in_response)

    def keep(self, name, new, also=False):
        old = self.kept.get((self.index, name), new)
        self.kept[self.index, name] = mx.where((self.fresh | also)[:, None], new, old)
        return self.kept[self.index, name]


def responses(num_steps, batch_size=1):
    """Masks that fill up, a token a step."""
    final, order = tiny.tokens(batch_size, RESPONSE, seed=1), mx.array([3, 7, 0, 5, 1, 6, 2, 4])
    return [mx.where(order < step, final, tiny.MASK) for step in range(num_steps)]


@pytest.mark.parametrize(
    "settings", [(100, 7, 1, 0.25), (2, 3, 1, 0.5), (1, 4, 1, 0.3), (3, 1, 1, 0), (2, 5, 1, 0)]
)
def test_skipping_rows_gives_what_computing_and_masking_them_gives(llada2, settings):
    prompt = tiny.tokens(1, PROMPT)
    denoiser = MaskedDenoiser(llada2, prompt, cache=FeatureCache(*settings))
    reference = ComputeAndMask(llada2, FeatureCache(*settings))
    loss = 0
    for step, response in enumerate(responses(9)):
        canvas = mx.concatenate([prompt, response], axis=1)
        logits = denoiser(response)
        assert mx.allclose(logits, reference(canvas, step), atol=1e-4), step
        loss = max(loss, mx.abs(logits - llada2(canvas).logits[:, PROMPT:]).max().item())
    assert loss > 0.01  # or the comparison above would say nothing about the cache


def test_the_model_sees_only_the_rows_that_are_counted():
    model, seen = tiny.llada2(), []
    for layer in model.layers:
        layer.mlp = lambda x, mlp=layer.mlp: seen.append(x.shape[1]) or mlp(x)
    cache = FeatureCache(3, 2, 1, 0.25)
    denoiser = MaskedDenoiser(model, tiny.tokens(1, PROMPT), cache=cache)
    for response in responses(4):
        denoiser(response)
    assert seen == [13, 13, 13, 8, 2, 2, 8, 8, 8, 13, 7, 7]
    assert (cache.rows_computed, cache.rows_total) == (sum(seen), 4 * 3 * 13)


@pytest.mark.parametrize("cfg_scale", [0, 1.5])
@pytest.mark.parametrize(("cached", "block_length"), [(False, 4), (True, 32)])
def test_padding_does_not_change_a_sequences_logits(llada2, cached, block_length, cfg_scale):
    def run(prompts, steps):
        cache = FeatureCache(2, 3, 2, 0.5) if cached else None
        denoiser = MaskedDenoiser(
            llada2, prompts, cache=cache, cfg_scale=cfg_scale, block_length=block_length
        )
        return mx.stack([denoiser(response) for response in steps], axis=1)

    prompts, steps = [[1, 2, 3, 4, 5, 6, 7], [8, 9], []], responses(8, batch_size=3)
    together = run(prompts, steps)
    for i, prompt in enumerate(prompts):
        alone = run([prompt], [response[i : i + 1] for response in steps])
        assert mx.allclose(together[i], alone[0], atol=1e-4), i


def test_guidance_keeps_its_difference_between_refreshes(llada2):
    prompt, cache = tiny.tokens(1, PROMPT), FeatureCache(1, 1, 3, 0.25)
    denoiser = MaskedDenoiser(llada2, prompt, cache=cache, cfg_scale=2.0)
    for step, response in enumerate(responses(9)):
        guided, unguided = (
            llada2(mx.concatenate([start, response], axis=1)).logits[:, PROMPT:]
            for start in (prompt, mx.full(prompt.shape, tiny.MASK))
        )
        if step not in (5, 7, 8):
            difference = guided - unguided
        assert mx.allclose(denoiser(response), guided + 2 * difference, atol=1e-4), step
    assert cache.rows_computed / cache.rows_total == (9 + 6) / (9 + 9)


def test_each_guidance_branch_has_features_of_its_own(llada2):
    prompt = tiny.tokens(1, PROMPT)
    both = MaskedDenoiser(llada2, prompt, cache=FeatureCache(), cfg_scale=1.0)
    guided = MaskedDenoiser(llada2, prompt, cache=FeatureCache())
    unguided = MaskedDenoiser(llada2, [[tiny.MASK] * PROMPT], cache=FeatureCache())
    for response in responses(5):
        assert mx.allclose(both(response), 2 * guided(response) - unguided(response), atol=1e-4)


def test_the_unconditional_branch_makes_up_for_a_refresh_it_sat_out(llada2):
    cache = FeatureCache(100, 5, 6, 0)
    denoiser = MaskedDenoiser(llada2, tiny.tokens(1, PROMPT), cache=cache, cfg_scale=1.0)
    *earlier, last = responses(7)
    for response in earlier:
        denoiser(response)
    before = cache.rows_computed
    denoiser(last)
    assert cache.rows_computed - before == RESPONSE + 3 * RESPONSE


def test_requests_that_share_a_cache_do_not_share_features(llada2):
    cache, prompts = FeatureCache(), tiny.tokens(2, 1, PROMPT)
    first, second = (MaskedDenoiser(llada2, prompt, cache=cache) for prompt in prompts)
    alone = MaskedDenoiser(llada2, prompts[0], cache=FeatureCache())
    for response in responses(4):
        second(response)
        assert mx.array_equal(first(response), alone(response))


@pytest.mark.parametrize(
    ("response", "rows", "message"),
    [
        ([[1, 2, 3]], None, "changed shape mid-run, from 2 tokens to 3 at step 1"),
        ([[1, 2], [3, 4]], None, "1 prompts but 2 responses"),
        ([[1, 64]], None, "token 64 in response is outside the vocabulary"),
        ([[1, 2]], mx.array([[2]]), "rows must .* lie in the response"),
        ([[1, 2]], mx.array([0]), "rows must have shape"),
    ],
)
def test_a_response_that_does_not_fit_is_refused(llada2, response, rows, message):
    denoiser = MaskedDenoiser(llada2, [[1]], cache=FeatureCache())
    denoiser([[1, 2]])
    with pytest.raises(InputError, match=message):
        denoiser(response, rows)


def test_a_model_with_no_adapter_is_named():
    with pytest.raises(UnsupportedError, match=r"no diffusion adapter for 'Linear'.*ModelAdapter"):
        MaskedDenoiser(nn.Linear(2, 2), [[1]])


@pytest.mark.parametrize("rows", [[[0]], mx.array([[0.5]])])
def test_rows_that_are_no_array_of_integers_are_named(llada2, rows):
    with pytest.raises(InputError, match="rows must be an array of integers"):
        MaskedDenoiser(llada2, [[1, 2]])([[3, 4]], rows)
