from hypothesis import given, seed
from hypothesis import strategies as st

from mlx_cache.reuse.checkpoints import plan_checkpoints
from mlx_cache.reuse.passes import Schedule, Span, plan_spans, plan_steps


def test_steps_fall_where_a_cold_runs_do():
    assert plan_steps(100, 0, 32) == [32, 64, 96, 99]
    assert plan_steps(97, 50, 32) == [64, 96]
    assert plan_steps(100, 99, 32) == plan_steps(1, 0, 32) == []


def test_checkpoints_go_at_forks_and_shortly_before_the_end():
    assert plan_checkpoints(200, 20, [5, 20, 90, 199]) == [90, 184]
    assert plan_checkpoints(200, 20, [], about=[23, 60, 70, 197]) == [60, 184]


def test_spans_begin_where_a_cold_run_quantizes_or_rescales():
    assert [s.start for s in plan_spans(100, Schedule(32, None, None))] == [0]
    assert plan_spans(100, Schedule(32, None, 70))[1].quantized_at == 96
    assert plan_spans(100, Schedule(32, None, 97)) == [Span(0, 99)]
    assert plan_spans(100, Schedule(32, None, 120)) == [Span(0, 119)]
    assert plan_spans(100, Schedule(32, 70, None)) == [
        Span(0, 64),
        Span(64, 99, fixed_splits=True),
    ]


@seed(0)
@given(
    st.integers(2, 99),
    st.integers(1, 40),
    st.none() | st.integers(0, 120),
    st.none() | st.integers(0, 120),
)
def test_spans_tile_the_prompt(num_tokens, step, split_limit, quantize_from):
    spans = plan_spans(num_tokens, Schedule(step, split_limit, quantize_from))
    for position in range(1, num_tokens):
        (span,) = [s for s in spans if s.start < position <= s.end]
        assert span.fixed_splits or split_limit is None or position <= split_limit
