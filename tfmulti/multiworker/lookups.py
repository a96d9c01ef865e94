"""Refuse look-up tables, such as vocabularies, that differ between the workers.

A table cannot be given other entries once it is made, so unlike a weight it cannot become the
chief's.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import keras
import tensorflow as tf

from tfmulti.aliases import Function
from tfmulti.compat import keras_models
from tfmulti.compat.graph import reading
from tfmulti.devices.group import HOST
from tfmulti.errors import Error
from tfmulti.multiworker import fingerprints, peers


def in_functions(functions: Iterable[Function]) -> list[str]:
    """A fingerprint of each table that these functions look something up in."""
    found = []
    for function in functions:
        captured, graph = function.captured_inputs, function.graph
        places = graph.inputs[len(graph.inputs) - len(captured) :]
        handles = {place.name: tensor for place, tensor in zip(places, captured, strict=True)}
        tables = {id(table[0]): table for table in _looked_up(graph, handles)}
        found += [_fingerprint(*table) for table in tables.values()]
    return found


def agree_on_step(name: str, function: Function) -> None:
    """Check a step's tables, and the lists of words that it holds as plain tensors."""
    constants = (op for op in reading.operations(function.graph) if op.type == "Const")
    texts = [
        tf.make_ndarray(op.get_attr("value"))
        for op in constants
        if op.outputs[0].dtype == tf.string and op.outputs[0].shape.rank
    ]
    texts += [t for t in function.captured_inputs if t.dtype == tf.string and t.shape.rank]
    with tf.device(HOST):
        words = [fingerprints.exact([tf.constant(text, tf.string)]) for text in texts]
    agree(name, in_functions([function]) + words)


def agree_on_layers(model: keras.Model) -> None:
    """Check the vocabularies of a model that runs eagerly, and so has no graph to read."""
    tables = (getattr(layer, "lookup_table", None) for layer in keras_models.layers(model))
    own = [
        _fingerprint(table.resource_handle, table.key_dtype, table.value_dtype)
        for table in tables
        if isinstance(table, tf.lookup.StaticHashTable)
    ]
    agree(f"The model {model.name}", own)


def agree(user: str, own: Sequence[str]) -> None:
    """Raise on every worker unless the tables with these fingerprints are equal on all."""
    everyone = peers.program().exchange("a comparison of look-up tables", list(own))
    for worker, tables in enumerate(everyone):
        # A worker may have further tables, for what it alone prints.
        fewer, more = sorted((everyone[0], tables), key=len)
        if fewer != more if len(fewer) == len(more) else not set(fewer) <= set(more):
            raise Error(
                f"{user} has a look-up table, such as a vocabulary, whose entries on worker "
                f"{worker} are not those of worker 0, so one id would stand for different things. "
                "Build it alike on every worker: write sorted(set(words)) for list(set(words)), "
                "and call `adapt` with the same data everywhere."
            )


def _looked_up(
    graph: tf.Graph, handles: Mapping[str, tf.Tensor]
) -> Iterator[tuple[tf.Tensor, tf.DType, tf.DType]]:
    """Each look-up's table and its types. `handles` has what the graph's inputs stand for."""
    for op in reading.needed(graph):
        given = [handles.get(_source(t).name) for t in op.inputs if t.dtype == tf.resource]
        if op.type == "LookupTableFindV2" and given[0] is not None:
            yield given[0], op.get_attr("Tin"), op.get_attr("Tout")
        for inner in reading.bodies(op):
            places = [tensor.name for tensor in inner.inputs if tensor.dtype == tf.resource]
            if len(places) == len(given):  # an op passes its handles on in their order
                pairs = zip(places, given, strict=True)
                yield from _looked_up(inner, {name: t for name, t in pairs if t is not None})


def _source(handle: tf.Tensor) -> tf.Tensor:
    """The input that a handle comes from, through copies and earlier loops."""
    handle = reading.origin(handle)
    is_carried = handle.op.type in reading.WHILES
    return _source(handle.op.inputs[handle.value_index]) if is_carried else handle


def _fingerprint(handle: tf.Tensor, keys: tf.DType, values: tf.DType) -> str:
    with tf.init_scope(), tf.device(HOST):
        if not tf.raw_ops.LookupTableSizeV2(table_handle=handle):  # it may not be initialized
            return ""
        entries = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
    return fingerprints.in_any_order(fingerprints.joined(map(fingerprints.of_examples, entries)))
