"""The conformance table on real GPUs, in a process of its own that can see them."""

import pathlib
import subprocess
import sys

import pytest

SCRIPT = """
import tensorflow as tf
import tfmulti
from tfmulti.hardware.survey import survey

tf.config.experimental.enable_tensor_float_32_execution(False)
where = {"num_gpus": 2} if len(survey().gpus) > 1 else {"num_gpus": 1, "virtual_devices": 2}
with tfmulti.scope(**where) as strategy:
    assert all("GPU" in device for device in strategy.extended.worker_devices)

from tests.training.cases import CASES
from tests.training.kit import assert_same, plain
from tests.training.test_conformance import CORE

for name in sorted(CORE):
    print(name, flush=True)
    assert_same(CASES[name](lambda: tfmulti.scope(**where)), CASES[name](plain), 1e-3)
"""


@pytest.mark.gpu
def test_two_devices_match_one_gpu():
    root = pathlib.Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
