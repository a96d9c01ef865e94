"""Arrays, and nests of them, as a source. They are read where they lie."""

import weakref
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfmulti.aliases import Array, Nest
from tfmulti.data.sources.base import Hidden, Indexed
from tfmulti.errors import Error

_Column: TypeAlias = "Array | tf.Tensor | tf.RaggedTensor"


def _is_array(value: Nest) -> bool:
    return isinstance(value, tf.RaggedTensor) or (
        hasattr(value, "__array__") and np.ndim(value) > 0
    )


def _nest(source: Nest, name: str, found: dict[str, _Column]) -> Nest:
    """The nest with arrays for leaves, which are also put in `found` under their names."""
    if isinstance(source, Mapping):
        return {key: _nest(part, f"{name}[{key!r}]", found) for key, part in source.items()}
    if isinstance(source, tuple) or (isinstance(source, list) and _holds_inputs(source)):
        parts = [_nest(part, f"{name}[{at}]", found) for at, part in enumerate(source)]
        return type(source)(*parts) if hasattr(source, "_fields") else tuple(parts)
    found[name] = _leaf(source, name)
    return found[name]


def _holds_inputs(source: list[Nest]) -> bool:
    """As in `fit`, a list of arrays is several inputs, and a list of anything else is one."""
    return bool(source) and all(_is_array(part) or isinstance(part, Mapping) for part in source)


def _leaf(value: object, name: str) -> _Column:
    if isinstance(value, tf.RaggedTensor) or (isinstance(value, tf.Tensor) and value.shape.rank):
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise Error(
            f"The examples of {name} differ in shape. Pad them, or use tf.ragged.constant."
        ) from error
    if array.ndim == 0:
        raise Error(
            f"{name} is {type(value).__name__}, which has no examples. tfmulti.dataset takes "
            "arrays, an unbatched tf.data.Dataset, TFRecord files or a folder of images."
        )
    if array.dtype.kind == "O" and all(isinstance(item, str | bytes) for item in array.flat):
        return array
    if array.dtype.kind not in "biufcSU":
        raise Error(
            f"{name} has dtype {array.dtype}, and holds neither only numbers nor only text.\n"
            "Convert it with .astype(), or pass its columns as a dict."
        )
    # TensorFlow reads Python's floats as float32.
    return (
        array.astype(np.float32) if isinstance(value, list) and array.dtype.kind == "f" else array
    )


def _examples(array: _Column, numbers: tf.Tensor) -> tf.Tensor | tf.RaggedTensor:
    if not isinstance(array, np.ndarray):
        return tf.gather(array, numbers)
    # A tensor would be a second copy, and a constant could not pass 2 GB.
    if array.dtype.kind in "OSU":
        dtype, native = tf.string, array.dtype
    else:
        native = array.dtype.newbyteorder("=")
        dtype = tf.as_dtype(native)

    # TensorFlow keeps `take` for ever, so it is the dataset that keeps the array alive.
    lent = weakref.ref(array)

    def take(numbers: Array) -> Array:
        if (whole := lent()) is None:
            raise Error("Keep the result of tfmulti.dataset in a variable while it is being read.")
        examples = whole[numbers].astype(native, copy=False)
        return np.char.encode(examples, "utf-8") if native.kind == "U" else examples

    examples = tf.numpy_function(take, [numbers], dtype, stateful=False)
    examples.set_shape([None, *array.shape[1:]])
    return examples


def arrays(source: Nest) -> Indexed:
    """The source for arrays of one length, in any tuples, lists and dictionaries."""
    found: dict[str, _Column] = {}
    nest = _nest(source, "source", found)
    lengths: dict[int, str] = {}
    for name, array in found.items():
        lengths.setdefault(array.shape[0], name)
    if len(lengths) > 1:
        listed = "\n".join(f"  {name} has {count} examples" for count, name in lengths.items())
        raise Error(
            f"The arrays are of unequal length:\n{listed}\nEach needs one entry for each example. "
            "A list of arrays counts as several inputs; np.stack makes it one."
        )
    size = max(lengths, default=0)
    if not size:
        raise Error("The source has no examples.")

    @tf.autograph.experimental.do_not_convert
    def gather(numbers: tf.Tensor) -> Nest:
        return tf.nest.map_structure(lambda array: _examples(array, numbers), nest)

    together = 1
    if all(isinstance(array, np.ndarray) for array in found.values()):
        example_bytes = sum(array[:1].nbytes for array in found.values())
        together = min(2**20 // max(example_bytes, 1), 4096)
    return Indexed(
        size,
        lambda batches, _: batches.map(gather, tf.data.AUTOTUNE),
        Hidden(arrays=list(found.values())),
        together,
    )
