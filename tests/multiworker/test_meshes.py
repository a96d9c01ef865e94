"""A mesh that spans real workers."""

import numpy as np
import pytest

from tests.multiworker import kit
from tests.multiworker.meshes import MESHES, program, tokens
from tests.training.kit import assert_same, plain


@pytest.mark.slow
def test_an_unedited_script_matches_one_device(tmp_path):
    options = ("--init", "--virtual_devices=2")
    done = kit.launch_module(tmp_path, 2, ["tests.multiworker.meshes"], *options)
    assert done.returncode == 0, done.stderr[-6000:]
    want, calls = program(), tokens(plain, again=True)
    for worker, (found, written) in enumerate(kit.results(tmp_path, 2, done.stderr, "meshes")):
        assert len(found) == len(MESHES)
        for got in found:
            assert_same(got, want)
        np.testing.assert_array_equal(written[0], calls[:2])
        np.testing.assert_array_equal(written[1], calls[: 3 - worker])
