import shlex
import sys

import pytest

from mlx_cache.bench.report import Spread, distinct_tokens, in_turn
from mlx_cache.bench.serve.arrivals import WORKLOADS
from mlx_cache.cli import main
from tests.bench.support import bench

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("children_without_torch")]


@pytest.mark.full
def test_both_servers_run_the_timed_workloads_though_a_peer_fails(tmp_path):
    timed = [name for name, workload in WORKLOADS.items() if workload.is_timed]
    peer = f"broken={shlex.quote(sys.executable)} -S -c 'raise SystemExit(\"{{port}} is taken\")'"
    flags = ["--repeats", "1", "--peer", peer, "--workloads", *timed]
    rows = bench(tmp_path, "--only", "overlap", *flags)

    failures = [row for row in rows if row["cache"] == "broken"]
    assert [row["workload"] for row in failures] == timed
    assert all(row["figure"].endswith("is taken") for row in failures)
    stock, ours = (
        {(row["workload"], row["figure"]): row for row in rows if row["cache"] == name}
        for name in ("mlx_lm.server", "mlx-cache serve")
    )
    assert {workload for workload, _ in ours} == set(timed)
    assert ours["first-miss", "first token ms"]["median (range)"]["median"] > 0
    assert all(row["same text"] for row in [*stock.values(), *ours.values()])
    mixed, base = ours["mixed", "seconds"], stock["mixed", "seconds"]
    assert mixed["cached tokens a run"] >= 4000 // 20
    ratio = mixed["median (range)"]["median"] / base["median (range)"]["median"]
    assert mixed["× mlx_lm.server"]["median"] == pytest.approx(ratio)


@pytest.mark.full
def test_an_app_on_the_librarys_chats_runs_beside_the_server(tmp_path):
    flags = ["--library", "--repeats", "1", "--workloads", "shared", "memory"]
    rows = bench(tmp_path, "--only", "overlap", *flags)
    own = {row["figure"]: row for row in rows if row["cache"] == "mlx-cache library"}
    assert [row["same text"] for row in own.values()] == [True] * 3
    assert own["prefilled / distinct tokens"]["median (range)"]["median"] <= 1.05


def test_contestants_take_turns_at_going_first_and_are_compared_round_by_round():
    figures, order = {"ours": [1, 4, 30], "theirs": [2, 1, 60]}, []
    runs = in_turn(list(figures), lambda name, idx: order.append(name) or figures[name][idx], 3)
    assert order == ["ours", "theirs", "theirs", "ours", "ours", "theirs"]
    assert Spread.of_ratios(*runs) == Spread(0.5, 0.5, 4)  # the ratio of the medians is 2


def test_a_shared_prefix_counts_once_and_an_equal_tail_twice():
    assert distinct_tokens([[1, 2, 3, 9], [1, 2, 4, 9], [1, 2]]) == 6


@pytest.mark.parametrize("peer", ["serve --port {port}", "name=serve"])
def test_a_peer_needs_a_name_and_a_port(peer, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "serve", "--only", "overlap", "--peer", peer])
    assert "NAME=COMMAND, with {port}" in capsys.readouterr().err


@pytest.mark.full
def test_a_turn_after_a_long_history_is_a_hit(tmp_path):
    short, long = bench(tmp_path, "--only", "history")
    assert long["prompt tokens"] > 200_000 // 20 > short["prompt tokens"]
    assert long["cached"] > long["prompt tokens"] - 100
