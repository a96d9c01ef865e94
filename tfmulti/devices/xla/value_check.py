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
from tfmulti.devices.xla.team import OutsideError, Team, first_line

TIMEOUT = 90.0  # seconds, of which the import of TensorFlow takes most
_LENGTHS = (4, 1 << 18)  # for each GPU. XLA and NCCL send small and large tensors in different ways
_NAME = "tfmulti_check_0"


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
    """Take the way that a step takes: compile once, load, see that there is room, and run twice."""
    devices = [f"/device:GPU:{number}" for number in range(count)]
    if len(tf.config.list_logical_devices("GPU")) != count or not compile_cache.is_shared(devices):
        return "a second process cannot use the GPUs"
    team = Team(devices)

    def collectives(*vectors: tf.Tensor) -> list[tf.Tensor]:
        results = []
        for vector in vectors:
            results.append(team.all_reduce(vector))
            for kind in (programs.reduce_scatter, programs.all_gather):
                attrs = kind(vector.dtype, vector.shape[0], count)
                results += tf.raw_ops.XlaCallModule(args=[vector], **attrs)
        return results

    specs = [tf.TensorSpec([length * count]) for length in _LENGTHS]
    function = tf.function(collectives, jit_compile=True, autograph=False)
    concrete = function.get_concrete_function(*specs)
    programs.load_as(concrete, _NAME)
    results = len(concrete.outputs)
    for seed in range(2):
        rng = np.random.default_rng(seed)  # whole numbers add up exactly
        sent = [rng.integers(-999, 999, (count, *spec.shape)).astype("float32") for spec in specs]
        arguments = [[tf.constant(rows[number]) for rows in sent] for number in range(count)]
        if not seed:
            team.require_room(team.compile(_NAME, arguments, results))
        for number, got in enumerate(team.run(_NAME, arguments, results)):
            for index, rows in enumerate(sent):
                total = rows.sum(0)
                expected = {
                    "an all-reduce": total,
                    "a reduce-scatter": total.reshape(count, -1)[team.order.index(number)],
                    "an all-gather": rows[list(team.order)].ravel(),
                }
                for (kind, right), tensor in zip(expected.items(), got[3 * index :], strict=False):
                    if not np.array_equal(tensor, right):
                        return f"{kind} gave wrong numbers"
    return "right"


if __name__ == "__main__":
    try:
        print(_check(int(sys.argv[1])), flush=True)
    except (OutsideError, tf.errors.OpError) as error:
        print(first_line(error), flush=True)
    os._exit(0)  # a broken driver can hang TensorFlow's shutdown
