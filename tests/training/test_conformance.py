import functools

import pytest

from tests.training.cases import CASES
from tests.training.kit import assert_same, every_variable_checked, on, plain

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
EVERYWHERE = {(2, "cpu"): pytest.mark.thorough, (3, "rehearsal"): ()}
FOR_CORE = {
    (1, "cpu"): [pytest.mark.core, pytest.mark.slow],
    (2, "cpu"): pytest.mark.slow,
    (3, "cpu"): pytest.mark.thorough,
    (2, "rehearsal"): pytest.mark.thorough,
    (3, "rehearsal"): pytest.mark.core,
}


@functools.cache
def on_one_device(name):
    return CASES[name](plain)


@pytest.mark.parametrize(
    ("name", "devices", "path"),
    [
        pytest.param(name, *setup, marks=marks)
        for name in CASES
        for setup, marks in (FOR_CORE if name in CORE else EVERYWHERE).items()
    ],
    indirect=["path"],
)
def test_matches_one_device(name, devices, path):
    with every_variable_checked(devices):
        got = CASES[name](on(devices))
    assert_same(got, on_one_device(name))
