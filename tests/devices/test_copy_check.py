"""When two copies count as apart. The replay tests and the GPU path's undo whole steps."""

import numpy as np
import pytest
import tensorflow as tf

from tfmulti.devices.xla import copy_check


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64", "bool", "uint32"])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_the_distance_of_any_dtype(dtype, shape):
    ones, zeros = (np.full(shape, n, tf.as_dtype(dtype).as_numpy_dtype) for n in (1, 0))
    assert copy_check._distance(ones, ones) == 0
    assert copy_check._distance(ones, zeros) == (np.inf if dtype in ("bool", "uint32") else 1)


@pytest.mark.parametrize(
    ("one", "other", "distance"),
    [(np.nan, np.nan, 0), (np.inf, np.inf, 0), (np.nan, 1, np.inf), (np.inf, 1, np.inf)],
)
def test_copies_that_overflow_together_are_equal(one, other, distance):
    assert copy_check._distance(np.float32([one, 2]), np.float32([other, 2])) == distance
