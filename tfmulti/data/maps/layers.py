"""What a Keras layer, or a list of layers and functions, means as a map."""

import functools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from tfmulti.aliases import Nest, NestFunction
from tfmulti.compat import datasets
from tfmulti.errors import Error

_Stage: TypeAlias = keras.Layer | NestFunction
Map: TypeAlias = "_Stage | Sequence[Map]"


def _mixes(layer: _Stage) -> bool:
    """Whether the layer, or one that it holds, changes the labels."""
    inner = getattr(layer, "layers", ())
    return isinstance(layer, keras.layers.MixUp | keras.layers.CutMix) or any(map(_mixes, inner))


def _stages(fn: Map) -> Iterator[_Stage]:
    if isinstance(fn, list | tuple):
        for item in fn:
            yield from _stages(item)
    elif isinstance(fn, keras.Sequential | keras.layers.Pipeline) and _mixes(fn):
        yield from _stages(list(fn.layers))
    elif callable(fn) and not isinstance(fn, type):
        yield fn
    else:
        raise Error(
            f"map_on_device got {fn!r} as `fn`. It takes a function, a Keras layer such as "
            "keras.layers.RandomFlip(), or a list of them."
        )


def _mix(layer: _Stage, element: Nest) -> Nest:
    name = type(layer).__name__
    if isinstance(element, tuple):
        if len(element) != 2:
            raise Error(f"{name} takes (images, labels), but a batch has {len(element)} parts.")
        mixed = _mix(layer, {"images": element[0], "labels": element[1]})
        return mixed["images"], mixed["labels"]
    labels = element.get("labels") if isinstance(element, dict) else None
    if labels is not None and (
        labels.shape.rank != 2 or (labels.dtype.is_integer and labels.shape[1] == 1)
    ):
        raise Error(
            f"{name} mixes labels, so they must be one-hot, but they are {labels.dtype.name} of "
            f"shape {labels.shape}.\nPut `lambda x, y: (x, tf.one_hot(y, classes))` before it in "
            "the list, and use a loss for one-hot labels."
        )
    return layer(element)


def _apply(stage: _Stage, element: Nest) -> Nest:
    if not isinstance(stage, keras.layers.Layer):
        # Autograph turns the `if` and `for` of the user's function into ops, as `map` does.
        convert = datasets.with_autograph(stage)
        result = convert(*element) if type(element) is tuple else convert(element)
        return tuple(result) if isinstance(result, list) else result
    if _mixes(stage):
        return _mix(stage, element)
    return (stage(element[0]), *element[1:]) if type(element) is tuple else stage(element)


def as_function(fn: Map, per_example: bool) -> NestFunction:
    """A function for `Dataset.map`. A layer gets the inputs, and MixUp and CutMix labels too."""
    stages = list(_stages(fn))
    if per_example and any(map(_mixes, stages)):
        raise Error("MixUp and CutMix need a batch. Leave out per_example=True for them.")
    if len(stages) == 1 and not isinstance(stages[0], keras.layers.Layer):
        return stages[0]

    @tf.autograph.experimental.do_not_convert
    def chained(*parts: Nest) -> Nest:
        element = parts if len(parts) > 1 else parts[0]
        for stage in stages:
            element = _apply(stage, element)
        return element

    return chained  # type: ignore[no-any-return]


def name_of(fn: Map) -> str:
    """How messages refer to `fn`."""
    return ", ".join(map(label, _stages(fn)))


def label(stage: object) -> str:
    """The name of one function or layer."""
    named = stage.func if isinstance(stage, functools.partial) else stage
    return str(getattr(named, "__name__", type(named).__name__))
