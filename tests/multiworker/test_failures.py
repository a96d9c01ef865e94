"""Workers that are started one by one, as a scheduler does, with nobody to clean up after them."""

import json
import re
import socket
import subprocess
import sys

import pytest
import tensorflow as tf

import tfmulti
from tests.multiworker import kit
from tests.multiworker.forks import loopback

pytestmark = pytest.mark.slow


@pytest.fixture
def held():
    """Two addresses on which nothing answers, for as long as their sockets stay open."""
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        yield {f"127.0.0.1:{each.getsockname()[1]}": each for each in (first, second)}


def test_a_scope_after_the_first_op_is_refused(monkeypatch, held):
    tf.zeros(1)
    task = {"type": "worker", "index": 1}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": {"worker": list(held)}, "task": task}))
    with pytest.raises(tfmulti.Error, match=r"worker 1 of 2, but TensorFlow has already run an op"):
        tfmulti.scope(devices="cpu").__enter__()


def test_a_worker_that_never_comes_is_named(held, tmp_path):
    own, missing = held
    held[own].close()
    program = "import sys, tfmulti, absl.flags as f; tfmulti.define_flags(); f.FLAGS(sys.argv); "
    flags = [f"--worker_hosts={own},{missing}", "--task_index=0", "--peer_timeout=1"]
    command = [sys.executable, "-c", program + "tfmulti.scope().__enter__()", *flags]
    ended = subprocess.run(
        command,
        env=kit.environment(HOME=str(tmp_path)),
        capture_output=True,
        text=True,
        timeout=300,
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
def test_the_survivor_names_the_worker_and_ends(forks, tmp_path, fault, words):
    with forks.workers(tmp_path, loopback(2), [fault]) as workers:
        assert re.match(words, workers[0].result(fault))
        assert workers[0].wait() == 0


FAILED = r"%s failed on worker \d \(127.*Its error was:\n.*%s"


@pytest.mark.parametrize(
    ("name", "count", "words"),
    [
        ("callback_then_idling", 2, FAILED % ("fit", "ValueError: no such label: é")),
        ("callback_then_fit", 3, FAILED % ("fit", "ValueError: no such label: é")),
        ("step_then_fit", 2, FAILED % ("evaluate", "label value of 7")),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                ("data_then_idling", 2, FAILED % ("fit", "no such label")),
                ("block_then_idling", 2, FAILED % (r"The block of tfmulti.scope\(\)", "no such")),
                ("loop_then_fit", 2, r"The workers have taken different paths: worker 0"),
            ]
        ),
    ],
)
def test_an_error_that_one_worker_catches_reaches_the_others(forks, tmp_path, name, count, words):
    with forks.workers(tmp_path, loopback(count), [name]) as workers:
        *told, (_, later) = (worker.result(name) for worker in workers)
        for message in [*(message for pair in told for message in pair), later]:
            assert re.match(words, message, re.DOTALL), message
        assert [worker.wait() for worker in workers] == [0] * count
