"""Every program of the table runs on every GPU, and all ranks make the same NCCL calls."""

from unittest import mock

import pytest

from tests.gpu_path.kit import on
from tests.null_driver import record
from tests.training.cases import CASES
from tests.training.kit import FIT
from tests.training.test_conformance import CORE

# These read a computed value back from a GPU, as they do on one. Here that value is noise.
NEED_VALUES = {
    "hardest_examples": "boolean_mask keeps as many examples as the losses decide",
    "masks": "cuDNN's RNN takes the sequences' lengths, which are counted from the mask",
    "ragged": "the lengths of the rows decide sizes",
    "sparse": "SparseFillEmptyRows counts the empty rows",
    "strings_of_any_length": "Keras builds the vocabulary's table from a range made on the GPU",
}
FOR_ELEVEN = {"fixed_batch_size", "memory_bank", "stateful_rnn"}  # examples in a batch
# One for each kind of op or collective that takes another way without XLA.
WITHOUT_XLA = {
    *("batch_norm_in_a_branch", "batch_norm_masked", "dropout", "gan", "metric_objects"),
    *("overflow_on_one_replica", "own_loop", "sparse_gradients", "stateful_rnn", "uneven"),
}


def runs():
    thorough = pytest.mark.thorough
    for name in sorted(CASES.keys() - NEED_VALUES.keys()):
        even = 11 if name in FOR_ELEVEN else 22  # so that the collectives run inside XLA
        yield pytest.param(name, 2, "auto", even, marks=() if name in CORE else thorough)
        yield pytest.param(name, 3, False, 11, marks=() if name in WITHOUT_XLA else thorough)
        if name in CORE - FOR_ELEVEN:
            yield pytest.param(name, 2, "auto", 11, marks=thorough)


@pytest.mark.parametrize(("name", "gpus", "xla", "batch_size"), list(runs()))
def test_runs_on_every_gpu(name, gpus, xla, batch_size, collectives):
    with record.counting(gpus) as calls, mock.patch.dict(FIT, batch_size=batch_size):
        CASES[name](on(gpus, xla=xla, xla_collectives=True))
    assert calls["launches"].all()
    assert len(set(calls["collectives"])) == 1
    assert len(collectives()) == calls["collectives"][0]


def test_the_exceptions_are_in_the_table():
    assert NEED_VALUES.keys() | WITHOUT_XLA <= CASES.keys()
