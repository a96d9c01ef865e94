"""Under a real Slurm. Opt in with TEST_SLURM=1, on a machine whose `srun` has two CPUs to give."""

import os
import subprocess
import sys

import pytest

from tests.multiworker import kit
from tests.training.cases import CASES
from tests.training.kit import assert_same, plain


@pytest.mark.skipif(not os.environ.get("TEST_SLURM"), reason="set TEST_SLURM=1 to use srun")
def test_the_tasks_of_srun_train_together(tmp_path):
    srun = ["srun", "--nodes=1", "--ntasks=2", "--kill-on-bad-exit", "--time=5"]
    command = [
        *srun,
        sys.executable,
        "-m",
        "tests.multiworker.scenarios",
        str(tmp_path),
        "uneven@1",
    ]
    ended = subprocess.run(
        command, env=kit.environment(), capture_output=True, text=True, timeout=400
    )
    assert ended.returncode == 0, ended.stderr
    assert "worker 1 of 2" in ended.stderr
    for got in kit.results(tmp_path, 2, ended.stderr, "uneven@1"):
        assert_same(got, CASES["uneven"](plain))
