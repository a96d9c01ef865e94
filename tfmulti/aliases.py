"""Names for the kinds of value that pass between Keras, TensorFlow and tfmulti."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy.typing as npt

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Array: TypeAlias = npt.NDArray[Any]
Tensor: TypeAlias = "tf.Tensor | tf.RaggedTensor | tf.SparseTensor"
Gradient: TypeAlias = "tf.Tensor | tf.IndexedSlices | None"
Variable: TypeAlias = "keras.Variable | tf.Variable"
Optimizer: TypeAlias = "keras.optimizers.Optimizer"
Function: TypeAlias = "tf.types.experimental.ConcreteFunction"

# Tensors, arrays or Python values in any tuples, lists and dictionaries, as `tf.nest` walks them.
Nest: TypeAlias = Any
# Whatever `fit` takes as `x`: a nest of arrays, a dataset, a `PyDataset` or a generator.
Data: TypeAlias = Any
# What the feed reads: a plain dataset, or one that the user has distributed with a strategy.
InputDataset: TypeAlias = "tf.data.Dataset | tf.distribute.DistributedDataset"
# The user's function from one nest to another: a step, a map or a model.
NestFunction: TypeAlias = Callable[..., Nest]

Logs: TypeAlias = "dict[str, Nest] | None"


class Original(Protocol[T_co]):
    """The function of Keras or TensorFlow that a hook stands around, and gets as first argument."""

    __name__: str

    def __call__(self, *args: Any, **kwargs: Any) -> T_co: ...
