"""Unedited training loops, and steps that read an iterator."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfmulti
from tests.gpu_path.kit import on, peaks
from tests.null_driver import record
from tests.runtime.loops import PROGRAMS, descend
from tests.training.kit import net, sgd

# Their loops end by a value that a GPU holds.
NEED_VALUES = {"actor_critic_on_episodes", "epoch_over_an_iterator"}
USUAL = {"dcgan"}


@pytest.mark.parametrize(
    ("name", "xla"),
    [
        *(
            pytest.param(name, False, marks=[] if name in USUAL else pytest.mark.thorough)
            for name in PROGRAMS
            if name not in NEED_VALUES
        ),
        ("from_scratch", True),
        pytest.param("dcgan", True, marks=pytest.mark.thorough),
        pytest.param("orbit", True, marks=pytest.mark.thorough),
    ],
)
def test_an_unedited_loop_keeps_both_gpus_busy(name, xla):
    tfmulti.init(devices=[0, 1])
    with record.counting(2) as calls:
        PROGRAMS[name](functools.partial(tf.function, jit_compile=xla))
    assert calls["collectives"].min() > 0
    assert calls["launches"][1] > calls["launches"][0] / 4


def once(train, iterator):
    train(*next(iterator))


def in_a_range(train, iterator):
    for _ in tf.range(4):
        train(*next(iterator))


def while_there_is_one(train, iterator):
    for _ in tf.range(4):
        batch = iterator.get_next_as_optional()
        if batch.has_value():
            train(*batch.get_value())


@pytest.mark.parametrize("is_fixed", [pytest.param(True, marks=pytest.mark.thorough), False])
@pytest.mark.parametrize(
    "read", [once, in_a_range, pytest.param(while_there_is_one, marks=pytest.mark.thorough)]
)
def test_a_batch_from_an_iterator_takes_the_memory_of_one_that_is_handed(read, is_fixed):
    """The input is most of it, so a whole one on any GPU would show."""
    x, y = np.zeros((256, 64, 64, 4), "float32"), np.zeros(256, "int64")
    with tf.device("CPU:0"):
        data = tf.data.Dataset.from_tensor_slices((x, y)).repeat(4).batch(256, is_fixed)
    with on(2)():
        model = net(layers.Conv2D(2, 4, 4), layers.Flatten(), shape=x.shape[1:])
        train = functools.partial(descend, model, sgd())
    handed, reading = tfmulti.step(train), tfmulti.step(lambda it: read(train, it))
    batch = next(iter(data))
    handed(*batch), reading(iter(data))
    expected, got = peaks(lambda: handed(*batch)), peaks(lambda: reading(iter(data)))
    assert expected.max() < 1.1 * x.nbytes  # a slice, and its copy with the channels first
    assert (got < 1.1 * expected).all()
