"""`tfmulti.step`: run a hand-written training step on all devices, with one device's result."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import overload

import tensorflow as tf

from tfmulti.aliases import Function, Nest, NestFunction
from tfmulti.compat.graph import tracing
from tfmulti.data.maps.device_maps import detach
from tfmulti.devices import group as groups
from tfmulti.devices.group import Group
from tfmulti.errors import Error
from tfmulti.input import batches, distribution
from tfmulti.input.distribution import Distributor
from tfmulti.input.feed import Feed
from tfmulti.input.results import Reading, Results
from tfmulti.multiworker import peers
from tfmulti.training import out_of_memory, trace, watchers
from tfmulti.training.one_device import OnOneDevice
from tfmulti.training.program import Program

_BOUND = "_tfmulti_steps"


class _Bound(weakref.WeakKeyDictionary["Step", "Step"]):
    """The steps that are an object's methods, each bound to it.

    They refer to the object, so they are stored on it: anywhere else they would keep it alive.
    A copy of the object starts with none, and Keras does not track them.
    """

    def __reduce__(self) -> tuple[type["_Bound"], tuple[()]]:
        return _Bound, ()

    def __deepcopy__(self, memo: object) -> "_Bound":
        return _Bound()


class Step:
    """What `step` returns."""

    def __init__(self, function: NestFunction, jit_compile: bool | None = None) -> None:
        self._xla = tracing.wants_xla(function) if jit_compile is None else jit_compile
        self._function = getattr(function, "python_function", function)
        self._group = groups.current()
        self._runners: dict[tuple[Group | None, bool], Program | OnOneDevice] = {}
        self._name = getattr(self._function, "__name__", type(self._function).__name__)
        functools.update_wrapper(self, self._function, updated=())

    def __get__(self, instance: object, owner: type | None = None) -> "Step":
        if instance is None:
            return self
        # Not under its own name, which `super()` would reach for the subclass's step too.
        bound: _Bound = vars(instance).setdefault(_BOUND, _Bound())
        if self not in bound:
            bound[self] = Step(self._function.__get__(instance), self._xla)
        return bound[self]

    def __call__(self, *args: Nest, **kwargs: Nest) -> Nest:
        """Run the step on one global batch."""
        if any(isinstance(value, tf.data.Dataset) for value in args):
            raise Error(
                f"{self._name} takes a batch. To run it over a dataset, type: "
                f"for result in {self._name}.over(dataset): ..."
            )
        if trace.running():  # called by another step
            return self._function(*args, **kwargs)
        group = self.group()
        if group and group.replicas > 1 and not tf.executing_eagerly():
            raise Error(
                f"{self._name} is traced already. Remove the @tf.function around the code that "
                "calls it."
            )
        call = functools.partial(self._call, group, (args, kwargs))
        return watchers.run(self, (args, kwargs), call) if tf.executing_eagerly() else call()

    def _call(self, group: Group | None, arguments: Nest) -> Nest:
        if group is None:
            return self.runner(None, keywords=True)(arguments)
        with peers.call(group, self._name), self._explained(group), groups.running(group):
            run = self.runner(group, keywords=True)
            if isinstance(run, OnOneDevice):
                return run(arguments)
            return run(distribution.of_call(group, batches.of(arguments)))

    def _explained(self, group: Group) -> contextlib.AbstractContextManager[None]:
        def needs() -> out_of_memory.Needs | None:
            return next(map(out_of_memory.of_trace, self.functions), None)

        return out_of_memory.explained(group, f"in the step {self._name}", needs)

    def over(self, dataset: tf.data.Dataset) -> Iterator[Nest]:
        """Yield the step's result for each global batch, while later ones travel to the devices.

        A batch that is a tuple becomes the step's arguments, as in `Dataset.map`.
        """
        if not isinstance(dataset, tf.data.Dataset):
            raise Error(
                f"{self._name}.over takes a tf.data.Dataset, not a {type(dataset).__name__}. "
                f"For anything else, type: for batch in data: {self._name}(*batch)"
            )
        return Results(dataset, functools.partial(self._results, self.group(), dataset))

    def _results(
        self, group: Group | None, dataset: tf.data.Dataset, reading: Reading
    ) -> Generator[Nest, None, None]:
        run = self.runner(group, keywords=False)
        if group is None:
            for element in reading.batches(dataset, iter):
                yield watchers.run(self, element, functools.partial(run, element))
            return

        def on_devices(batch: batches.Batch) -> Nest:
            with self._explained(group), groups.running(group):
                if isinstance(run, Program):
                    return run(batch)
                return run(batch.form.fill(batch.parts[0]), batch.transform)

        source, maps = detach(dataset)
        with peers.call(group, self._name):
            shared = Distributor(group, source, maps=maps) if group.workers > 1 else None
        compiled = bool(group.jit_compile(bool(self._xla)))
        whole = Feed(group, source, maps, distributor=shared, compiled=compiled)
        feed = reading.batches(source, functools.partial(whole.over, whole=False), shared)
        while True:
            with peers.call(group, self._name):
                with watchers.fetching():
                    batch = next(feed, None)
                if batch is None:
                    return
                result = watchers.run(self, batch, functools.partial(on_devices, batch))
            yield result

    @property
    def functions(self) -> list[Function]:
        """The concrete functions traced so far."""
        return [function for runner in self._runners.values() for function in runner.functions]

    @property
    def reduced_bytes(self) -> int:
        """The most that one call all-reduces."""
        programs = [runner for runner in self._runners.values() if isinstance(runner, Program)]
        return max((p.summary.reduced for each in programs for p in each.partitioned), default=0)

    def group(self) -> Group | None:
        """The step stays in the scope that it first ran in, as the weights that it trains do."""
        self._group = self._group or groups.latest()
        return self._group

    def runner(self, group: Group | None, *, keywords: bool) -> Program | OnOneDevice:
        """What runs a batch that is `(args, kwargs)`, or without `keywords` a dataset's element."""
        if (group, keywords) not in self._runners:
            self._runners[group, keywords] = self._build(group, keywords)
        return self._runners[group, keywords]

    def program(self, group: Group) -> Program:
        """What runs a dataset's elements on a group of several devices."""
        runner = self.runner(group, keywords=False)
        assert isinstance(runner, Program)
        return runner

    def _build(self, group: Group | None, keywords: bool) -> Program | OnOneDevice:
        def call(element: Nest) -> Nest:
            if keywords:
                args, kwargs = element
            else:
                args, kwargs = element if type(element) is tuple else (element,), {}
            plain = tf.executing_eagerly()
            return (self._function if plain else tracing.converted(self._function))(*args, **kwargs)

        compiled = bool(group.jit_compile(bool(self._xla))) if group else self._xla
        if group and group.replicas > 1:
            name = f"The step {self._name}"
            return Program(group, call, name, compiled=compiled)
        return OnOneDevice(call, compiled)


@overload
def step(fn: NestFunction, *, jit_compile: bool | None = None) -> Step: ...
@overload
def step(*, jit_compile: bool | None = None) -> Callable[[NestFunction], Step]: ...
def step(
    fn: NestFunction | None = None, *, jit_compile: bool | None = None
) -> Step | Callable[[NestFunction], Step]:
    """Run a `GradientTape` step that was written for one device on all the scope's devices.

    Use it in place of `@tf.function`. Call the result with a global batch, or run it over a
    dataset with `.over(dataset)`. It returns what the function returns on one device.

    Args:
        fn: The step. It may also take tensors that are not the batch, and Python values.
        jit_compile: Compile it with XLA, as `tf.function` does. The scope's `xla` overrules this.

    Returns:
        The step, or without `fn` a decorator that makes one.

    Example:
        >>> import keras
        >>> import tensorflow as tf
        >>> import tfmulti
        >>> with tfmulti.scope():
        ...     model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        ...     optimizer = keras.optimizers.SGD(0.1)
        >>> @tfmulti.step
        ... def train(x, y):
        ...     with tf.GradientTape() as tape:
        ...         loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
        ...     weights = model.trainable_weights
        ...     optimizer.apply(tape.gradient(loss, weights), weights)
        ...     return loss
        >>> x, y = tf.ones((16, 4)), tf.zeros((16, 1))
        >>> loss = train(x, y)
        >>> batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(8)
        >>> losses = [float(loss) for loss in train.over(batches)]
        >>> len(losses)
        2
    """
    if fn is None:
        return functools.partial(step, jit_compile=jit_compile)
    if not callable(fn):
        raise Error(
            f"tfmulti.step takes a function, not a {type(fn).__name__}. Type @tfmulti.step."
        )
    return Step(fn, jit_compile)
