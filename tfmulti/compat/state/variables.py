"""The `tf.Variable` behind a Keras variable, and its copies on several devices."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from tfmulti.aliases import Optimizer, Variable
from tfmulti.compat.patching.hooks import find
from tfmulti.compat.state.sharded import ShardedVariable

_Distributed = find("tensorflow.python.distribute.values:DistributedVariable")
_Loaded = find("tensorflow.python.ops.resource_variable_ops:UninitializedVariable")
BaseOptimizer = find("keras.src.optimizers.base_optimizer:BaseOptimizer")

# The arguments of `tf.Variable` that still hold when it is made on other devices.
OPTIONS = ("trainable", "name", "dtype", "constraint", "aggregation", "shape")
_RETIRED = "_tfmulti_retired"  # weak references to the Keras variable and to what it held
_PINNED = "_tfmulti_pinned"


@dataclasses.dataclass
class _Replacements:
    """Lasts as long as the process, since a variable can move from any scope to any other."""

    count: int = 0


_replacements = _Replacements()


def generation() -> int:
    """Rises with each `replace`, so a step notices cheaply that it may hold a retired variable."""
    return _replacements.count


def storage(variable: Variable) -> tf.Variable:
    """The `tf.Variable` itself. Keras's `value` casts it inside a mixed-precision layer."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def strategy_of(variable: Variable) -> tf.distribute.Strategy | None:
    """The strategy that keeps copies or shards of `variable`, if any does."""
    stored = storage(variable)
    is_kept = isinstance(stored, _Distributed | ShardedVariable)
    return stored.distribute_strategy if is_kept else None


def is_sharded(variable: Variable) -> bool:
    return isinstance(storage(variable), ShardedVariable)


def own_layout(variable: keras.Variable) -> keras.distribution.TensorLayout | None:
    """The layout that it was given as an argument, which older releases of Keras do not take."""
    return getattr(variable, "_layout", None)


def copies(variable: Variable) -> Sequence[tf.Variable]:
    """A variable's copies on this machine: itself, unless it is mirrored."""
    stored = storage(variable)
    return tuple(stored._values) if isinstance(stored, _Distributed) else (stored,)


def replace(variable: keras.Variable, make: Callable[..., tf.Variable]) -> None:
    """Move a Keras variable's value into the new `tf.Variable` that `make` returns."""
    old = variable._value
    with tf.init_scope():
        new = make(_value_of(old), name=variable.name, trainable=old.trainable, dtype=old.dtype)
    # Optimizers file their slots under this id, and must go on finding them.
    copies(new)[0]._unique_id = old._unique_id
    _swap(variable, new)


def _value_of(stored: tf.Variable) -> tf.Tensor:
    return stored.whole() if is_sharded(stored) else stored.read_value()


def _swap(variable: keras.Variable, new: tf.Variable) -> None:
    for copy in copies(variable):
        setattr(copy, _RETIRED, (weakref.ref(variable), weakref.ref(variable._value)))
    variable._value = new
    _replacements.count += 1


def is_pinned(variable: Variable) -> bool:
    """Whether code outside Keras holds the `tf.Variable`, and would not see a new one.

    The functions of a SavedModel hold all of its variables. For others see `reinstate`.
    """
    first = copies(variable)[0]
    return type(first) is _Loaded or getattr(first, _PINNED, False)


def reinstate(retired: tf.Variable) -> None:
    """Undo `replace` for good. The Keras variable keeps its present value."""
    variable, old = (reference() for reference in getattr(copies(retired)[0], _RETIRED))
    for copy in copies(retired if old is None else old):
        delattr(copy, _RETIRED)
    if variable is not None and old is not None:
        with tf.init_scope():
            old.assign(_value_of(variable._value))
        _swap(variable, old)
        setattr(copies(old)[0], _PINNED, True)


def is_retired(variable: tf.Variable) -> bool:
    """Whether `replace` has put another variable in this one's place."""
    return any(getattr(copy, _RETIRED, False) for copy in copies(variable))


def nested_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """`optimizer` and those it wraps."""
    held = [
        inner
        for value in vars(optimizer).values()
        for inner in (value if isinstance(value, list | tuple) else [value])
        if isinstance(inner, BaseOptimizer)
    ]
    return [optimizer, *(nested for inner in held for nested in nested_optimizers(inner))]


def learning_rates(optimizer: Optimizer) -> list[keras.Variable]:
    """The variable of its rate, unless a schedule gives that. It comes before the slots."""
    return [variable for variable in optimizer.variables[:3] if variable.name == "learning_rate"]


def bind(optimizer: Optimizer, strategy: tf.distribute.Strategy) -> None:
    """Change the strategy that an optimizer noted when it was made."""
    for nested in nested_optimizers(optimizer):
        vars(nested)["_distribution_strategy"] = strategy


def build(optimizer: Optimizer, variables: Sequence[Variable]) -> None:
    """Make the slots under the names that `apply` would give them."""
    with keras.name_scope(optimizer.name, caller=optimizer):
        optimizer.build(list(variables))
    optimizer.built = True


def trained_by(optimizer: Optimizer) -> list[Variable]:
    """The variables that an optimizer was built for."""
    return list(optimizer._trainable_variables)


def moments(adam: keras.optimizers.Adam, variable: Variable) -> tuple[tf.Variable, tf.Variable]:
    """Adam's running means of a variable's gradient and of its square."""
    index = adam._get_variable_index(variable)
    return storage(adam._momentums[index]), storage(adam._velocities[index])


@contextlib.contextmanager
def bound(optimizer: Optimizer, strategy: tf.distribute.Strategy) -> Iterator[None]:
    """`bind`, for a while."""
    before = [(nested, noted_strategy(nested)) for nested in nested_optimizers(optimizer)]
    try:
        bind(optimizer, strategy)
        yield
    finally:
        for each, noted in before:
            vars(each)["_distribution_strategy"] = noted


def noted_strategy(optimizer: Optimizer) -> tf.distribute.Strategy | None:
    """The strategy through which an optimizer updates its variables."""
    return vars(optimizer).get("_distribution_strategy")
