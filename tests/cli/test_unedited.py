"""`tfmulti launch` for a script that never names tfmulti."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.null_driver import command

TWO_CPUS = ("--devices=cpu", "--virtual_devices=2")
PROCESS = """
import json, os, sys, beside
given = [sys.argv, __name__, __file__, sys.path, os.getenv("PYTHONPATH"), input(), beside.NAME]
print(json.dumps([*given, "tensorflow" in sys.modules]))
sys.exit(7)
"""
VARIABLES = """
import json, os
print(json.dumps({k: v for k, v in os.environ.items() if k.startswith(("TFMULTI", "CUDA_VIS"))}))
"""
TRAINING = """
import keras, numpy as np, tensorflow as tf

def train():
    keras.utils.set_random_seed(1)
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(clipnorm=0.1), "mse")
    x = np.arange(92.0).reshape(23, 4) % 7
    model.fit(x, x[:, :1], batch_size=9, shuffle=False, verbose=0)
    replicas = model.distribute_strategy.num_replicas_in_sync
    print("Result:", replicas, model.compute_dtype, model.get_weights()[-2].sum())
"""


@pytest.fixture
def script(tmp_path):
    def write(*texts):
        (tmp_path / "my script.py").write_text("".join(map(textwrap.dedent, texts)))
        return str(tmp_path / "my script.py")

    return write


def results(done):
    assert done.returncode == 0, done.stderr
    found = (line.partition("Result:")[2].split() for line in done.stdout.splitlines())
    return [(int(each[0]), each[1], float(each[2])) for each in found if each]


@pytest.mark.core
@pytest.mark.parametrize("how", [["my script.py"], ["-m", "my script"]])
def test_the_process_is_as_under_python(script, tmp_path, how, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([*sys.path[:1], os.getenv("PYTHONPATH", ".")]))
    script(PROCESS)
    (tmp_path / "beside.py").write_text("NAME = 'beside'")
    words = [*how, "two words", "--workers", "3", "--wait", "", "--", "--help"]
    options = {"cwd": tmp_path, "input": "typed\n", "capture_output": True, "text": True}
    ours = command("launch", "--xla", *words, **options)
    usual = subprocess.run([sys.executable, *words], **options)
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, usual.stdout, "")


def test_ctrl_c_reaches_the_script(script, spawn):
    path = script("""
        import time
        try:
            print("ready", flush=True)
            time.sleep(600)
        finally:
            print("cleaned up")
    """)
    process = spawn("launch", path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert (process.wait(60), process.stdout.read()) == (-signal.SIGINT, "cleaned up\n")


def test_a_sitecustomize_of_the_users_still_runs(script, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("NAME = 'own'")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.getenv("PYTHONPATH", ".")]))
    done = command("launch", script("import sys; print(sys.modules['sitecustomize'].NAME)"))
    assert done.stdout == "own\n"


def test_options_become_the_settings(script, driver):
    options = "--dtype bf16 --shard=weights --nosync_batch_norm --devices 3,1 --xla false --wait"
    given = json.loads(command("launch", *options.split(), script(VARIABLES)).stdout)
    assert given["CUDA_VISIBLE_DEVICES"] == f"{driver.uuids[3]},{driver.uuids[1]}"
    names = ("DTYPE", "SHARD", "SYNC_BATCH_NORM", "XLA", "WAIT")
    expected = ["bf16", "weights", "false", "false", "true"]
    assert [given[f"TFMULTI_{name}"] for name in names] == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--dtype=fp7", "--dtype='fp7'"),
        ("--shard=everything", "optimizer"),
        ("--num_gpus=5", "Asked for 5 GPUs"),
        ("--max_restarts=1", "--workers 1 --init"),
        ("python", "tfmulti launch train.py"),
    ],
)
def test_a_mistake_shows_before_the_script_starts(script, driver, options, words):
    done = command("launch", options, script("print('started')"))
    assert (done.returncode, done.stdout) == (1, "")
    assert words in done.stderr


@pytest.mark.core
def test_a_script_with_its_own_strategy_and_device_settings(script):
    path = script(
        TRAINING,
        """
        tf.config.threading.set_inter_op_parallelism_threads(3)
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
        with tf.distribute.MirroredStrategy().scope():
            train()
        tf.config.set_visible_devices([], "CPU")
        train()
        with tf.distribute.OneDeviceStrategy("CPU:0").scope():
            train()
        assert tf.config.threading.get_inter_op_parallelism_threads() == 3
        """,
    )
    done = command("launch", *TWO_CPUS, path, timeout=600)
    mirrored, plain, alone = results(done)
    assert [mirrored, plain] == [(2, "float32", pytest.approx(alone[2], abs=1e-5))] * 2
    assert alone[0] == 1
    for line in ("Using 2 logical devices", "MirroredStrategy is tfmulti's"):
        assert done.stderr.count(line) == 1


@pytest.mark.thorough
def test_a_script_that_opens_a_scope_is_left_to_do_so(script):
    path = script(
        TRAINING,
        """
        import tfmulti
        with tfmulti.scope(devices="cpu", virtual_devices=3):
            train()
        train()
        """,
    )
    done = command("launch", "--dtype=bf16", path, timeout=600)
    assert [each[:2] for each in results(done)] == [(3, "bfloat16"), (1, "float32")]
    assert done.stderr.count("Using ") == 1


@pytest.mark.slow
def test_workers_with_init(script):
    path = script(
        TRAINING,
        """
        train()
        options = tf.distribute.experimental.CommunicationOptions()
        with tf.distribute.MultiWorkerMirroredStrategy(communication_options=options).scope():
            train()
        """,
    )
    found = results(command("launch", "--workers=2", "--init", "--devices=cpu", path, timeout=600))
    assert found == [(2, "float32", found[0][2])] * 4
