"""Unedited training loops under `tfmulti launch`, in one process and on two workers."""

import pickle
import subprocess

import keras
import pytest
import tensorflow as tf

from tests.multiworker import kit
from tests.null_driver import TFMULTI
from tests.runtime.loops import PROGRAMS
from tests.training.kit import assert_same

SCRIPT = """
import os, pickle, sys
import keras, tensorflow as tf
from tests.runtime.loops import PROGRAMS

learnt = {}
for name in sys.argv[1:]:
    keras.utils.set_random_seed(3)
    learnt[name] = PROGRAMS[name](tf.function)
with open(f"{os.getpid()}.pickle", "wb") as file:
    pickle.dump(learnt, file)
"""
FURTHER = ["pix2pix", "dcgan", "from_scratch", "orbit_with_full_batches", "epoch_over_an_iterator"]


@pytest.mark.parametrize(
    ("workers", "names"),
    [
        pytest.param(2, ["orbit"], marks=pytest.mark.slow),
        pytest.param(2, FURTHER, marks=pytest.mark.thorough),
        pytest.param(1, ["dcgan"], marks=pytest.mark.thorough),
    ],
)
def test_every_worker_learns_what_one_device_does(workers, names, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    options = ["--workers=2", "--init"] if workers == 2 else ["--virtual_devices=2"]
    done = subprocess.run(
        [*TFMULTI, "launch", "--devices=cpu", *options, "train.py", *names],
        env=kit.environment(),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=900,
    )
    output = done.stdout + done.stderr
    assert done.returncode == 0, output[-6000:]
    assert output.count("now uses all 2 devices") >= len(names)
    results = [pickle.loads(file.read_bytes()) for file in tmp_path.glob("*.pickle")]
    assert len(results) == workers
    for name in names:
        keras.utils.set_random_seed(3)
        expected = PROGRAMS[name](tf.function)
        for learnt in results:
            assert_same(learnt[name], expected, 1e-3)
