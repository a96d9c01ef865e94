"""Under Open MPI's real `mpirun`."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.multiworker import kit
from tests.training.cases import CASES
from tests.training.kit import assert_same, plain

pytestmark = pytest.mark.skipif(not shutil.which("orterun"), reason="needs Open MPI 4's mpirun")

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe"]
ON_LOOPBACK = ["--mca", "oob_tcp_if_include", "lo", "--mca", "btl", "self,vader"]
FIND = """
import json, os, pathlib, tfmulti
from tfmulti.config import settings
from tfmulti.hardware.clusters import cluster
chief = tfmulti.is_chief()
first, again = (cluster.find(settings.resolve(), os.environ) for _ in range(2))
told = [chief, first == again, first.addresses, first.sharers, first.allowed]
pathlib.Path(f"{first.worker}.json").write_text(json.dumps(told))
pathlib.Path(f"{first.worker}.keys").write_text(" ".join(key.hex() for key in again.keys))
"""
# In the place of ssh. Each host also gets its own name, which does not resolve.
AGENT = """#!/bin/sh
host=$1; shift
exec ip netns exec {prefix}$((${{host##*.}} - 1)) unshare --uts sh -c "hostname h${{host##*.}}; $*"
"""


def run(folder, *command, **variables):
    environment = kit.environment(**variables)
    return subprocess.run(
        command, env=environment, cwd=folder, capture_output=True, text=True, timeout=600
    )


def test_ranks_find_each_other_and_know_the_chief_before(tmp_path):
    ended = run(tmp_path, *MPIRUN, *ON_LOOPBACK, "-np", "3", sys.executable, "-c", FIND)
    assert ended.returncode == 0, ended.stderr
    told = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    addresses = told[0][2]
    assert told == [[rank == 0, True, addresses, [rank, 3], []] for rank in range(3)]
    assert len({each for each in addresses if each.startswith("127.0.0.1:")}) == 3
    keys = [(tmp_path / f"{rank}.keys").read_text().split() for rank in range(3)]
    assert all(keys[a][b] == keys[b][a] for a in range(3) for b in range(3))
    assert len({keys[0][1], keys[0][2], keys[1][2]}) == 3


def test_a_rank_that_never_comes_ends_the_wait(tmp_path):
    late = "import os, time; time.sleep(600 * int(os.environ['OMPI_COMM_WORLD_RANK']))\n"
    command = [*MPIRUN, *ON_LOOPBACK, "-np", "2", sys.executable, "-c", late + FIND]
    ended = run(tmp_path, *command, TFMULTI_PEER_TIMEOUT="1")
    assert ended.returncode == 1
    assert "Waited 1 s for the 2 ranks of mpirun" in ended.stderr


@pytest.mark.slow
def test_ranks_on_two_hosts_train_together(network, tmp_path):
    agent = tmp_path / "agent"
    agent.write_text(AGENT.format(prefix=network.names[0][:-1]))
    agent.chmod(0o755)
    options = ["--mca", "plm_rsh_agent", agent, "--bind-to", "none", "-x", "PYTHONPATH"]
    options += ["-x", "CUDA_VISIBLE_DEVICES", "-H", f"{network.address(0)},{network.address(1)}"]
    program = [sys.executable, "-m", "tests.multiworker.scenarios", tmp_path, "uneven@1"]
    ended = run(tmp_path, *network.on(0, *MPIRUN, *options, *program), HOME=str(tmp_path))
    assert not (tmp_path / ".tfmulti_secret").exists()
    assert ended.returncode == 0, ended.stderr[-6000:]
    assert "worker 1 of 2" in ended.stderr
    for got in kit.results(tmp_path, 2, ended.stderr, "uneven@1"):
        assert_same(got, CASES["uneven"](plain))
