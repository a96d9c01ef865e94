"""Which functions treat each example alone, and that those do give the same on slices."""

import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from tfmulti.partition.mixing import Mixing, Verdict, examine

X = np.random.default_rng(0).uniform(0.1, 0.9, (5, 4, 3)).astype("float32")


def size(x):
    return tf.shape(x)[0]


def numbers(x):
    return tf.range(size(x))


def best(x):
    return tf.argmax(x[:, :, 0], 1, tf.int32)


def unknown():
    """2, though the graph does not show it."""
    return tf.random.uniform([], 2, 3, tf.int32)


def trace(function, batch_size=None):
    spec = tf.TensorSpec([batch_size, *X.shape[1:]])
    return tf.function(function, autograph=False).get_concrete_function(spec)


def verdict(function):
    [found] = examine(trace(function))
    return found


def looped(x, step, stop=3):
    return tf.while_loop(lambda i, y: i < stop, lambda i, y: (i + 1, step(y)), (0, x))[1]


def by_hand(x, element, start=0):
    """A loop like that of `tf.map_fn`."""
    given = tf.TensorArray(x.dtype, size(x)).unstack(x)
    made = tf.TensorArray(x.dtype, size(x), element_shape=x.shape[1:])
    count = size(x)

    def step(i, made):
        return i + 1, made.write(i, element(given, i))

    return tf.while_loop(lambda i, _: i < count, step, (start, made))[1].stack()


ALONE = {
    "filled": lambda x: tf.ones([size(x)]),
    "filled in a branch": lambda x: tf.cond(
        unknown() > 1, lambda: tf.ones([size(x)]), lambda: tf.zeros([size(x)])
    ),
    "there and back": lambda x: tf.transpose(tf.cumsum(tf.transpose(x))),
    "a size beside the batch's": lambda x: tf.reshape(x, [size(x), unknown(), -1]),
    "checked": lambda x: (tf.debugging.assert_positive(x), x * 2)[1],
    "loop": lambda x: looped(x, tf.sin),
    "own entry": lambda x: tf.gather_nd(x, tf.stack([numbers(x), best(x)], 1)),
    "batch_dims": lambda x: tf.gather_nd(x, best(x)[:, None], batch_dims=1),
    "own crop": lambda x: tf.image.crop_and_resize(x[..., None], x[:, :, 0], numbers(x), (2, 2)),
    "map_fn": lambda x: tf.map_fn(lambda each: each / tf.reduce_max(each), x),
    "map_fn by hand": lambda x: by_hand(x, lambda given, i: given.read(i)),
    "vectorized_map": lambda x: tf.vectorized_map(lambda each: each / tf.reduce_max(each), x),
    "median": lambda x: ops.median(x, axis=1),
}
MIXED, PLACE, SIZE = "mixes the examples", "an example's place", "the batch size"
MIXING = {
    "behind a closed gate": (lambda x: x + 0 * tf.reduce_mean(x, 0), f"{MIXED} of a batch (Mean)"),
    "a sum": (lambda x: tf.reduce_sum(x, 0), f"{MIXED} of a batch (Sum)"),
    "no rule": (lambda x: tf.random.shuffle(x), "may mix examples (RandomShuffle)"),
    "python": (lambda x: x * tf.reshape(tf.py_function(lambda: 2.0, [], x.dtype), []), "PyFunc"),
    "transposed": (tf.transpose, "first axis (Transpose)"),
    "twice": (lambda x: tf.concat([x, x], 0), "first axis"),
    "squeezed": (lambda x: tf.squeeze(x[:, :1]), MIXED),
    "size": (lambda x: x / tf.cast(size(x), x.dtype), SIZE),
    "square": (lambda x: tf.reduce_sum(tf.tile(x[:, :1, 0], [1, size(x)]), 1), SIZE),
    "size in a shape": (lambda x: tf.ones([size(x), size(x) % 2]), SIZE),
    "size among unknowns": (lambda x: tf.ones([size(x), size(x) * unknown()]), SIZE),
    "place": (lambda x: x[:, 0, 0] * tf.cast(numbers(x), x.dtype), PLACE),
    "one seed": (lambda x: tf.random.stateless_normal(tf.shape(x), [1, 2]), PLACE),
    "in a loop": (lambda x: looped(x, lambda y: y - tf.reduce_max(y)), MIXED),
    "passes": (lambda x: looped(x, tf.sin, size(x)), SIZE),
    "in a branch": (lambda x: tf.cond(unknown() > 5, lambda: x[::-1], lambda: x), MIXED),
    "a neighbour": (lambda x: tf.gather(x, (numbers(x) + 1) % size(x)), MIXED),
    "entry by place": (lambda x: tf.gather_nd(x, tf.stack([numbers(x), numbers(x) % 2], 1)), PLACE),
    "columns swapped": (lambda x: tf.gather_nd(x, tf.stack([best(x), numbers(x)], 1)), MIXED),
    "own entry of a mix": (lambda x: tf.gather(tf.cumsum(x), numbers(x)), MIXED),
    "all examples": (lambda x: tf.gather(x, tf.tile(numbers(x)[None], [size(x), 1])), SIZE),
    "map_fn sees all": (lambda x: tf.map_fn(lambda each: each - x[0], x), MIXED),
    "map_fn over places": (lambda x: tf.map_fn(tf.square, numbers(x)), SIZE),
    "scan": (lambda x: tf.scan(tf.add, x), MIXED),
    "pass number": (lambda x: by_hand(x, lambda xs, i: xs.read(i) * tf.cast(i, x.dtype)), PLACE),
    "another pass": (lambda x: by_hand(x, lambda xs, i: xs.read(i // 2)), MIXED),
    "late start": (lambda x: by_hand(x, lambda xs, i: xs.read(i), start=1), MIXED),
}


@pytest.mark.core
@pytest.mark.parametrize("function", ALONE.values(), ids=ALONE)
def test_what_treats_examples_alone_gives_the_same_on_slices(function):
    traced = trace(function)
    assert examine(traced) == [Verdict.PER_EXAMPLE]
    slices = [traced(tf.constant(part)) for part in np.split(X, [1, 3])]
    np.testing.assert_allclose(np.concatenate(slices), traced(tf.constant(X)), atol=1e-6)


@pytest.mark.core
@pytest.mark.parametrize(("function", "reason"), MIXING.values(), ids=MIXING)
def test_what_mixes_examples_is_named(function, reason):
    found = verdict(function)
    assert isinstance(found, Mixing) and reason in found.reason


def test_results_without_one_entry_for_each_example():
    assert verdict(lambda x: tf.reshape(x, [-1, 3])) is Verdict.SEVERAL_PER_EXAMPLE
    assert verdict(lambda x: tf.range(tf.shape(x)[1])) is Verdict.SHARED
    assert verdict(lambda x: tf.random.normal([3])) is Verdict.DRAWN


def test_a_seed_that_is_new_each_time_may_draw_for_each_example():
    def noise(x):
        return tf.random.stateless_gamma(tf.shape(x), tf.random.uniform([2], 0, 99, tf.int32), x)

    assert verdict(noise) is Verdict.PER_EXAMPLE


def test_code_that_needs_its_batch_size_as_a_number_is_traced_for_two():
    def both(function):
        return examine(trace(function, 5), trace(function, 7))[0]

    assert both(lambda x: tf.reshape(x, [x.shape[0], 12])) is Verdict.PER_EXAMPLE
    assert SIZE in both(lambda x: x / x.shape[0] ** 0.5).reason
    assert SIZE in both(lambda x: x[:, : x.shape[0] // 2]).reason
    assert isinstance(both(lambda x: tf.map_fn(lambda each: each / x.shape[0], x)), Mixing)
