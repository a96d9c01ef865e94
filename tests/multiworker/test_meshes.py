"""A mesh that spans real workers."""

import subprocess

import numpy as np
import pytest

from tests.multiworker import kit
from tests.multiworker.meshes import MESHES, program, tokens
from tests.null_driver import TFMULTI
from tests.training.kit import assert_same, plain


@pytest.mark.slow
def test_an_unedited_script_matches_one_device(tmp_path):
    launch = [*TFMULTI, "launch", "--workers=2", "--init", "--devices=cpu", "--virtual_devices=2"]
    done = subprocess.run(
        [*launch, "--", "-m", "tests.multiworker.meshes"],
        env=kit.environment(),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    want, calls = program(), tokens(plain, again=True)
    for worker, (found, written) in enumerate(kit.results(tmp_path, 2, done.stderr, "meshes")):
        assert len(found) == len(MESHES)
        for got in found:
            assert_same(got, want)
        np.testing.assert_array_equal(written[0], calls[:2])
        np.testing.assert_array_equal(written[1], calls[: 3 - worker])
