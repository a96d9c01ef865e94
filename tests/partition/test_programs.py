"""Random programs, in which ops with a rule meet ops without one, branches and loops."""

import hypothesis
import pytest
import tensorflow as tf
from hypothesis import strategies

from tests.partition.cases import sizes
from tests.partition.kit import COUNTS, Step, seeded, uniform, with_gradients

_mean = tf.reduce_mean


def _like(x, other):
    """`other` if it has the shape of `x`, and else its mean."""
    return other if x.shape.is_fully_defined() and x.shape == other.shape else _mean(other)


def _loop(x, y):
    def body(i, state, total):
        return i + 1, tf.tanh(state * _like(x, y) + total), total + _mean(state)

    _, state, total = tf.while_loop(lambda i, *_: i < 2, body, [0, x, 0.0])
    return state + total


def _chosen(x, y):
    rows = tf.boolean_mask(x, x[:, 0] > _mean(x[:, 0]) - 0.01)
    return x + tf.reduce_sum(rows, 0) * _mean(y)


# Each takes two matrices and gives one. The batch may be on any of their axes, or on none.
OPS = {
    "tanh": lambda x, y: tf.tanh(x),
    "product": lambda x, y: x * _like(x, y),
    "transpose": lambda x, y: tf.transpose(x),
    "sum": lambda x, y: tf.reduce_sum(x, 0, keepdims=True) / 4,
    "add_sums": lambda x, y: tf.reshape(tf.reduce_sum(x) - tf.reduce_sum(y), [1, 1]) / 20,
    "largest": lambda x, y: x - tf.reduce_max(x * x, 0),
    "centre": lambda x, y: x - tf.reduce_mean(x, 0, keepdims=True),
    "variance": lambda x, y: x * tf.nn.moments(x, [0], keepdims=True)[1],
    "gram": lambda x, y: tf.matmul(x, x, transpose_a=True) / 4,
    "softmax": lambda x, y: tf.nn.softmax(x),
    "cumsum": lambda x, y: tf.cumsum(x) / 4,
    "twice": lambda x, y: tf.concat([x, x * _mean(y)], 0),
    "tile": lambda x, y: tf.tile(x, [2, 1]),
    "repeat": lambda x, y: tf.repeat(x, 2, 0),
    "column": lambda x, y: tf.reshape(x, [-1, 1]),
    "turn": lambda x, y: tf.reshape(x, sizes(x)[::-1]),
    "first": lambda x, y: x[:1],
    "every_other": lambda x, y: x[::2],
    "half": lambda x, y: x[sizes(x)[0] // 2 :],
    "reverse": lambda x, y: x[::-1],
    "pad": lambda x, y: tf.pad(x, [[1, 0], [0, 0]]),
    "positions": lambda x, y: x * tf.cast(tf.range(sizes(x)[0]), x.dtype)[:, None] / 4,
    "by_length": lambda x, y: x / tf.cast(tf.shape(y)[0], x.dtype),
    "ones": lambda x, y: tf.ones_like(x) * _mean(y),
    "noise": lambda x, y: x + tf.random.stateless_normal(tf.shape(x), [1, 2]),
    "gather": lambda x, y: tf.gather(x, tf.range(sizes(x)[0]) // 2),
    "chosen": _chosen,
    "cond": lambda x, y: tf.cond(_mean(y) > 0.377, lambda: x * _mean(x), lambda: tf.sin(x)),
    "cond_whole": lambda x, y: tf.cond(_mean(y) > 0.377, lambda: tf.ones(tf.shape(x)), lambda: x),
    "loop": _loop,
    "map": lambda x, y: tf.map_fn(lambda row: row * _mean(y), x),
    "call": lambda x, y: tf.function(lambda a: a * _mean(a), autograph=False)(x),
}
EARLIER = strategies.integers(0, 3)
PROGRAMS = strategies.lists(
    strategies.tuples(strategies.sampled_from(list(OPS)), EARLIER, EARLIER), min_size=3, max_size=7
)


@pytest.mark.parametrize("examples", [50, pytest.param(1500, marks=pytest.mark.thorough)])
def test_random_programs_give_what_they_give_whole(examples):
    @seeded(examples)
    @hypothesis.given(PROGRAMS, COUNTS, strategies.sampled_from(["", "b", "bm"]), EARLIER)
    def check(program, counts, unknown, spare):
        def run(x, y, weights):
            values = [weights, y, x * weights[0]]
            for name, first, second in program:
                pair = (values[-1 - back % len(values)] for back in (first // 2, second))
                values.append(OPS[name](*pair))
            return values[3:]

        # With nothing to spare, an axis that is not the batch has the batch's length.
        given = {"b": sum(counts), "m": spare or sum(counts)}
        inputs = [uniform(axes, seed, **given) for seed, axes in enumerate(["bm", "bm", "2m"])]
        Step(with_gradients(run), inputs, counts, unknown).check(1e-3)

    check()
