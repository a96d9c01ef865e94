"""Every program of the table runs on every GPU, and all ranks make the same NCCL calls."""

import pytest

from tests.gpu_path.kit import on
from tests.null_driver import record
from tests.training.cases import CASES
from tests.training.test_conformance import CORE

# These read a computed value back from a GPU, as they do on one. Here that value is noise.
NEED_VALUES = {
    "hardest_examples": "boolean_mask keeps as many examples as the losses decide",
    "masks": "cuDNN's RNN takes the sequences' lengths, which are counted from the mask",
    "ragged": "the lengths of the rows decide sizes",
    "sparse": "SparseFillEmptyRows counts the empty rows",
    "strings_of_any_length": "Keras builds the vocabulary's table from a range made on the GPU",
}


@pytest.mark.parametrize(
    ("name", "gpus", "xla"),
    [
        pytest.param(name, *setup, marks=marks)
        for name in sorted(CASES.keys() - NEED_VALUES.keys())
        for setup, marks in [
            ((2, "auto"), ()),
            ((3, False), [pytest.mark.thorough] * (name not in CORE)),
        ]
    ],
)
def test_runs_on_every_gpu(name, gpus, xla, collectives):
    with record.counting(gpus) as calls:
        CASES[name](on(gpus, xla=xla, xla_collectives=True))
    assert calls["launches"].all()
    assert len(set(calls["collectives"])) == 1
    assert len(collectives()) == calls["collectives"][0]


def test_the_exceptions_are_in_the_table():
    assert NEED_VALUES.keys() <= CASES.keys()
