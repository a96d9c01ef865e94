"""How workers tell each other's data apart, and pack it."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmulti
from tfmulti.input import stages
from tfmulti.multiworker import fingerprints, lookups, transport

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


def test_examples_are_equal_in_any_order_only_with_their_own_labels():
    x, y = np.arange(9.0), np.arange(9) % 3

    def of(*columns):
        return fingerprints.in_any_order(fingerprints.joined(map(fingerprints.of_column, columns)))

    assert of(x, y) == of(x[::-1], y[::-1]) != of(x, y[::-1])


@pytest.mark.core
@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Dataset.range(9).enumerate().shuffle(9).batch(2).prefetch(1), None),
        (lambda: Dataset.from_tensor_slices(tuple(kinds())), None),
        (lambda: Dataset.sample_from_datasets([Dataset.range(2)] * 2), None),
        (lambda: tfmulti.dataset(np.arange(9), batch_size=2, shuffle=True, parse=tf.abs), None),
        (lambda: tfmulti.dataset(np.arange(9), batch_size=2, parse=in_python), "through Python"),
        (lambda: tfmulti.dataset(Dataset.range(9).map(in_python), batch_size=2), "through Python"),
        (lambda: Dataset.from_generator(list, tf.int64), "from Python"),
        (lambda: Dataset.range(9).map(tf.as_string).map(tf.io.read_file), "computes"),
        (lambda: Dataset.from_tensors(Dataset.range(2)).flat_map(lambda each: each), "cannot see"),
    ],
)
def test_a_pipeline_says_what_it_hides(build, cause):
    found = stages.hidden_source(stages.of(build()), has_files=False)
    assert found is None if cause is None else cause in found


def in_python(number):
    return tf.numpy_function(np.abs, [number], tf.int64)


@pytest.mark.core
def test_tables_are_found_in_calls_branches_and_loops():
    def tables(words):
        lookup = keras.layers.StringLookup(vocabulary=words)
        called = tf.function(lookup.lookup_table.lookup)

        @tf.function
        def count(word):
            total = tf.constant(0, tf.int64)
            for number in tf.range(3):
                if number > 1:
                    total += called(word)
            return total

        return lookups.in_functions([count.get_concrete_function(tf.constant("a"))])

    assert tables(["a", "b"]) == tables(["a", "b"]) != tables(["b", "a"])
