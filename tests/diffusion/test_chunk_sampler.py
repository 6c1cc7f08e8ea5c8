import gc
import itertools
import weakref

import mlx.core as mx
import pytest

from mlx_cache.decode import ImportanceCompressor
from mlx_cache.diffusion import ChunkOutputCache, sample_chunks
from mlx_cache.errors import InputError
from tests.diffusion.wave_model import CHANNELS, CHUNK_ROWS, WaveModel


def build(seed):
    mx.random.seed(seed)
    return WaveModel()


@pytest.fixture(scope="module")
def model():
    return build(0)


def noise(count=None):
    for index in itertools.islice(itertools.count(), count):
        yield mx.random.normal((2, CHUNK_ROWS, CHANNELS), key=mx.random.key(index))


def run(model, count=3, **options):
    return mx.stack(list(sample_chunks(model, noise(count), **options)))


def whole_sequence(model, chunks, times):
    """Every chunk's velocity from one pass under a chunk-causal mask, with nothing kept."""
    owner = mx.arange(len(chunks) * CHUNK_ROWS) // CHUNK_ROWS

    def attend(layer, *qkv):
        mask = owner[:, None] >= owner
        return mx.fast.scaled_dot_product_attention(*qkv, scale=32**-0.5, mask=mask)

    velocity = model(mx.concatenate(chunks, axis=1), mx.array(times)[owner, None], 0, attend)
    return mx.unflatten(velocity, 1, (len(chunks), -1)).swapaxes(0, 1)


@pytest.mark.parametrize(("window", "cfg_scale"), [(1, 0), (2, 0), (3, 1.5), (5, 0)])
def test_chunks_match_recomputing_the_whole_sequence_at_every_step(model, window, cfg_scale):
    times, other = [1, 0.9, 0.7, 0.4, 0.2, 0], build(1)
    chunks, starts = list(noise(4)), [index * 5 // window for index in range(4)]
    for tick in range(starts[-1] + 5):
        steps = [min(max(tick - start, 0), 5) for start in starts]
        guided, unguided = (
            whole_sequence(each, chunks, [times[step] for step in steps]) for each in (model, other)
        )
        velocity = guided + cfg_scale * (guided - unguided)
        for i, step in enumerate(steps):
            if 0 <= tick - starts[i] < 5:
                chunks[i] = chunks[i] + (times[step + 1] - times[step]) * velocity[i]
    output = run(model, 4, steps=times, window=window, unconditional=other, cfg_scale=cfg_scale)
    assert mx.allclose(output, mx.stack(chunks), atol=1e-4)


def test_threshold_zero_a_roomy_budget_and_disabled_strategies_are_exact(model):
    expected = run(model, steps=8, window=2)
    cache = ChunkOutputCache(10, warmup=0)
    compressor = ImportanceCompressor(4, keep_first=0, keep_recent=1)
    for lossy in ({"cache": cache}, {"compressor": compressor}):
        assert not mx.array_equal(run(model, steps=8, window=2, **lossy), expected)
    cache.enabled = compressor.enabled = False
    for options in (
        {"cache": ChunkOutputCache(0), "compressor": ImportanceCompressor(24)},
        {"cache": cache, "compressor": compressor},
    ):
        assert mx.array_equal(run(model, steps=8, window=2, **options), expected)


def test_a_reused_step_does_not_run_the_model(model):
    calls = []

    def counted(x, time, chunk, attend):
        calls.append((chunk, time))
        return model(x, time, chunk, attend)

    run(counted, 2, steps=4, window=2, cache=ChunkOutputCache(10, warmup=1, num_steps=4))
    assert calls == [(0, 1), (1, 1), (0, 0.25), (0, 0), (1, 0.25)]


def test_memory_and_attended_rows_stay_fixed_however_many_chunks_come(model, monkeypatch):
    attention, num_keys = mx.fast.scaled_dot_product_attention, []

    def watched(queries, keys, values, **options):
        num_keys.append(keys.shape[2])
        return attention(queries, keys, values, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", watched)
    compressor = ImportanceCompressor(12, keep_first=2, keep_recent=4)
    chunks = sample_chunks(
        model, noise(), steps=4, window=2, cache=ChunkOutputCache(1, 1), compressor=compressor
    )
    held = []
    for chunk in itertools.islice(chunks, 60):
        assert mx.isfinite(chunk).all()
        mx.synchronize()
        held.append(mx.get_active_memory())
    assert max(num_keys) == 12 + 2 * CHUNK_ROWS
    assert max(held[40:]) - max(held[5:25]) < 4096  # a chunk's keys and values are 16,384 bytes


def test_interleaved_requests_never_get_each_others_outputs(model):
    options = {"steps": 8, "window": 2}
    expected = run(model, cache=ChunkOutputCache(10, warmup=1), **options)
    cache = ChunkOutputCache(10, warmup=1)
    first, second = (sample_chunks(m, noise(3), cache=cache, **options) for m in (model, build(1)))
    assert mx.array_equal(mx.stack([a for a, _ in zip(first, second, strict=True)]), expected)


def test_a_reader_that_stops_leaves_nothing_of_its_request_in_the_cache():
    model, cache = build(0), ChunkOutputCache()
    alive = weakref.ref(model)
    chunks = sample_chunks(model, noise(), steps=4, window=2, cache=cache)
    next(chunks)
    del model, chunks
    gc.collect()
    assert alive() is None


def test_no_noise_gives_no_chunks(model):
    assert list(sample_chunks(model, [], steps=2)) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"steps": "32"}, "steps must be"),
        ({"steps": [0, 1]}, "falling times"),
        ({"steps": 2, "window": 0}, "window must be"),
        ({"steps": 2, "window": 3}, "window of 3 chunks needs as many steps, not 2"),
        ({"steps": 2, "cfg_scale": 1}, "needs the unconditional model"),
        ({"steps": 2, "compressor": 64}, "must be a KVCompressor"),
    ],
)
def test_bad_input_is_named_before_the_first_chunk(model, options, message):
    with pytest.raises(InputError, match=message):
        sample_chunks(model, noise(), **options)


def test_a_model_that_breaks_the_protocol_is_told_how():
    with pytest.raises(InputError, match=r"gave \(1,\) for a chunk of shape"):
        run(lambda *_: mx.ones(1), steps=1)
    with pytest.raises(InputError, match="attended twice as layer 0"):
        run(lambda x, t, c, attend: [attend(0, *[x[None]] * 3) for _ in range(2)], steps=1)
