"""The graph of layers inside a Functional model: read it, and stand between it and its layers."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias, TypeVar

import keras
import tensorflow as tf

from tfmulti import lifetimes
from tfmulti.aliases import Nest, NestFunction, Original
from tfmulti.compat import keras_models
from tfmulti.compat.patching import hooks, patches

# Keras does not export the class behind `keras.Model(inputs, outputs)`.
Functional = hooks.find("keras.src.models.functional:Functional")
# `training` reaches nested layers through a thread-local call context.
_state = hooks.find("keras.src.backend.common.global_state")
_global = _state.get_global_attribute

Inputs: TypeAlias = list[tf.Tensor | None]  # of a model, flattened
Args: TypeAlias = tuple[Nest, ...]
Kwargs: TypeAlias = dict[str, Nest]
# Called as `visit(operation, call, args, kwargs)`, in place of `call(*args, **kwargs)`.
Visit: TypeAlias = Callable[[keras.Operation, NestFunction, Args, Kwargs], Nest]
# Called as `walk(inputs, visit)`: one pass of Keras's own through the whole graph.
Walk: TypeAlias = Callable[[Inputs, Visit], Nest]
# Runs a model's graph, by as many walks as it likes.
Driver: TypeAlias = Callable[[Walk, Inputs], Nest]

Result = TypeVar("Result")

_DRIVER = "_tfmulti_driver"
_SQUASHES = {"Softmax": tf.nn.softmax, "Sigmoid": tf.sigmoid}
_visit: contextvars.ContextVar[Visit | None] = contextvars.ContextVar("visit", default=None)


@dataclasses.dataclass(frozen=True)
class LayerCall:
    """One call of a layer or an op. `path` has the names of the models around it, then its own."""

    operation: keras.Operation
    path: tuple[str, ...]
    outputs: tuple[keras.KerasTensor, ...]


def graph_of(model: keras.Model) -> keras.Function:
    """The graph that a call of `model` runs, or None if it has none or has a `call` of its own."""
    if isinstance(model, keras.Sequential) and type(model).call is keras.Sequential.call:
        return model._functional  # a built Sequential delegates to a hidden Functional
    if isinstance(model, Functional) and type(model).call is Functional.call:
        return model
    return None


def calls(model: keras.Model, path: tuple[str, ...] = ()) -> Iterator[LayerCall]:
    """Every call that `model` makes, in the order Keras makes them, with nested models opened."""
    by_depth = graph_of(model)._nodes_by_depth  # the only record of that order
    for depth in sorted(by_depth, reverse=True):
        for node in by_depth[depth]:
            if not node.operation or node.is_input:
                continue
            inner = (*path, node.operation.name)
            if graph_of(node.operation) is None:
                yield LayerCall(node.operation, inner, tuple(node.outputs))
            else:
                yield from calls(node.operation, inner)


def layers_in(operation: keras.Operation) -> list[keras.Layer]:
    """`operation` and all the layers inside it. An op such as `x + y` has none."""
    return keras_models.layers(operation) if isinstance(operation, keras.Layer) else []


def drive(model: keras.Model, driver: Driver) -> None:
    """From now on, hand each run of the graph of `model` to `driver(walk, flat_inputs)`."""
    _install()
    vars(graph_of(model))[_DRIVER] = driver


def driver_of(model: keras.Model) -> Driver | None:
    graph = graph_of(model)
    return None if graph is None else vars(graph).get(_DRIVER)


def pass_on(operation: keras.Operation, call: NestFunction, args: Args, kwargs: Kwargs) -> Nest:
    """The visit that changes nothing."""
    return call(*args, **kwargs)


def visiting(visit: Visit | None) -> contextlib.AbstractContextManager[None]:
    """Send the layer calls of any graph that runs in this block through `visit`."""
    _install()
    return lifetimes.holding(_visit, visit)


@functools.cache
def _install() -> None:
    # The one loop that calls a graph's layers. Leaving it to Keras keeps its rules for masks,
    # `training` and nested inputs, which differ between versions.
    patches.install({"Function._run_through_graph": _run_graph})


def _run_graph(
    original: Original[Nest],
    graph: keras.Function,
    inputs: Nest,
    *rest: NestFunction,
    **kw: NestFunction,
) -> Nest:
    visit, driver = _visit.get(), vars(graph).get(_DRIVER)
    if not (visit or driver) or rest or "call_fn" in kw or _is_symbolic(inputs):
        return original(graph, inputs, *rest, **kw)
    prepare: Callable[[keras.Operation], NestFunction] = kw.get(
        "operation_fn", lambda operation: operation
    )

    def run(values: Inputs, visit: Visit) -> Nest:
        def intercept(operation: keras.Operation) -> NestFunction:
            if graph_of(operation) is not None:
                return prepare(operation)

            def call(*args: Nest, **kwargs: Nest) -> Nest:
                with visiting(None):  # graphs hidden inside a custom layer are its own affair
                    return visit(operation, prepare(operation), args, kwargs)

            return call

        with visiting(visit):
            return original(graph, values, operation_fn=intercept)

    if visit:
        return run(inputs, visit)

    context = getattr(_global("current_call_ctx"), "__dict__", {})
    entry = dict(context)

    def walk(values: Inputs, visit: Visit) -> Nest:
        # Layers write their arguments to the context, and each pass must start from the same one.
        context.clear()
        context.update(entry)
        return run(values, visit)

    assert driver
    return driver(walk, keras.tree.flatten(inputs))


def _is_symbolic(inputs: Nest) -> bool:
    return any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(inputs))


def logits_of(y: tf.Tensor) -> tf.Tensor | None:
    """What went into the softmax or sigmoid that gave `y`, which cross-entropy prefers to `y`."""
    if hasattr(y, "_keras_logits"):
        return y._keras_logits
    return y.op.inputs[0] if tf.is_symbolic_tensor(y) and y.op.type in _SQUASHES else None


def with_logits(y: tf.Tensor, logits: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """`y`, linked to its `logits` in the way that `like` is to its own."""
    if hasattr(like, "_keras_logits"):
        y._keras_logits = logits
        return y
    return _SQUASHES[like.op.type](logits)


def training() -> bool:
    """Whether the model call that is under way was given `training=True`."""
    return bool(getattr(_global("current_call_ctx"), "training", False))


def eagerly(function: Callable[[], Result]) -> Result:
    """Call `function` outside any trace and tape, but within the Keras call that is under way.

    `tf.init_scope` would also stop the tapes that `function` opens. A new thread starts clean.
    """
    inherited = dict(vars(_state.GLOBAL_STATE_TRACKER))

    def run() -> Result:
        vars(_state.GLOBAL_STATE_TRACKER).update(inherited)
        return function()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def is_stateless() -> bool:
    return _global("stateless_scope") is not None


@contextlib.contextmanager
def frozen(layers: list[keras.Layer]) -> Iterator[None]:
    """Make `layers` act as if frozen. The public setter would also rewrite their weights' flags."""
    before = [layer._trainable for layer in layers]
    try:
        for layer in layers:
            layer._trainable = False
        yield
    finally:
        for layer, trainable in zip(layers, before, strict=True):
            layer._trainable = trainable
