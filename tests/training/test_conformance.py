"""Every program of the table gives one device's result: as it is, under XLA and with shards."""

import functools

import pytest

from tests.training.cases import CASES
from tests.training.kit import assert_same, every_variable_checked, on, plain, small_shards

# One of each kind. These also run on the other device counts, and on the oldest versions.
CORE = {
    "accumulation",
    "add_loss_sum",
    "batch_norm_masked",
    "batch_norm_in_a_branch",
    "compiled_after_the_block",
    "dataset",
    "dropout",
    "gan",
    "generator",
    "masks_and_weights",
    "metric_objects",
    "on_batch",
    "overflow_on_one_replica",
    "own_loop",
    "position_table",
    "regularizers",
    "saved_and_resumed",
    "sparse_gradients",
    "stateful_rnn",
    "steps_per_execution",
    "strings_of_any_length",
    "two_outputs",
    "uneven",
}
DRAWING = {"dropout", "mixup"}  # XLA has random numbers of its own

core, slow, thorough = pytest.mark.core, pytest.mark.slow, pytest.mark.thorough
# The devices, the path and the settings, with the marks for a program of CORE and for any other.
SETUPS = {
    "xla": (2, "rehearsal", {"xla": True}, [slow], [slow]),
    "weights": (3, "rehearsal", {"shard": "weights"}, [slow], [slow]),
    "rehearsal": (3, "rehearsal", {}, [core], [thorough]),
    "optimizer": (2, "cpu", {"shard": "optimizer"}, [thorough], [thorough]),
    "cpu": (2, "cpu", {}, [], None),
    "one device": (1, "cpu", {}, [core, thorough], None),
    "xla and weights": (3, "rehearsal", {"xla": True, "shard": "weights"}, [thorough], None),
}


def runs():
    """A program's runs stay in one process, which computes one device's result once."""
    for name in CASES:
        for setup, (devices, path, settings, for_core, for_others) in SETUPS.items():
            if (marks := for_core if name in CORE else for_others) is not None:
                marks = [*marks, pytest.mark.xdist_group(name)]
                yield pytest.param(name, devices, path, settings, marks=marks, id=f"{name}-{setup}")


@functools.cache
def on_one_device(name, xla=False):
    return CASES[name](on(1, xla=True) if xla else plain)


@pytest.mark.parametrize(("name", "devices", "path", "settings"), list(runs()), indirect=["path"])
def test_matches_one_device(name, devices, path, settings):
    with small_shards("shard" in settings), every_variable_checked(devices):
        got = CASES[name](on(devices, **settings))
    assert_same(got, on_one_device(name, "xla" in settings and name in DRAWING))
