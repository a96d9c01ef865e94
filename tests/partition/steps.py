"""Compare a function under `tfmulti.step` with the same function under `tf.function`."""

import numpy as np
import tensorflow as tf

import tfmulti
from tests.partition.kit import assert_close
from tests.training.kit import every_variable_checked, on


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def assert_matches(make, *calls, devices=3, xla=False, tolerance=1e-4, **settings):
    """`make()` creates the variables and returns the function. A call is a tensor or a tuple."""
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    alone = tf.function(make(), jit_compile=xla)
    want = [alone(*call) for call in calls]
    with every_variable_checked(devices, some=False), on(devices, **settings)():
        step = tfmulti.step(make(), jit_compile=xla)
        got = [step(*call) for call in calls]
    for ours, theirs in zip(tf.nest.flatten(got), tf.nest.flatten(want), strict=True):
        assert_close(ours, theirs, tolerance)
    return step


def summaries(step):
    return [each.summary for each in step.runner(step.group(), keywords=True).partitioned]
