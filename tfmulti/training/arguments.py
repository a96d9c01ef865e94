"""A step's arguments that are more than tensors, such as iterators."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tfmulti.aliases import Nest
from tfmulti.devices.group import Group
from tfmulti.errors import Error
from tfmulti.input import batches, distribution
from tfmulti.partition import iterators, traced

_COMPOSITES = (tf.data.Iterator, tf.data.Dataset, tf.experimental.ExtensionType, tf.IndexedSlices)


class _Parts(NamedTuple):
    """An object that is made of tensors. Another with the same spec needs no trace of its own."""

    spec: tf.TypeSpec
    tensors: list[tf.Tensor]


def unpacked(arguments: Nest) -> Nest:
    """`arguments` with each such object taken apart."""

    def parts(leaf: object) -> object:
        if not isinstance(leaf, _COMPOSITES):
            return leaf
        return _Parts(tf.type_spec_from_value(leaf), tf.nest.flatten(leaf, expand_composites=True))

    has_any = any(isinstance(leaf, _COMPOSITES) for leaf in tf.nest.flatten(arguments))
    return tf.nest.map_structure(parts, arguments) if has_any else arguments


def packed(arguments: Nest) -> Nest:
    """Undo `unpacked`."""

    def whole(leaf: object) -> object:
        if not isinstance(leaf, _Parts):
            return leaf
        return tf.nest.pack_sequence_as(leaf.spec, leaf.tensors, expand_composites=True)

    nest = tf.__internal__.nest
    leaves = nest.get_traverse_shallow_structure(lambda n: not isinstance(n, _Parts), arguments)
    has_any = any(isinstance(leaf, tf.TypeSpec) for leaf in tf.nest.flatten(arguments))
    return nest.map_structure_up_to(leaves, whole, arguments) if has_any else arguments


def batch_of(group: Group, arguments: Nest) -> batches.Batch:
    """This worker's part of a call's batch. A handle has no value for the workers to compare."""
    batch = batches.of(arguments)
    if group.workers == 1:
        return batch
    tensors = batch.parts[0]
    handles = {i: t for i, t in enumerate(tensors) if t.dtype in (tf.resource, tf.variant)}
    values = [tf.zeros(()) if i in handles else tensor for i, tensor in enumerate(tensors)]
    batch = distribution.of_call(group, dataclasses.replace(batch, parts=[values]))
    parts = [[handles.get(i, tensor) for i, tensor in enumerate(part)] for part in batch.parts]
    return dataclasses.replace(batch, parts=parts)


def check_iterators(group: Group, name: str, step: traced.Function) -> None:
    """What a step reads from an iterator is its whole batch, and no worker's own part."""
    if group.settings.worker_data == "own" and iterators.are_read(step):
        raise Error(
            f"{name} reads an iterator, so the workers must have the same data. If each has data "
            "of its own, call next(iterator) outside and pass the batch."
        )
