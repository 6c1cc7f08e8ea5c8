import itertools

import mlx.core as mx
import numpy as np
import pytest

from mlx_cache.decode import (
    AttentionScorer,
    ImportanceCompressor,
    OutlierScorer,
    RandomScorer,
    RecencyScorer,
    RedundancyScorer,
)
from mlx_cache.errors import InputError

_rng = np.random.default_rng(0)
KEYS, VALUES, QUERIES = (
    _rng.normal(size=shape).astype(np.float32)
    for shape in [(2, 2, 50, 8), (2, 2, 50, 5), (2, 6, 4, 8)]
)
ARRAYS = tuple(map(mx.array, (KEYS, VALUES, QUERIES)))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def plain_scores(keys, queries, weight, reach, decay=0):
    scores = np.zeros(keys.shape[:3])
    for batch, head in np.ndindex(*keys.shape[:2]):
        k, group = keys[batch, head], queries[batch, 3 * head : 3 * head + 3]
        attention = softmax((group @ k.T / np.sqrt(8)).max(0)).mean(0)
        pooled = [attention[max(0, j - reach) : j + reach + 1].max() for j in range(len(k))]
        pooled = list(itertools.accumulate(pooled, lambda before, own: max(decay * before, own)))
        unit = k / np.linalg.norm(k, axis=1, keepdims=True)
        cosines = unit @ unit.T
        np.fill_diagonal(cosines, 0)
        scores[batch, head] = weight * np.array(pooled) - (1 - weight) * softmax(cosines.mean(0))
    return scores


@pytest.mark.parametrize(
    ("scorer", "weight", "reach"),
    [
        (RedundancyScorer(), 0.1, 3),
        (RedundancyScorer(0.07, AttentionScorer(3)), 0.07, 1),
        (RedundancyScorer(0), 0, 3),
        (AttentionScorer(), 1, 3),
        (AttentionScorer(1), 1, 0),
    ],
)
def test_scores_equal_a_plain_numpy_version(scorer, weight, reach):
    expected = plain_scores(KEYS, QUERIES, weight, reach)
    np.testing.assert_allclose(np.array(scorer(ARRAYS[0], ARRAYS[2])), expected, atol=1e-6)


def test_an_attended_row_lifts_those_that_follow_it():
    keys = mx.zeros((1, 1, 20, 4)).at[0, 0, 8].add(10)
    scores = AttentionScorer(3, decay=0.5)(keys, mx.ones((1, 1, 1, 4)))
    expected = [0] * 7 + [1, 1] + [0.5**n for n in range(11)]
    np.testing.assert_allclose(scores[0, 0], expected, atol=1e-6)


def test_outlier_scores_equal_a_plain_numpy_version_and_ignore_the_queries():
    def standardized(x):
        return (x - x.mean()) / x.std()

    compressor = ImportanceCompressor(20, scorer=OutlierScorer(), keep_first=0, keep_recent=0)
    kept = compressor.compress(*ARRAYS[:2], mx.zeros(QUERIES.shape), [(0, 50)]).kept
    for head in np.ndindex(2, 2):
        unit = KEYS[head] / np.linalg.norm(KEYS[head], axis=1, keepdims=True)
        distance = np.linalg.norm(VALUES[head] - VALUES[head].mean(0), axis=1)
        scores = standardized(distance) - 0.5 * standardized((unit @ unit.T).sum(0))
        assert kept[head].tolist() == sorted(np.argsort(scores)[-20:])
    assert mx.isfinite(OutlierScorer()(mx.zeros(KEYS.shape), mx.ones(VALUES.shape))).all()


def test_each_head_keeps_its_best_rows_in_order_between_the_protected_ones():
    compressor = ImportanceCompressor(20, keep_first=4, keep_recent=6)
    result = compressor.compress(*ARRAYS, [(0, 50)])
    scores = plain_scores(KEYS[:, :, 4:44], QUERIES, 0.1, 1, decay=0.93)
    for head in np.ndindex(2, 2):
        kept = [*range(4), *np.sort(np.argsort(scores[head])[-10:] + 4), *range(44, 50)]
        assert result.kept[head].tolist() == kept
        np.testing.assert_array_equal(np.array(result.keys[head]), KEYS[head][kept])
        np.testing.assert_array_equal(np.array(result.values[head]), VALUES[head][kept])


def test_finished_chunks_merge_and_active_ones_only_move():
    compressor = ImportanceCompressor(12, keep_first=0, keep_recent=0)
    first = compressor.compress(*ARRAYS, [(0, 15), (15, 30)], [(30, 42), (42, 50)])
    assert first.spans == [(0, 12), (0, 12), (12, 24), (24, 32)]
    np.testing.assert_array_equal(np.array(first.keys[:, :, 12:]), KEYS[:, :, 30:])
    again = compressor.compress(*first[:2], ARRAYS[2], first.spans[:3], first.spans[3:])
    assert again.spans == [(0, 12)] * 3 + [(12, 20)]
    np.testing.assert_array_equal(np.array(again.values[:, :, 12:]), VALUES[:, :, 42:])


@pytest.mark.parametrize(
    "compressor", [ImportanceCompressor(40), ImportanceCompressor(30, enabled=False)]
)
def test_nothing_goes_within_the_budget_or_when_disabled(compressor):
    result = compressor.compress(*ARRAYS, [(0, 40)], [(40, 50)])
    assert result.keys is ARRAYS[0]
    assert result.spans == [(0, 40), (40, 50)]
    assert compressor.should_compress(41) == compressor.enabled


def test_recency_keeps_the_first_and_the_last():
    kept = ImportanceCompressor(25, scorer=RecencyScorer()).compress(*ARRAYS, [(0, 50)]).kept
    assert kept[1, 1].tolist() == [*range(4), *range(29, 50)]


def test_random_scores_follow_their_own_seed():
    first, same, other = (RandomScorer(seed)(ARRAYS[0], ARRAYS[2]) for seed in (1, 1, 2))
    assert first.tolist() == same.tolist() != other.tolist()


def test_a_key_of_zeros_has_a_finite_score():
    assert mx.isfinite(RedundancyScorer()(ARRAYS[0].at[:, :, 3].multiply(0), ARRAYS[2])).all()


def compress(*spans, arrays=ARRAYS, **options):
    return ImportanceCompressor(25, **options).compress(*arrays, spans)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: ImportanceCompressor(12), "a budget of 12 tokens is too small"),
        (lambda: ImportanceCompressor(0), "budget must be a positive integer"),
        (lambda: ImportanceCompressor(64.0), "budget must be a positive integer"),
        (lambda: ImportanceCompressor(64, keep_first=-1), "keep_first"),
        (lambda: ImportanceCompressor(64, num_queries=0), "num_queries"),
        (lambda: ImportanceCompressor(64, scorer="random"), "scorer must be a function"),
        (lambda: ImportanceCompressor(64, scorer=RandomScorer), "scorer must be a function"),
        (lambda: AttentionScorer(4), "must be odd"),
        (lambda: AttentionScorer(decay=-1), "decay"),
        (lambda: AttentionScorer(decay=1), "decay must be less than 1"),
        (lambda: RedundancyScorer(importance=OutlierScorer()), "must read queries"),
        (lambda: RedundancyScorer(1.5), "between 0 and 1"),
        (lambda: compress((0, 40)), "must cover rows 0 to 50"),
        (lambda: compress((0, 20), (25, 50)), "must cover rows 0 to 50"),
        (lambda: compress((0, 50), arrays=ARRAYS[::-1]), "do not fit"),
        (lambda: compress((0, 50), scorer=lambda keys, _: keys), "the scorer must give"),
    ],
)
def test_a_mistake_is_named(mistake, cause):
    with pytest.raises(InputError, match=cause):
        mistake()


def test_a_selection_that_would_break_the_budget_is_refused():
    class Greedy(ImportanceCompressor):
        def select(self, keys, queries, count):
            return super().select(keys, queries, count + 1)

    with pytest.raises(InputError, match=r"select must give the shape \(2, 2, 8\)"):
        Greedy(20).compress(*ARRAYS, [(0, 50)])


def test_rows_both_finished_and_active_and_a_fractional_capacity_are_refused():
    with pytest.raises(InputError, match="must cover rows 0 to 50 in order"):
        ImportanceCompressor(20).compress(*ARRAYS, [(0, 50)], [(0, 50)])
    with pytest.raises(InputError, match="capacity must be an integer"):
        ImportanceCompressor(20).compress(*ARRAYS, [(0, 50)], capacity=20.5)
