"""Every copy of a variable gets every write, and loops keep one device's values."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.partition.steps import assert_matches, normal, summaries
from tfmulti.devices import shards


def reduced(rows, update):
    rows.reduce(0, lambda count, row: count + 1 + 0 * tf.size(update(row)))


def iterated(rows, update):
    for row in rows:
        update(row)


def mapped(rows, update):
    for _ in iter(rows.map(update)):
        pass


@pytest.mark.parametrize("shard", ["none", "weights"])
@pytest.mark.parametrize("loop", [reduced, iterated, mapped])
def test_a_write_in_a_datasets_function_reaches_every_copy(loop, shard, monkeypatch):
    monkeypatch.setattr(shards, "SMALLEST", 6)

    def make():
        w, count = tf.Variable(tf.zeros((4, 3))), tf.Variable(0.0)

        def update(row):
            w.assign_add(tf.tanh(tf.matmul(row, 1 - row @ w, transpose_a=True)))
            return w + 0

        def train(x):
            count.assign_add(1.0)
            loop(tf.data.Dataset.from_tensor_slices(x).batch(4), update)
            return count * x @ w

        return train

    assert_matches(make, normal(7, 4), normal(7, 4, seed=1), shard=shard)


def test_one_op_may_write_variables_from_inside_and_outside_the_scope(path):
    outside = [tf.Variable(tf.zeros(4)) for _ in range(2)]

    def make():
        w, momentum = tf.Variable(tf.ones(4)), outside.pop()

        def train(x):
            gradient = tf.reduce_mean(x * w, 0)
            tf.raw_ops.ResourceApplyMomentum(
                var=w.handle, accum=momentum.handle, lr=0.1, grad=gradient, momentum=0.5
            )
            return x * w

        return train

    assert_matches(make, normal(7, 4), normal(7, 4))


def test_a_variable_that_a_branch_chooses_is_written_as_on_one_device():
    outside = [tf.Variable(0.0) for _ in range(2)]

    def make():
        inside, other = tf.Variable(0.0), outside.pop()

        def add(x):
            chosen = tf.cond(tf.reduce_sum(x) > 0, lambda: inside.handle, lambda: other.handle)
            added = tf.raw_ops.AssignAddVariableOp(resource=chosen, value=tf.reduce_sum(x))
            with tf.control_dependencies([added]):
                return x + inside - 2 * other

        return add

    assert_matches(make, tf.ones(6), -tf.ones(6), tf.ones(6))


@pytest.mark.core
def test_under_xla_a_write_that_only_a_result_needs_reaches_every_copy(path):
    def make():
        student, teacher = tf.Variable(normal(4, 2)), tf.Variable(tf.zeros((4, 2)))
        generator = tf.random.Generator.from_seed(1)
        optimizer = keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.2, 1, 0.5))
        optimizer.build([student])

        def train(x):
            teacher.assign(0.9 * teacher + 0.1 * student)
            optimizer.apply([tf.transpose(x) @ x @ student], [student])
            return tf.norm(teacher), generator.normal(()), optimizer.learning_rate

        return train

    assert_matches(make, normal(1, 4), normal(6, 4), normal(6, 4), devices=2, xla=True)


def newton_schulz(x):
    c = tf.reduce_mean(0.36 * x[:, :, None] * x[:, None, :], 0)
    for _ in tf.range(40):
        c = 1.5 * c - 0.5 * c @ c @ c
    return c


def divided_by_zero(x):
    total = 0.0
    for i in tf.range(2.0):
        total += tf.reduce_sum(tf.nn.relu(x - x[-1, 0] + 1e-3)[:, 0] * tf.one_hot(29, 30)) / i
    return tf.minimum(total, 5.0)


def halved_until_all_done(x):
    while not tf.reduce_all(tf.abs(x) < 0.1):
        x = 0.5 * x
    return x


def left_early(x):
    for _ in tf.range(2):
        while tf.reduce_max(x) > 0.1:
            x = 0.5 * x
            if tf.reduce_sum(x) > 50:
                break
        x += 1
    return x


def summed_until_large(x):
    total = tf.constant(0.0)
    while total < 200:
        total += tf.reduce_sum(x * x)
    return total


@pytest.mark.core
@pytest.mark.parametrize(
    "loop", [newton_schulz, divided_by_zero, halved_until_all_done, left_early, summed_until_large]
)
def test_loops_over_sums_of_the_batch(loop, path):
    assert_matches(lambda: loop, normal(30, 4))


def test_a_loops_condition_may_write_a_variable(path):
    def make():
        tests = tf.Variable(0.0)

        def goes_on(x):
            return tests.assign_add(1.0) * tf.reduce_max(x) < 100

        return lambda x: tf.while_loop(goes_on, lambda x: [x * 2 + tests], [x])[0] + tests

    assert_matches(make, normal(5, 2), normal(5, 2))


def test_a_sum_that_a_loop_only_adds_to_is_all_reduced_once():
    def accumulate(x):
        total = 0.0
        for i in tf.range(5.0):
            total += 0.5 * tf.reduce_sum(tf.sin(x + i))
        return total

    step = assert_matches(lambda: accumulate, normal(7, 4))
    assert [summary.reduced for summary in summaries(step)] == [4]


@pytest.mark.parametrize("path", ["rehearsal"], indirect=True)
def test_under_xla_a_size_may_depend_on_the_data(path):
    def make():
        w = tf.Variable(normal(4, 4))

        def train(x):
            with tf.GradientTape() as tape:
                kept = tf.boolean_mask(x @ w, x[:, 0] > 0)
                loss = tf.reduce_sum(tf.tanh(kept @ w) - tf.reduce_mean(kept))
            w.assign_sub(0.1 * tape.gradient(loss, w))
            return loss, tf.shape(kept)

        return train

    assert_matches(make, *(normal(7, 4, seed=seed) for seed in range(3)), devices=2, xla=True)


def test_under_xla_draws_are_those_of_one_compiled_device():
    def draw(x):
        shape = tf.shape(x)
        x += tf.random.stateless_uniform(shape, [1, 2], alg="threefry")
        x += tf.random.stateless_normal(shape, [1, 2])
        for i in tf.range(2):
            x += tf.random.stateless_uniform(shape, [1, i]) - tf.reduce_mean(x)
        return x

    assert_matches(lambda: draw, normal(7, 3), devices=2, xla=True)


def test_so_are_those_in_a_loop_of_the_users_own_compiled_function():
    @tf.function(jit_compile=True)
    def draw(x):
        for i in tf.range(2):
            x += tf.random.stateless_normal(tf.shape(x), [1, i]) - tf.reduce_mean(x)
        return x

    assert_matches(lambda: lambda x: draw(x), normal(7, 3), devices=2)


def test_a_concrete_function_that_writes_every_copy_writes_each_once():
    def make():
        total = tf.Variable(1.0)
        add = tf.function(lambda value: total.assign_add(value))
        concrete = add.get_concrete_function(tf.TensorSpec(()))
        return lambda x: x * concrete(tf.reduce_mean(x)) + total

    assert_matches(make, normal(6, 4), normal(6, 4))


def test_a_generators_counter_carries_into_its_high_half():
    def make():
        generator = tf.random.Generator.from_state(np.array([-2, 0, 7]), "philox")
        return lambda x: x + generator.uniform(tf.shape(x))

    assert_matches(make, normal(6, 4))
