import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("children_without_torch")


@pytest.mark.full
def test_a_short_stress_run_finds_no_wrong_hit():
    command = [
        sys.executable,
        ROOT / "scripts/stress",
        "--kills",
        "5",
        "--damaged",
        "40",
        "--seed",
        "1",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "40 damaged files" in done.stdout
    assert "5 kills" in done.stdout
