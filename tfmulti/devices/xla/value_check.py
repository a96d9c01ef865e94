"""Check XLA's collectives on the user's GPUs against known sums.

A collective that hangs blocks its GPU for the whole process, so a child process runs the check.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfmulti.compat.xla import programs
from tfmulti.devices.xla import compile_cache
from tfmulti.devices.xla.team import OutsideError, StuckError, Team, first_line

TIMEOUT = 90.0  # seconds, of which the import of TensorFlow takes most
_LENGTHS = (4, 1 << 17)  # for each GPU. XLA and NCCL send small and large tensors in different ways


def fault(uuids: Sequence[str]) -> str:
    """What is wrong with the collectives of these GPUs, or else ""."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("TFMULTI_")}
    env |= {"CUDA_VISIBLE_DEVICES": ",".join(uuids), "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    with tempfile.TemporaryDirectory(prefix="tfmulti-") as folder, tempfile.TemporaryFile() as said:
        child = subprocess.Popen(
            [sys.executable, "-m", __name__, str(len(uuids))],
            env=env | {"TMPDIR": folder},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=said,
            stderr=subprocess.DEVNULL,
        )
        try:
            status = child.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            return f"it did not end within {TIMEOUT:g} s"
        finally:
            child.kill()  # and not waited for, since a stuck driver may never let it go
        said.seek(0)
        lines = said.read().decode(errors="replace").splitlines()
    if status:
        return f"it ended with status {status}"
    return "" if lines[-1:] == ["right"] else "".join(lines[-1:]) or "it gave no answer"


def _check(count: int) -> str:
    devices = [f"/device:GPU:{number}" for number in range(count)]
    if len(tf.config.list_logical_devices("GPU")) != count or not compile_cache.is_shared(devices):
        return "a second process cannot use the GPUs"
    team = Team(devices)
    return next(filter(None, (_wrong(team, length) for length in _LENGTHS)), "right")


def _wrong(team: Team, length: int) -> str:
    """Take the way that a step takes: compile once, load, see that there is room, and run twice."""
    count, name = len(team.devices), f"tfmulti_check_{length}"

    def collectives(vector: tf.Tensor) -> list[tf.Tensor]:
        results = [team.all_reduce(vector)]
        for kind in (programs.reduce_scatter, programs.all_gather):
            results += programs.run_module(vector, kind(tf.float32, count * length, count))
        return results

    function = tf.function(collectives, jit_compile=True, autograph=False)
    programs.load_as(function.get_concrete_function(tf.TensorSpec([count * length])), name)
    for seed in range(2):
        whole = np.random.default_rng(seed).integers(-999, 999, (count, count * length))
        sent = whole.astype("float32")  # which add up exactly
        arguments = [[tf.constant(row)] for row in sent]
        if not seed:
            team.require_room(team.compile(name, arguments, 3))
        for number, got in enumerate(team.run(name, arguments, 3)):
            expected = {
                "an all-reduce": sent.sum(0),
                "a reduce-scatter": sent.sum(0).reshape(count, -1)[team.order.index(number)],
                "an all-gather": sent[list(team.order)].ravel(),
            }
            for (kind, right), tensor in zip(expected.items(), got, strict=True):
                if not np.array_equal(tensor, right):
                    return f"{kind} gave wrong numbers"
    return ""


if __name__ == "__main__":
    try:
        print(_check(int(sys.argv[1])), flush=True)
    except (OutsideError, StuckError, tf.errors.OpError) as error:
        print(first_line(error), flush=True)
    os._exit(0)  # a broken driver can hang TensorFlow's shutdown
