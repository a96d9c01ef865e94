"""Uses of an op that its rule does not handle. They must run whole, and not wrongly."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import raw_ops as raw

from tests.partition.kit import Input, Step, uniform, with_gradients
from tests.partition.steps import assert_matches, normal


def _list(shape, length, item=None):
    made = raw.TensorListReserve(element_shape=shape, num_elements=length, element_dtype=tf.float32)
    return made if item is None else raw.TensorListSetItem(input_handle=made, index=0, item=item)


def _chosen(x, first, second):
    lists = [tf.cond(tf.reduce_sum(x) > limit, first, second) for limit in (-99, 99)]
    spelled = {"element_shape": -1, "element_dtype": tf.float32}
    stacks = [raw.TensorListStack(input_handle=each, **spelled) for each in lists]
    return stacks, [tf.shape(stack) for stack in stacks]


def _pooled_alike(x):
    pooled = tf.nn.fractional_max_pool(tf.tile(x[:1, :, None, None], [6, 7, 20, 1]), [1, 1.4, 1, 1])
    return tf.reduce_max(pooled[0], 0) - tf.reduce_min(pooled[0], 0)


CASES = {
    "diagonal": with_gradients(lambda x: tf.einsum("ii->i", x @ tf.transpose(x)) * x[:, 0]),
    "fractional_pool": _pooled_alike,
    "entropy_with_one_label": lambda x: tf.nn.softmax_cross_entropy_with_logits([1.0, 0, 0], x),
    "integer_norm": lambda x: tf.math.reduce_euclidean_norm(tf.ones_like(x, tf.int32), 0),
    "scatter_of_text": lambda x: tf.scatter_nd(
        tf.range(6)[:, None], tf.as_string(x[:, 0], precision=2), [7]
    ),
    "scatter_of_flags": lambda x: tf.scatter_nd(tf.range(6)[:, None] // 2, x[:, 0] > 0.5, [7]),
    "lists_of_two_lengths": lambda x: _chosen(
        x, lambda: _list(tf.shape(x), 5), lambda: _list(tf.shape(x), 2, x)
    ),
    "lists_of_two_shapes": lambda x: _chosen(
        x, lambda: _list([2, 3], 2), lambda: _list(tf.shape(x), 2, x)
    ),
    "one_arm": lambda x: tf.switch_case(tf.cast(tf.reduce_sum(x), tf.int32), [lambda: 2 * x]),
}


@pytest.mark.parametrize("unknown", ["", "b"])
@pytest.mark.parametrize("name", CASES)
def test_gives_what_it_gives_whole(name, unknown):
    Step(CASES[name], [uniform("b3", b=6)], (2, 2, 2), unknown).check()


@pytest.mark.parametrize("pool", [tf.nn.max_pool2d, tf.nn.avg_pool2d])
def test_a_window_over_several_examples(pool):
    """Only XLA has such a kernel."""
    assert_matches(lambda: lambda x: pool(x, [2, 1, 1, 1], 1, "SAME"), normal(6, 2, 2, 1), xla=True)


def test_a_table_whose_keys_are_vectors():
    table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, -1.0, [-1, -1], [-2, -2])
    table.insert(tf.constant([[0, 1], [2, 3]], tf.int64), [5.0, 7.0])
    keys = Input(np.int64([[0, 2], [1, 3], [0, 1], [2, 3]]), "b2")
    Step(lambda k: [table.lookup(k), table.lookup(tf.transpose(k[:2]))], [keys], (2, 2)).check()
    Step(lambda k: table.lookup(tf.transpose(k)), [Input(keys.array[:2], "b2")], (1, 1)).check()


@pytest.mark.parametrize("reduce", [tf.reduce_min, tf.reduce_max])
def test_the_extreme_of_no_int32(reduce, path):
    extreme = lambda x: reduce(tf.cast(tf.where(x[:, 0] > 99), tf.int32))  # noqa: E731
    assert_matches(lambda: extreme, normal(6, 4))


def test_a_size_that_is_clamped_is_not_taken_for_the_size_before():
    def last_ones(x):
        top = x[:, :-1101:-1]
        return tf.reduce_sum(top, 1) / tf.cast(tf.shape(top)[1], x.dtype)

    Step(last_ones, [uniform("bt", b=4, t=1500)], (2, 2), "bt").check()
