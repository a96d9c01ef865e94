"""`tfmulti.step`: run a hand-written training step on all devices, with one device's result."""

import collections
import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, overload

import tensorflow as tf

from tfmulti.aliases import Function, Nest, NestFunction
from tfmulti.compat.graph import calls, gradients, tracing
from tfmulti.compat.state import variables
from tfmulti.data.maps.offload import Memory
from tfmulti.devices import group as groups
from tfmulti.devices.group import Group
from tfmulti.errors import Error
from tfmulti.input import batches, offloading
from tfmulti.input.distribution import Distributor
from tfmulti.input.feed import Feed
from tfmulti.input.results import Reading, Results
from tfmulti.log import logger
from tfmulti.multiworker import peers
from tfmulti.partition.summary import Summary
from tfmulti.training import arguments, drift, out_of_memory, sharding, trace, watchers
from tfmulti.training.one_device import OnOneDevice
from tfmulti.training.program import Program

_BOUND = "_tfmulti_steps"
_TRACES, _CALLS = 5, 10  # so many traces in so many calls get a warning, as under `tf.function`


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

    def __init__(
        self,
        function: NestFunction,
        jit_compile: bool | None = None,
        *,
        group: Group | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of `tf.function`. They add to what `function` has, if it is one."""
        self._xla = tracing.wants_xla(function) if jit_compile is None else jit_compile
        self._function = getattr(function, "python_function", function)
        self._options = (
            options if self._function is function else calls.options_of(function) | options
        )
        self._group = group or groups.current()
        self._typed: tuple[int, calls.Polymorphic] | None = None
        self._taped: tuple[int, OnOneDevice] | None = None
        self._calls = 0
        self._traced_in: collections.deque[int] = collections.deque(maxlen=_TRACES)  # which calls
        self._is_warned_of_traces = False
        self._runners: dict[tuple[Group | None, bool], Program | OnOneDevice] = {}
        self.maps = Memory()
        self._name = getattr(self._function, "__name__", type(self._function).__name__)
        functools.update_wrapper(self, self._function, updated=())

    def __get__(self, instance: object, owner: type | None = None) -> "Step":
        if instance is None:
            return self
        # Not under its own name, which `super()` would reach for the subclass's step too.
        bound: _Bound = vars(instance).setdefault(_BOUND, _Bound())
        if self not in bound:
            bound[self] = Step(self._function.__get__(instance), self._xla, **self._options)
        return bound[self]

    def __call__(self, *args: Nest, **kwargs: Nest) -> Nest:
        """Run the step on one global batch."""
        if any(isinstance(value, tf.data.Dataset) for value in args):
            raise Error(
                f"{self._name} takes a batch. To run it over a dataset, type: "
                f"for result in {self._name}.over(dataset): ..."
            )
        return self.run(args, kwargs)

    def run(self, args: tuple[Nest, ...], kwargs: dict[str, Nest]) -> Nest:
        """Call it, with any argument that a `tf.function` takes."""
        if self._options.get("input_signature") is not None:
            args, kwargs = calls.converted_arguments(self._with_signature(), args, kwargs)
        if trace.running():  # called by another step
            return self._function(*args, **kwargs)
        group = self.group()
        if group and group.replicas > 1 and not tf.executing_eagerly():
            raise Error(
                f"{self._name} is traced already. Remove the @tf.function around the code that "
                "calls it."
            )
        call = functools.partial(self._call, group, arguments.unpacked((args, kwargs)))
        return watchers.run(self, (args, kwargs), call) if tf.executing_eagerly() else call()

    def divides(self, args: tuple[Nest, ...]) -> bool:
        """Whether the devices of this worker would share any work of such a call. It is not run."""
        group = self.group()
        assert group
        with groups.running(group):
            run = self.runner(group, keywords=True)
            assert isinstance(run, Program)
            return run.divides(batches.of((args, {})))

    def _call(self, group: Group | None, given: Nest) -> Nest:
        self._calls += 1
        if group is None:
            return self.runner(None, keywords=True)(given)
        if group.replicas > 1 and gradients.is_recording():
            return self._under_tape(group, given)
        with peers.call(group, self._name), self._explained(group), groups.running(group):
            run = self.runner(group, keywords=True)
            if isinstance(run, OnOneDevice):
                return run(given)
            batch = arguments.batch_of(group, given)
            varies = bool(self._options.get("reduce_retracing"))
            return self._on_devices(group, run, dataclasses.replace(batch, varies=varies))

    def _on_devices(self, group: Group, program: Program, batch: batches.Batch) -> Nest:
        result = program(batch)
        drift.after_step(group, program.functions, self._calls)
        return result

    def _under_tape(self, group: Group, given: Nest) -> Nest:
        """A tape cannot follow a partitioned step, so this call runs as a `tf.function`."""
        remedy = (
            "Open the tape inside the step. If you need no gradient of the step, call it outside "
            "the tape or under tape.stop_recording()."
        )
        if group.workers > 1 or sharding.is_used(group):
            raise Error(f"A GradientTape cannot follow {self._name} over several devices. {remedy}")
        if self._taped is None:
            logger.warning(
                "%s is called under a GradientTape, so it runs on one device of %d. %s",
                self._name,
                group.replicas,
                remedy,
            )
        if self._taped is None or self._taped[0] != variables.generation():
            run = OnOneDevice(self._python(keywords=True), self._is_compiled(group))
            self._taped = variables.generation(), run
        with groups.running(group):
            return self._taped[1](given)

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
            self._calls += 1
            if isinstance(run, Program) and gradients.is_recording():
                raise Error(
                    f"A GradientTape cannot follow {self._name}.over. Open the tape in the step."
                )
            with self._explained(group), groups.running(group):
                if isinstance(run, Program):
                    return self._on_devices(group, run, batch)
                return run(batch.form.fill(batch.parts[0]), batch.transform)

        with peers.call(group, self._name):
            source, maps = offloading.split(group, dataset, self.maps)
            shared = Distributor(group, source, maps=maps) if group.workers > 1 else None
        compiled = self._is_compiled(group)
        whole = Feed(group, source, maps, distributor=shared, compiled=compiled)
        feed = reading.batches(source, functools.partial(whole.over, whole=False), shared)
        while True:
            with peers.call(group, self._name):
                with watchers.fetching():
                    batch = next(feed, None)
                if batch is None:
                    if isinstance(run, Program):
                        drift.undo(group, run.functions)
                    return
                result = watchers.run(self, batch, functools.partial(on_devices, batch))
            whole.keeps_whole = isinstance(run, Program) and run.takes_whole
            yield result

    @property
    def functions(self) -> list[Function]:
        """The concrete functions traced so far."""
        return [function for runner in self._runners.values() for function in runner.functions]

    @property
    def summaries(self) -> list[Summary]:
        """Those of its partitioned forms so far."""
        programs = [runner for runner in self._runners.values() if isinstance(runner, Program)]
        return [form.summary for program in programs for form in program.partitioned]

    def group(self) -> Group | None:
        """The step stays in the scope that it first ran in, as the weights that it trains do."""
        if not (self._group or groups.latest()):
            watchers.before_scope()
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
        call, compiled = self._python(keywords=keywords), self._is_compiled(group)
        if group and group.replicas > 1:
            return Program(group, call, f"The step {self._name}", compiled=compiled)
        return OnOneDevice(call, compiled)

    def _is_compiled(self, group: Group | None) -> bool:
        return bool(group.jit_compile(bool(self._xla))) if group else self._xla

    def _python(self, *, keywords: bool) -> NestFunction:
        """What is traced for a batch."""

        def call(element: Nest) -> Nest:
            if keywords:
                args, kwargs = arguments.packed(element)
            else:
                args, kwargs = element if type(element) is tuple else (element,), {}
            if tf.executing_eagerly():
                return self._function(*args, **kwargs)
            if self._options.get("input_signature") is not None:
                return self._through_signature(args, kwargs)
            self._count_trace()
            if not self._options.get("autograph", True):
                return self._function(*args, **kwargs)
            return tracing.converted(self._function)(*args, **kwargs)

        return call

    def _with_signature(self) -> calls.Polymorphic:
        """The `tf.function` whose one trace serves all shapes, until a variable moves."""
        if self._typed is None or self._typed[0] != variables.generation():
            self._typed = variables.generation(), tf.function(self._function, **self._options)
        return self._typed[1]

    def _through_signature(self, args: tuple[Nest, ...], kwargs: dict[str, Nest]) -> Nest:
        result = self._with_signature()(*args, **kwargs)
        if (tracer := trace.running()) and tracer.again:
            self._typed = None
        return result

    def _count_trace(self) -> None:
        recent = self._traced_in
        if self._calls not in recent:
            recent.append(self._calls)
        if (
            len(recent) == _TRACES
            and recent[-1] - recent[0] < _CALLS
            and not self._is_warned_of_traces
        ):
            self._is_warned_of_traces = True
            logger.warning(
                "%s was traced in %d of its last %d calls, and such retracing is slow. Pass a "
                "number that changes as a tensor, as in tf.constant(rate), and read a size that "
                "changes with tf.shape(x).",
                self._name,
                _TRACES,
                recent[-1] - recent[0] + 1,
            )


@overload
def step(
    fn: NestFunction,
    input_signature: Sequence[Nest] | None = None,
    *,
    autograph: bool | None = None,
    jit_compile: bool | None = None,
    reduce_retracing: bool | None = None,
) -> Step: ...
@overload
def step(
    *,
    input_signature: Sequence[Nest] | None = None,
    autograph: bool | None = None,
    jit_compile: bool | None = None,
    reduce_retracing: bool | None = None,
) -> Callable[[NestFunction], Step]: ...
def step(
    fn: NestFunction | None = None,
    input_signature: Sequence[Nest] | None = None,
    *,
    autograph: bool | None = None,
    jit_compile: bool | None = None,
    reduce_retracing: bool | None = None,
) -> Step | Callable[[NestFunction], Step]:
    """Run a `GradientTape` step that was written for one device on all the scope's devices.

    Use it in place of `@tf.function`. Call the result with a global batch, or run it over a
    dataset with `.over(dataset)`. It returns what the function returns on one device.

    Args:
        fn: The step. It may also take tensors that are not the batch, and Python values.
        input_signature: A `tf.TensorSpec` for each argument, which is checked and converted. The
            function's Python then runs once, for all shapes.
        autograph: Whether Python's `if`, `for` and `while` may depend on tensors. Default: True.
        jit_compile: Compile it with XLA, as `tf.function` does. The scope's `xla` overrules this.
        reduce_retracing: Leave the batch size open from the first call, and not from the second.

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
    given = {
        "input_signature": input_signature,
        "autograph": autograph,
        "reduce_retracing": reduce_retracing,
    }
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if fn is None:
        return functools.partial(step, jit_compile=jit_compile, **options)
    if not callable(fn):
        raise Error(
            f"tfmulti.step takes a function, not a {type(fn).__name__}. Type @tfmulti.step."
        )
    return Step(fn, jit_compile, **options)
