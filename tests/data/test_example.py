import gzip
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "augment.py"


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


@pytest.mark.slow
def test_the_example_learns_from_augmented_records(tmp_path):
    # A bar across the top or the bottom, which a mirror and a small shift leave in its class.
    labels = np.arange(203) % 2
    images = np.zeros((203, 28, 28))
    images[labels == 0, 4:10], images[labels == 1, 18:24] = 255, 255
    for name in "train", "t10k":
        write_idx(tmp_path / f"{name}-images-idx3-ubyte.gz", images)
        write_idx(tmp_path / f"{name}-labels-idx1-ubyte.gz", labels)
    options = [f"--data_dir={tmp_path}", "--batch_size=16", "--devices=cpu", "--virtual_devices=2"]
    done = subprocess.run(
        [sys.executable, EXAMPLE, *options, "--offload"],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"Test accuracy: (\S+)", done.stdout)[1]) > 0.9
    assert done.stderr.count("offload moved `<lambda>`") == 2
