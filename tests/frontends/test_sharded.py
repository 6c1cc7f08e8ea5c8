"""Two real ranks on loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests.support import ROOT, entry_files

REASON = "bypassed: the model is shared out among several processes"


@pytest.mark.slow
def test_a_sharded_model_gets_mlx_lms_answer_on_every_way_in(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        hosts = [[f"127.0.0.1:{each.getsockname()[1]}"] for each in (a, b)]
    (tmp_path / "hosts.json").write_text(json.dumps(hosts))
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.frontends.ranks", tmp_path / str(rank)],
            env=os.environ | {"MLX_HOSTFILE": str(tmp_path / "hosts.json"), "MLX_RANK": str(rank)},
            cwd=ROOT,
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        reports = [json.loads(rank.communicate(timeout=300)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert reports[0] == reports[1]
    assert len(reports[0]) == 3
    for outcome in reports[0].values():
        assert outcome["replies"] == [outcome["expected"]] * 6
        assert outcome["reasons"] == [REASON] * 7
    assert entry_files(tmp_path) == []
