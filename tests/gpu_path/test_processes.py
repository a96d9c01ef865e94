"""What needs a machine or a process of its own: commands, workers, cuts of a GPU, and full GPUs."""

import json
import subprocess
import sys
import textwrap

import pytest

from tests.null_driver import A100, GIB, Gpu, command, record

START = """
import keras, numpy as np, tensorflow as tf, tfmulti
from tests.training.kit import *
"""


def script(folder, text):
    (folder / "train.py").write_text(START + textwrap.dedent(text))
    return folder / "train.py"


def run(folder, text):
    program = [sys.executable, script(folder, text)]
    done = subprocess.run(program, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


@pytest.mark.parametrize("gpus", [pytest.param(2, marks=pytest.mark.thorough), 4])
def test_two_workers_share_one_nccl_communicator(machine, gpus):
    machine.set(*[A100()] * gpus)
    text = """
        model = built(tfmulti.scope, lambda: embedded(keras.layers.BatchNormalization()))
        model.fit(TOKENS, TOKENS % 3, **FIT)
        assert model.predict(TOKENS, batch_size=11, verbose=0).shape == (23, 5, 3)
    """
    done = command("launch", "--workers=2", script(machine.folder, text), timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "all_reduce=nccl" in done.stderr
    assert len(record.take_collectives(machine.folder)) >= 4 * 3
    assert {file.name.split(".")[2] for file in machine.folder.glob("*.rank")} == {str(gpus)}


def test_cuts_of_one_gpu_do_without_nccl_which_would_refuse_them(machine):
    text = """
        with tfmulti.scope(num_gpus=1, virtual_devices=2) as strategy:
            built(plain).fit(X, LABELS, **FIT)
        add = lambda: tf.distribute.get_replica_context().all_reduce("sum", tf.ones(9))
        tf.function(lambda: strategy.run(add))()
        stock = tf.distribute.MirroredStrategy()
        try:
            tf.function(lambda: stock.run(add))()
        except tf.errors.OpError as error:
            print(error)
    """
    assert "two ranks on one GPU" in run(machine.folder, text).stdout


@pytest.mark.thorough
def test_workers_with_cuts_of_a_gpu_do_without_nccl(machine):
    text = """
        with tfmulti.scope(virtual_devices=2, xla=False) as strategy:
            built(plain).fit(X, LABELS, **FIT)
        add = lambda: tf.distribute.get_replica_context().all_reduce("sum", tf.ones(9))
        tf.function(lambda: strategy.run(add))()
    """
    done = command("launch", "--workers=2", script(machine.folder, text), timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    assert not list(machine.folder.glob("*.rank"))


def test_find_batch_size_meets_a_full_gpu_and_fit_goes_on(machine):
    machine.set(*[A100(total=GIB)] * 2)
    text = """
        from tfmulti.diagnosis import batch_size

        search = batch_size.largest  # in strides of 256, since each size is compiled
        batch_size.largest = lambda fits, most: 256 * search(lambda n: fits(256 * n), most // 256)
        wide = keras.layers.Dense(1 << 18, "tanh")
        model = built(tfmulti.scope, lambda: net(wide))
        size = tfmulti.find_batch_size(model, (X, LABELS))
        print(size)
        x, y = np.zeros((size, 4)), np.zeros(size)
        with tf.device("GPU:1"):
            ballast = tf.ones((1 << 26,)) + 1
        try:
            model.train_on_batch(x, y)  # while GPU 0 waits in NCCL
        except tf.errors.ResourceExhaustedError:
            print("full")
        del ballast
        model.fit(x, y, batch_size=size // 2, verbose=0)
    """
    size, full = run(machine.folder, text).stdout.split()
    assert 200 < int(size) < 2048  # an example's activations take 1 MiB each
    assert full == "full"
    assert record.take_collectives(machine.folder)


def test_a_name_that_is_not_text_and_a_spike_of_load_keep_no_gpu_out(machine):
    machine.set(Gpu("\udcf8\udc95", capability=80), A100(spikes=1))
    assert "Using 2 GPUs" in run(machine.folder, "with tfmulti.scope(): pass").stderr


def test_doctor_finds_the_libraries_and_sees_that_nothing_is_computed(machine):
    done = command("doctor", "--json", "--timeout=300", timeout=600)
    checks = {check["check"]: check for check in json.loads(done.stdout)["checks"]}
    faults = {name for name, check in checks.items() if check["status"] == "fault"}
    assert (done.returncode, faults) == (1, {"GPU:0", "GPU:1", "all-reduce"})
    assert record.take_collectives(machine.folder)


def test_bench_measures_one_gpu_and_two(machine):
    # With a map it does not try steps_per_execution, whose loop in Keras ends as a GPU decides.
    text = """
        data = tf.data.Dataset.from_tensor_slices((X, LABELS)).batch(8)
        data = tfmulti.map_on_device(data, lambda x, y: (x * 2, y))
        built(lambda: tfmulti.scope(xla=False)).fit(data)
    """
    done = command(
        "bench",
        "--json",
        "--batch_sizes=8",
        "--timeout=120",
        script(machine.folder, text),
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert {point["devices"] for point in json.loads(done.stdout)["results"]} == {1, 2}
    assert record.take_collectives(machine.folder)


@pytest.mark.thorough
@pytest.mark.parametrize(("gpus", "sums"), [(1, False), (2, True)])
def test_the_self_test_fails_every_check(machine, gpus, sums):
    """With `sums`, XLA's collectives pass their own check, and so two more checks run."""
    machine.set(*[A100()] * gpus)
    if sums:
        (machine.folder / "values").touch()
    done = command("test", "--json", timeout=900)
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["failure"]) == (1, False, "")
    assert [check["ok"] for check in report["checks"]] == [False] * (11 if sums else 9)
    assert (report["count"], report["all_reduce"]) == (2, ["ring", "nccl"][gpus - 1])


def test_launch_gives_an_unedited_script_every_gpu(machine):
    (machine.folder / "train.py").write_text(
        textwrap.dedent("""
        import keras, numpy as np, tensorflow as tf
        gpus = tf.config.list_physical_devices("GPU")
        tf.config.set_visible_devices(gpus[0], "GPU")
        tf.config.experimental.set_memory_growth(gpus[0], True)
        model = keras.Sequential([keras.layers.Dense(4)])
        model.compile("sgd", "mse")
        x = np.zeros((3 * 8 + 5, 4), "float32")
        model.fit(x, x, batch_size=8, verbose=0)
        tf.config.experimental.set_memory_growth(gpus[1], False)
        """)
    )
    done = command("launch", machine.folder / "train.py", timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "Using 2 GPUs" in done.stderr
    assert len(record.take_collectives(machine.folder)) == 4  # one for each step
