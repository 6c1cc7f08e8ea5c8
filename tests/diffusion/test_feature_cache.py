import math

import mlx.core as mx
import pytest

from mlx_cache.diffusion import FeatureCache
from mlx_cache.errors import InputError


def test_refreshes_count_from_step_zero():
    cache = FeatureCache(10, 7, 4, 0.25)
    assert list(filter(cache.refresh_prompt, range(21))) == [0, 10, 20]
    assert list(filter(cache.refresh_gen, range(21))) == [0, 7, 14]
    assert list(filter(cache.refresh_cfg, range(13))) == [0, 1, 2, 3, 4, 8, 12]


def test_selection_goes_by_direction_for_each_sequence():
    cached = mx.random.normal((2, 2, 6, 8), key=mx.random.key(0))
    values = cached * mx.arange(1, 7)[:, None]  # longer, but pointing the same way
    for sequence, head, row in [(0, 0, 1), (0, 1, 4), (1, 1, 0), (1, 0, 2)]:
        values[sequence, head, row] *= -1
    assert mx.sort(FeatureCache().select(values, cached, 2)).tolist() == [[1, 4], [0, 2]]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prompt_interval", 0),
        ("gen_interval", -1),
        ("gen_interval", 2.5),
        ("cfg_interval", 0),
        ("transfer_ratio", -0.1),
        ("transfer_ratio", 1.1),
        ("transfer_ratio", math.nan),
        ("transfer_ratio", "0.5"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(InputError, match=f"{name} must be .* not {value!r}"):
        FeatureCache(**{name: value})
