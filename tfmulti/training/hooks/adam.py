"""Adam's update of a variable in one kernel, where Keras spells it out in some thirty ops.

Every device repeats the update, so its ops and its passes over memory count once for each. The
formula is Keras's, and so is everything around it: clipping, decay, accumulation and averaging.
"""

import math
from collections.abc import Sequence

import keras
import tensorflow as tf

from tfmulti.aliases import Gradient, Original, Variable
from tfmulti.compat.patching.hooks import is_library
from tfmulti.compat.state import variables
from tfmulti.training import trace

# The kernel works out `1 - beta` in the variable's dtype, and Keras in Python. For the default
# 0.999 in float32 the two differ by 1.3e-5 of their size. Where it is more, Keras's ops run.
_ROUNDING = 2e-5


def update(
    original: Original[None],
    optimizer: keras.optimizers.Adam,
    grads: Sequence[Gradient],
    trainable_variables: Sequence[Variable],
    learning_rate: tf.Tensor | tf.Variable,
) -> None:
    """Update the variables and their moments."""
    stored = [variables.storage(variable) for variable in trainable_variables]
    dtypes = dict.fromkeys(variable.dtype for variable in stored)
    tracer = trace.current()
    if tracer is None or not all(_fits(optimizer, dtype) for dtype in dtypes):
        original(optimizer, grads, trainable_variables, learning_rate)
        return
    scalars = {dtype: _scalars(optimizer, learning_rate, dtype) for dtype in dtypes}
    for grad, variable in zip(grads, stored, strict=True):
        first, second = variables.moments(optimizer, variable)
        if _keeping(first) != _keeping(variable):
            optimizer.update_step(grad, variable, learning_rate)  # the kernel takes them alike
            continue
        grad = tf.cast(grad, variable.dtype)
        if isinstance(grad, tf.IndexedSlices):
            # Keras squares a row that occurs twice before it adds the two, which a dense gradient
            # cannot express. So the rows go into the moments, and the kernel gets zeros.
            _add_rows(first, grad.values, grad.indices, optimizer.beta_1)
            _add_rows(second, tf.square(grad.values), grad.indices, optimizer.beta_2)
            grad = _zeros(tracer, variable)
        handles = {"var": variable.handle, "m": first.handle, "v": second.handle}
        tf.raw_ops.ResourceApplyAdam(grad=grad, **handles, **scalars[variable.dtype])


def _keeping(variable: tf.Variable) -> tuple[tf.distribute.Strategy | None, bool]:
    return variables.strategy_of(variable), variables.is_sharded(variable)


def _fits(optimizer: keras.optimizers.Adam, dtype: tf.DType) -> bool:
    plain = type(optimizer) in (keras.optimizers.Adam, keras.optimizers.AdamW)
    if not plain or optimizer.amsgrad or not is_library(optimizer.update_step):
        return False
    return dtype in (tf.float32, tf.float64) and all(
        isinstance(beta, float)
        and beta > 0.1
        and math.isclose(1 - float(dtype.as_numpy_dtype(beta)), 1 - beta, rel_tol=_ROUNDING)
        for beta in (optimizer.beta_1, optimizer.beta_2)
    )


def _scalars(
    optimizer: keras.optimizers.Adam, learning_rate: tf.Tensor | tf.Variable, dtype: tf.DType
) -> dict[str, tf.Tensor]:
    step = tf.cast(optimizer.iterations + 1, dtype)
    return {
        "lr": tf.cast(learning_rate, dtype),
        "beta1": tf.constant(optimizer.beta_1, dtype),
        "beta2": tf.constant(optimizer.beta_2, dtype),
        "beta1_power": tf.cast(optimizer.beta_1, dtype) ** step,
        "beta2_power": tf.cast(optimizer.beta_2, dtype) ** step,
        "epsilon": tf.convert_to_tensor(optimizer.epsilon, dtype),
    }


def _zeros(tracer: trace.Tracer, like: tf.Variable) -> tf.Tensor:
    """Each GPU makes its own. Logical CPUs share their memory, and so one tensor."""
    if tracer.group.own_memory or variables.is_sharded(like):
        return tf.zeros(like.shape, like.dtype)
    key = (tuple(like.shape), like.dtype)
    if key not in tracer.zeros:
        with tf.init_scope(), tf.device(like.device):
            tracer.zeros[key] = tf.zeros(*key)
    return tracer.zeros[key]


def _add_rows(moment: tf.Variable, rows: tf.Tensor, indices: tf.Tensor, beta: float) -> None:
    """Add `(1 - beta) * rows`, enlarged by what the kernel's decay is about to take."""
    updates = rows * ((1 - beta) / beta)
    tf.raw_ops.ResourceScatterAdd(resource=moment.handle, indices=indices, updates=updates)
