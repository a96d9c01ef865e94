"""Work that follows an all-gather is split again, whatever the length of its first axis."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.partition.steps import assert_matches, normal, summaries

EDGES = np.random.default_rng(0).integers(0, 20, (2, 70))


def learner(front):
    def make():
        first, second = tf.Variable(normal(4, 64) / 2), tf.Variable(normal(64, 64) / 8)
        prepare = front(first, second)

        def train(*batch):
            with tf.GradientTape() as tape:
                hidden = tf.nn.relu(prepare(*batch) @ first) @ second
                loss = tf.reduce_sum(tf.square(hidden)) / 100
            slopes = tape.gradient(loss, [first, second])
            for weight, slope in zip([first, second], slopes, strict=True):
                weight.assign_sub(0.01 * slope)
            return loss

        return train

    return make


def plain(function):
    return learner(lambda *_: function)


def passed(nodes, edges, first, second):
    messages = tf.tanh(tf.gather(nodes @ first, edges[0]) @ second)
    return tf.math.unsorted_segment_sum(messages, edges[1], tf.shape(nodes)[0]) @ tf.transpose(
        first
    )


def rows(*counts):
    return [normal(count, 4) for count in counts]


CASES = {
    "unequal_batches": (
        plain(lambda x, y: tf.concat([x, y], 0)),
        [tuple(rows(16, 5)), tuple(rows(13, 4))],
    ),
    "halves": (plain(lambda x: tf.subtract(*tf.split(x, 2))), rows(14, 20)),
    "next_frame": (plain(lambda x: x[1:] - x[:-1]), rows(14, 11)),
    "masked": (plain(lambda x: tf.boolean_mask(x, x[:, 0] > 0)), rows(14, 11)),
    "graph": (
        learner(lambda *w: lambda x, edges: passed(x, tf.transpose(edges), *w)),
        [(normal(20, 4), EDGES.T), (normal(21, 4), EDGES.T[:50])],
    ),
    "constant_graph": (
        learner(lambda *w: lambda chosen: tf.gather(passed(normal(20, 4), EDGES, *w), chosen)),
        [np.arange(6), np.arange(5)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_nine_tenths_are_split_with_known_and_with_open_sizes(name):
    make, calls = CASES[name]
    shares = [summary.split_share for summary in summaries(assert_matches(make, *calls))]
    assert len(shares) == 2 and min(shares) >= 0.9, shares


def test_some_devices_may_be_left_with_nothing(path):
    few = [tf.constant([[1.0, 2, 3, 4]] * kept + [[-1.0, 0, 0, 0]] * (6 - kept)) for kept in (1, 0)]
    assert_matches(CASES["masked"][0], *few)
    assert_matches(CASES["next_frame"][0], *rows(14, 11, 3))


@pytest.mark.parametrize("mode", ["count", "multi_hot", "tf_idf"])
def test_a_bag_of_words_is_split_as_its_batch(mode):
    weights = {"idf_weights": [1.0, 2, 3]} if mode == "tf_idf" else {}
    bag = layers.TextVectorization(output_mode=mode, vocabulary=list("abc"), **weights)
    texts = tf.constant(["a b", "c", "", "a a d", "b", "c c", "a"])
    step = assert_matches(plain(lambda x: tf.cast(bag(x), "float32")), texts, texts[:5])
    assert all(summary.split_share >= 0.9 for summary in summaries(step))


def test_work_that_stays_whole_after_a_gather_is_counted():
    def convolve(x):
        kept = tf.boolean_mask(x, x[:, 0, 0, 0] > 0)
        return tf.reduce_sum(tf.nn.conv2d(kept, tf.ones((3, 3, 2, 32)), 1, "SAME"))

    summary = summaries(assert_matches(lambda: convolve, normal(7, 5, 5, 2)))[0]
    assert summary.split_share < 0.1
