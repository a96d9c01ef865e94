"""The example scripts, run as users run them."""

import gzip
import pathlib
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
TWO_CPUS = ["--devices=cpu", "--virtual_devices=2"]


def run(*command, cwd=None):
    return subprocess.run(
        [sys.executable, *command], capture_output=True, text=True, timeout=600, cwd=cwd
    )


def figure(done, label):
    assert done.returncode == 0, done.stderr
    return float(re.search(rf"{label}: ([\d.]+)", done.stdout)[1])


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    pack = gzip.compress if path.suffix == ".gz" else bytes
    path.write_bytes(pack(header + array.astype("uint8").tobytes()))


@pytest.fixture
def stripes(tmp_path):
    """IDX files in which class k has a bright row 2k."""
    labels = np.arange(203) % 10
    images = np.zeros((203, 28, 28))
    images[np.arange(203), 2 * labels + 3] = 255
    for name, array in [("images-idx3-ubyte.gz", images), ("labels.idx1-ubyte", labels)]:
        for part in ("train", "t10k"):
            write_idx(tmp_path / f"{part}-{name}", array)
    return tmp_path


LOAD_WITHOUT_TFMULTI = """
import sys
sys.modules["tfmulti"] = None
import keras, numpy as np
image = np.zeros((1, 28, 28, 1))
image[0, 2 * 7 + 3] = 255
print("Class:", keras.saving.load_model("new folder/m.keras").predict(image, verbose=0).argmax())
"""


@pytest.mark.slow
def test_mnist_saves_a_model_that_plain_keras_loads(stripes):
    flags = [f"--data={stripes}", "--epochs=4", "--batch_size=17", "--output=new folder/m.keras"]
    done = run(EXAMPLES / "mnist.py", *TWO_CPUS, *flags, cwd=stripes)
    assert figure(done, "Test accuracy") == 1
    assert done.stderr.count("2 logical devices") == 1
    assert figure(run("-c", LOAD_WITHOUT_TFMULTI, cwd=stripes), "Class") == 7


@pytest.mark.thorough
def test_the_demo_learns_the_digits():
    assert figure(run(EXAMPLES / "mnist.py", *TWO_CPUS), "Test accuracy") >= 0.97


def test_mnist_turns_a_bad_setting_into_a_message():
    done = run(EXAMPLES / "mnist.py", "--virtual_devices=65")
    assert done.returncode != 0
    assert "--virtual_devices=" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_cut_idx_file_is_named(stripes):
    load = runpy.run_path(str(EXAMPLES / "idx.py"))["load"]
    for name in ("t10k-labels.idx1-ubyte", "train-images-idx3-ubyte.gz"):
        (stripes / name).write_bytes((stripes / name).read_bytes()[:-9])
        with pytest.raises(ValueError, match=name):
            load(stripes)


@pytest.mark.slow
def test_custom_loop_learns(tmp_path):
    assert figure(run(EXAMPLES / "custom_loop.py", *TWO_CPUS, cwd=tmp_path), "Test accuracy") > 0.8


@pytest.mark.thorough
def test_custom_loop_resumes_after_a_signal(tmp_path):
    command = [EXAMPLES / "custom_loop.py", *TWO_CPUS, "--epochs=40"]
    whole, pipes = run(*command, cwd=tmp_path), {"stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *command], cwd=tmp_path, **pipes) as process:
        first = process.stdout.readline()
        process.terminate()
        *before, saved = [first.strip(), *process.stdout.read().splitlines()]
    assert (process.returncode, saved) == (143, "Saved checkpoints/ckpt-1")
    _, *after = run(*command, cwd=tmp_path).stdout.splitlines()
    assert before + after == whole.stdout.splitlines()


@pytest.mark.slow
def test_gan_approaches_the_data():
    done = run(EXAMPLES / "gan.py", *TWO_CPUS, "--epochs=15")
    assert figure(done, "mean real image") < 0.15  # an untrained generator is at 0.3


@pytest.mark.gpu
def test_mnist_learns_on_the_gpus():
    done = run(EXAMPLES / "mnist.py", "--epochs=15")
    assert figure(done, "Test accuracy") >= 0.97
    assert "Using the CPU" not in done.stderr
