"""After a GPU has run out of memory, the model is as it was and trains on."""

import contextlib
import functools
import itertools
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfmulti
from tests.gpu_path.kit import on, repeated
from tests.gpu_path.test_processes import script
from tests.null_driver import A100, command, record
from tfmulti.compat import allocator
from tfmulti.compat.state import variables
from tfmulti.devices import mirroring
from tfmulti.devices.rescue import LostValuesError

WIDTH = 1 << 12  # the null driver copies the values of variables this small
FEW, MANY = 8, 1 << 22  # examples; many take 64 GiB in one layer


def data(rows):
    return np.ones((rows, 2), "float32"), np.ones((rows, 1), "float32")


def normalized(scope):
    with scope():
        hidden = [layers.Dense(WIDTH), layers.BatchNormalization(), layers.Dense(1)]
        model = keras.Sequential([keras.Input((2,)), *hidden])
        model.compile("adam", "mse")
    return model


def marked(held):
    """Give every weight and slot values of its own, in memory that nothing else refers to."""
    state = [v for v in held if v.dtype == "float32"]
    values = [np.random.default_rng(i).random(v.shape, "float32") for i, v in enumerate(state)]
    for variable, value in zip(state, values, strict=True):
        for copy in variables.copies(variable):
            with tf.device(copy.device):
                copy.assign(value)
    return state, values


def assert_intact(state, values):
    for variable, value in zip(state, values, strict=True):
        for copy in variables.copies(variable):
            np.testing.assert_array_equal(copy.numpy(), value, variable.path)


@contextlib.contextmanager
def filled(gpu):
    """Leave no block of 32 MiB on one GPU."""
    taken = []
    with tf.device(f"GPU:{gpu}"):
        for bits in range(30, 22, -1):
            with contextlib.suppress(tf.errors.ResourceExhaustedError):
                for _ in itertools.count():
                    taken.append(tf.raw_ops.Empty(shape=[1 << bits], dtype=tf.float32))
    yield
    taken.clear()


@pytest.mark.parametrize(("devices", "gpu"), [([2, 1], 2), ([1, 2, 0], 0)])  # no other test's
def test_one_gpu_is_full_in_the_first_step_of_a_group(devices, gpu):
    model = normalized(lambda: tfmulti.scope(devices=devices, xla=False))
    with filled(gpu), pytest.raises(tf.errors.ResourceExhaustedError, match="ran out of memory"):
        model.fit(*data(1 << 14), batch_size=1 << 14, verbose=0)
    model.fit(*data(FEW), verbose=0)
    model.evaluate(*data(FEW), verbose=0)


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_gpu_has_no_room_for_the_batch_itself(gpus):
    with on(gpus, xla=False)():
        model = keras.Sequential([keras.Input((WIDTH,)), layers.Dense(1)])
        model.compile("sgd", "mse")
    x, y = np.ones((WIDTH * gpus, WIDTH), "float32"), np.ones((WIDTH * gpus, 1), "float32")
    model.fit(x[:FEW], y[:FEW], verbose=0)
    for call in (model.train_on_batch, functools.partial(model.fit, batch_size=len(x), verbose=0)):
        full = pytest.raises(tf.errors.ResourceExhaustedError, match="A GPU ran out of memory in")
        with filled(gpus - 1), full:
            call(x, y)
    model.fit(x[:FEW], y[:FEW], verbose=0)


def test_gpus_that_are_too_full_to_make_their_copies_equal_again():
    with on(2, xla=False)():
        model = keras.Sequential([keras.Input((WIDTH,)), layers.Dense(WIDTH, None, False, "zeros")])
        model.compile("sgd", "mse")
    x = np.ones((FEW, WIDTH), "float32")
    model.train_on_batch(x, x)
    with filled(1), pytest.raises(tf.errors.ResourceExhaustedError, match="Each GPU needs about"):
        model.train_on_batch(x, x)
    model.train_on_batch(x, x)


@pytest.mark.parametrize(("gpus", "shard"), [(1, "none"), (2, "none"), (2, "weights")])
def test_all_gpus_run_out_under_xla(gpus, shard):
    model = normalized(on(gpus, shard=shard))
    model.train_on_batch(*data(FEW))
    state, values = marked(mirroring.state_of(model))
    with pytest.raises(tf.errors.ResourceExhaustedError, match="ran out of memory in fit"):
        model.fit(*data(MANY), batch_size=MANY, verbose=0)
    assert_intact(state, values)
    model.train_on_batch(*data(FEW))


def counting_step(gpus):
    """A step whose one XLA call both needs much memory and writes."""
    with on(gpus)():
        weight = keras.Variable(np.arange(WIDTH, dtype="float32"), name="weight")

    @tfmulti.step(jit_compile=True)
    def step(x):
        weight.assign(weight * 2)
        return tf.sort(x * weight)[:, 0]

    return weight, step


@pytest.mark.parametrize(("gpus", "full"), [(1, 0), (2, 0), (2, 1)])
def test_a_shape_that_has_run_before_fails_in_a_step(gpus, full):
    weight, step = counting_step(gpus)
    x = np.ones((1 << 14, 1), "float32")
    step(x)
    for _ in range(2):
        state, values = marked([weight])
        with filled(full), pytest.raises(tf.errors.ResourceExhaustedError):
            step(x)
        assert_intact(state, values)
        step(x)


@pytest.mark.parametrize("gpus", [1, 2])
def test_memory_that_was_lent_out_in_between_is_not_trusted(gpus, monkeypatch):
    weight, step = counting_step(gpus)
    x = np.ones((1 << 14, 1), "float32")
    step(x)
    _, [value] = marked([weight])
    usual = allocator.fail_on_purpose

    def after_another_allocation(device):
        with tf.device(device):
            tf.constant(np.full(WIDTH, -1, "float32"))
        usual(device)

    monkeypatch.setattr(allocator, "fail_on_purpose", after_another_allocation)
    error = LostValuesError if gpus == 1 else tf.errors.ResourceExhaustedError
    with filled(0), pytest.raises(error, match="ran out of memory"):
        step(x)
    expected = np.zeros(WIDTH) if gpus == 1 else value  # from the other GPU
    assert_intact([weight], [expected])
    step(x)


def test_find_batch_size_leaves_a_trained_model_on_one_gpu_as_it_was():
    model = normalized(on(1))
    model.train_on_batch(*data(FEW))
    state, values = marked(mirroring.state_of(model))
    with mock.patch("tfmulti.diagnosis.batch_size.largest", lambda fits, _: FEW + fits(MANY)):
        assert tfmulti.find_batch_size(model, repeated(*data(MANY)).take(1), limit=MANY) == FEW
    assert_intact(state, values)
    model.train_on_batch(*data(FEW))


def test_workers_start_nccl_with_a_new_id_after_an_error_that_all_catch(machine):
    machine.set(*[A100()] * 4)
    text = """
        from tests.gpu_path.test_recovery import FEW, data, filled, normalized
        model = normalized(lambda: tfmulti.scope(xla=False))
        model.fit(*data(FEW), verbose=0)
        with filled(1):
            try:
                model.train_on_batch(*data(1 << 15))  # while each worker's GPU 0 waits in NCCL
            except tf.errors.ResourceExhaustedError:
                print("full")
        model.fit(*data(FEW), verbose=0)
    """
    done = command("launch", "--workers=2", script(machine.folder, text), timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("full") == 2
    assert len({file.name.partition(".")[0] for file in machine.folder.glob("*.rank")}) == 2
    assert record.take_collectives(machine.folder)
