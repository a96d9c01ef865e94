"""How workers tell each other's data apart, and pack it."""

import numpy as np
import pytest
import tensorflow as tf

from tfmulti.multiworker import fingerprints, transport

Dataset = tf.data.Dataset


def kinds():
    ragged = tf.ragged.constant([[1, 2], [], [2, 1]])
    return [
        tf.constant(["é", "", "\0"]),
        tf.cast([1, 2, 3], tf.bfloat16),
        ragged,
        ragged.to_sparse(),
    ]


@pytest.mark.core
def test_every_kind_of_tensor_has_row_marks_and_survives_packing():
    for tensor, back in zip(kinds(), transport.unpack(transport.pack(kinds())), strict=True):
        assert (type(back), back.dtype) == (type(tensor), tensor.dtype)
        assert len(set(fingerprints.of_examples(tensor))) == 3
        np.testing.assert_array_equal(
            fingerprints.of_examples(back), fingerprints.of_examples(tensor)
        )


@pytest.mark.core
@pytest.mark.parametrize(
    ("build", "same"),
    [
        (lambda i: Dataset.range(9).shuffle(9, seed=i).batch(2).prefetch(1 + i), (True, True)),
        (lambda i: Dataset.from_tensor_slices(np.roll(np.arange(9), i)), (False, True)),
        (lambda i: Dataset.from_tensors(tf.ragged.constant([[i], []])), (False, True)),
        (lambda i: Dataset.range(9).map(lambda x: x + i), (False, True)),
        (lambda i: Dataset.range(8).shard(2, i).batch(2), (False, False)),
        (lambda i: Dataset.range(8).filter(lambda x: x % 2 == i), (False, False)),
    ],
)
def test_pipelines_differ_in_their_tensors_or_in_their_rows(build, same):
    first, second = (fingerprints.of_pipeline(build(i)) for i in range(2))
    assert (first[0] == second[0], first[1] == second[1]) == same


def test_other_shards_under_one_name_differ(tmp_path):
    found = set()
    for text in ("a\n", "a\nb\n"):
        (tmp_path / "part").write_text(text)
        found.add(fingerprints.of_pipeline(tf.data.TextLineDataset(str(tmp_path / "part")))[1])
    assert len(found) == 2
