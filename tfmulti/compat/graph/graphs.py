"""Make ops, ask for kernels, and extend `tf.vectorized_map`."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tfmulti.compat.patching import patches
from tfmulti.compat.patching.hooks import find

# The kernel registry, which lists GPU kernels on a machine with no GPU too.
_kernels = find("tensorflow.python.framework.kernels:get_registered_kernels_for_op")
# `tf.vectorized_map` takes no rules for further ops and does not report its loops.
_pfor = find("tensorflow.python.ops.parallel_for.pfor")
_registry = find("tensorflow.python.ops.parallel_for.pfor:_pfor_converter_registry")
_loop = find("tensorflow.python.ops.parallel_for.pfor:_fallback_converter")
_pfor_lock = threading.RLock()

# A rule gets the op, its inputs, and whether each varies by example and so has a leading axis of
# examples. It returns the op's one output for all of them, or None to leave the op to TensorFlow.
Rule = Callable[[tf.Operation, list[tf.Tensor], list[bool]], tf.Tensor | None]


class Kernel(Protocol):
    """The parts of TensorFlow's `KernelDef` that are read here."""

    constraint: Sequence[Any]  # the dtypes that it takes for each attribute
    host_memory_arg: Sequence[str]


class _PforInput(Protocol):
    """What `tf.vectorized_map` hands to the converter of an op."""

    op: tf.Operation
    op_type: str
    inputs: Sequence[Any]


_Converter = Callable[[_PforInput], object]


def create_op(
    op_type: str,
    inputs: list[tf.Tensor],
    dtypes: list[tf.DType],
    attrs: dict[str, tf.compat.v1.AttrValue],
    name: str,
) -> tf.Operation:
    """Add an op to the current graph. The public `create_op` is slowed by a deprecation check."""
    graph = tf.compat.v1.get_default_graph()
    return graph._create_op_internal(op_type, inputs, dtypes, name=name, attrs=attrs)


@functools.cache
def _gpu_kernels(op_type: str) -> list[Kernel]:
    kernels = _kernels(op_type).kernel
    return [k for device in ("GPU", "DEFAULT") for k in kernels if k.device_type == device]


def gpu_kernel(op_type: str, attrs: Mapping[str, tf.compat.v1.AttrValue]) -> Kernel | None:
    """The definition of the kernel that a GPU runs for an op with these attributes, or None."""

    def fits(rule: Any) -> bool:
        given = attrs.get(rule.name, tf.compat.v1.AttrValue())
        return {given.type, *given.list.type} - {0} <= set(rule.allowed_values.list.type)

    return next((k for k in _gpu_kernels(op_type) if all(map(fits, k.constraint))), None)


def has_gpu_kernel(op: tf.Operation) -> bool:
    """Whether a GPU can run `op` on its dtypes. True in a build that has no GPU kernels at all."""
    return not _gpu_kernels("MatMul") or gpu_kernel(op.type, op.node_def.attr) is not None


def _converter(rule: Rule, stock: _Converter | None) -> _Converter:
    def convert(given: _PforInput) -> object:
        parts = given.inputs
        output = rule(given.op, [part.t for part in parts], [part.is_stacked for part in parts])
        if output is not None:
            return _pfor.wrap(output, True)
        if stock is None:
            raise _pfor.ConversionNotImplementedError(given.op_type)
        return stock(given)

    return convert


@contextlib.contextmanager
def vectorizing(
    rules: Mapping[str, Rule], on_loop: Callable[[tf.Operation], None]
) -> Iterator[None]:
    """Give `tf.vectorized_map` more rules, and tell `on_loop` of each op that it loops over."""

    def loop(given: _PforInput, *args: object, **kwargs: object) -> object:
        on_loop(given.op)
        return _loop(given, *args, **kwargs)

    logger = tf.get_logger()  # it prints pages about a failure that the caller recovers from
    with _pfor_lock, patches.replaced("pfor._fallback_converter", loop):
        stock, disabled = dict(_registry), logger.disabled
        _registry.update({name: _converter(rule, stock.get(name)) for name, rule in rules.items()})
        logger.disabled = True
        try:
            yield
        finally:
            logger.disabled = disabled
            for name in rules.keys() - stock.keys():
                del _registry[name]
            _registry.update(stock)
