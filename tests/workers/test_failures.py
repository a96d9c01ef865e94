"""Workers that are started one by one, as a scheduler does, with nobody to clean up after them."""

import contextlib
import json
import os
import pickle
import re
import socket
import subprocess
import sys

import pytest

import tfmulti
from tests.workers import kit


@pytest.fixture
def held():
    """Two addresses on which nothing answers, for as long as their sockets stay open."""
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        yield {f"127.0.0.1:{each.getsockname()[1]}": each for each in (first, second)}


def test_a_scope_after_the_first_op_is_refused(monkeypatch, held):
    task = {"type": "worker", "index": 1}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": {"worker": list(held)}, "task": task}))
    with pytest.raises(tfmulti.Error, match=r"worker 1 of 2, but TensorFlow has already run an op"):
        tfmulti.scope(devices="cpu").__enter__()


def test_a_worker_that_never_comes_is_named(held):
    own, missing = held
    held[own].close()
    program = "import sys, tfmulti, absl.flags as f; tfmulti.define_flags(); f.FLAGS(sys.argv); "
    flags = [f"--worker_hosts={own},{missing}", "--task_index=0", "--peer_timeout=1"]
    command = [sys.executable, "-c", program + "tfmulti.scope().__enter__()", *flags]
    ended = subprocess.run(
        command, env=kit.environment(), capture_output=True, text=True, timeout=300
    )
    assert ended.returncode == 1
    assert f"Waited 1 s for worker 1 ({missing}), which never came" in ended.stderr


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("lost", r"Lost worker 1 \(127"),
        ("frozen", r"Waited 8 s for worker 1 \(127\S*\), which is stuck"),
        ("ended", r"The program ended on worker 1 \(127"),
    ],
)
def test_the_survivor_names_the_worker_and_ends(held, tmp_path, fault, words):
    for each in held.values():
        each.close()
    with contextlib.ExitStack() as stack:
        workers = []
        for index in range(2):
            hosts = {"TFMULTI_WORKER_HOSTS": ",".join(held), "TFMULTI_TASK_INDEX": str(index)}
            command = [sys.executable, "-m", "tests.workers.scenarios", os.curdir, fault]
            workers.append(subprocess.Popen(command, env=kit.environment(**hosts), cwd=tmp_path))
            stack.enter_context(workers[-1])
            stack.callback(workers[-1].kill)
        assert workers[0].wait(400) == 0
    message = pickle.loads((tmp_path / f"{fault}.0.pickle").read_bytes())
    assert re.match(words, message), message
