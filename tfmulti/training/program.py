"""A function written for one device, made into a traced step over a group's replicas."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfmulti.compat import tracing, variables
from tfmulti.devices.group import HOST, Group
from tfmulti.engine import execute, outputs, trial, xla
from tfmulti.engine.replica import Findings, Replica, Run
from tfmulti.input.batches import Batch
from tfmulti.multiworker import peers


@dataclasses.dataclass
class _Trace:
    call: tracing.Call
    specs: Sequence[Sequence[tf.TypeSpec]]
    general: bool  # takes any number of rows, and so the batch's extent as a tensor
    held: Sequence[tf.Variable]


class Program:
    """Calling it runs `function` on a `Batch`, with the result that one device would give."""

    def __init__(
        self,
        group: Group,
        function: Callable[[Any], Any],
        name: str,
        *,
        doubted: Callable[[], bool],
        eager: bool = False,
        compiled: bool = False,
        predicting: bool = False,
    ) -> None:
        self._group = group
        self._function = function
        self._name = name
        self._doubted = doubted
        self._eager = eager
        self._compiled = compiled
        self._options = tracing.clustering_options() if compiled else None
        self._predicting = predicting
        self._findings: dict[Any, Findings] = {}
        # For each kind of batch: a trace for the first shapes seen, then one for all others.
        self._traces: dict[Any, list[_Trace]] = {}
        self._by_shapes: dict[Any, _Trace] = {}
        self._replacements = variables.replacements

    @property
    def functions(self) -> list[Any]:
        """The concrete functions traced so far."""
        return [trace.call.function for traces in self._traces.values() for trace in traces]

    def __call__(self, batch: Batch) -> Any:
        kind = (
            batch.form.key,
            batch.transform,
            len(batch.parts),
            *(t.dtype for t in batch.parts[0]),
        )
        # A batch of one row cannot show whether rows affect each other, so a longer one is tried.
        if kind not in self._findings or (self._findings[kind].rows == 1 and batch.total > 1):
            self._try(kind, batch)
        extent = (batch.rows, batch.start, batch.total)
        if self._eager or tf.config.functions_run_eagerly():
            with peers.waiting(self._group):
                return self._run(Run(self._group, self._findings[kind]), batch, batch.parts, extent)

        if self._replacements != variables.replacements:
            self._drop_stale_traces()
        tensors = [tensor for part in batch.parts for tensor in part]
        shapes = (kind, extent, *(tuple(tensor.shape) for tensor in tensors))
        trace = self._by_shapes.get(shapes) or self._choose(kind, shapes, batch)
        if trace.general:
            with tf.device(HOST):
                tensors.append(tf.constant(extent))
        with peers.waiting(self._group):
            return trace.call(tf.nest.flatten(tensors, expand_composites=True))

    def _try(self, kind: Any, batch: Batch) -> None:
        findings = Findings()
        if self._group.settings.trial and self._doubted():
            findings = trial.run(self._group, self._function, self._name, batch)
        if self._findings.get(kind, findings) is not findings:
            self._traces.pop(kind, None)
            self._by_shapes.clear()
        self._findings[kind] = findings

    def _run(self, run: Run, batch: Batch, parts: Sequence[Any], extent: Sequence[Any]) -> Any:
        def body(replica: Replica, element: Any) -> Any:
            result = self._function(element)
            execute.finish(replica)
            trial.verify(replica)
            return outputs.combine(replica, result, predicting=self._predicting)

        return execute.on_replicas(run, body, batch.form, parts, extent, batch.transform)[0]

    def _choose(self, kind: Any, shapes: Any, batch: Batch) -> _Trace:
        traces = self._traces.setdefault(kind, [])
        specs = [[tf.type_spec_from_value(tensor) for tensor in part] for part in batch.parts]
        if not traces and not batch.varies:
            traces.append(self._trace(kind, batch, specs, general=False))
        else:
            flat = [
                spec for part in [*specs, *(traces[-1].specs if traces else ())] for spec in part
            ]
            width = len(specs[0])
            specs = [[_covering(flat[i::width]) for i in range(width)]] * len(specs)
            if not (traces and traces[-1].general and traces[-1].specs == specs):
                traces.append(self._trace(kind, batch, specs, general=True))
        if len(self._by_shapes) < 1000:  # inputs of ever new lengths must not fill the memory
            self._by_shapes[shapes] = traces[-1]
        return traces[-1]

    def _trace(self, kind: Any, batch: Batch, specs: Any, *, general: bool) -> _Trace:
        run = Run(self._group, self._findings[kind])
        fixed = (batch.rows, batch.start, batch.total)
        empty = dataclasses.replace(batch, parts=())  # the trace must not keep the rows alive

        def step(parts: Any, extent: tf.Tensor | None = None) -> Any:
            with tf.device(HOST):
                numbers = fixed if extent is None else tf.unstack(extent)
            with xla.marking() if self._compiled else contextlib.nullcontext():
                return self._run(run, empty, parts, numbers)

        signature = [specs, tf.TensorSpec([3], tf.int32)] if general else [specs]
        function = tf.function(step, autograph=False).get_concrete_function(*signature)
        if run.built_optimizer:  # until it is built, an optimizer reports a constant loss scale
            return self._trace(kind, batch, specs, general=general)
        call = tracing.Call(function, self._options, alone=self._group.workers == 1)
        return _Trace(call, specs, general, function.variables)

    def _drop_stale_traces(self) -> None:
        self._replacements = variables.replacements
        held = (v for traces in self._traces.values() for trace in traces for v in trace.held)
        if any(map(variables.is_retired, held)):
            self._traces.clear()
            self._by_shapes.clear()


def _covering(specs: Sequence[tf.TypeSpec]) -> tf.TypeSpec:
    """The narrowest spec that takes all of `specs` with any number of rows."""
    spec = specs[0].most_specific_common_supertype(specs[1:]) or specs[0]
    if not spec.shape.rank:
        return spec
    shape = [None, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)
