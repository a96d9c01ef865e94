"""Run a function once on every replica, each on its slice of a batch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfmulti.compat import tracing
from tfmulti.compat.strategy import creating_variables, per_replica, quiet
from tfmulti.devices import mirroring
from tfmulti.devices import slices as row_math
from tfmulti.devices.group import HOST, Group
from tfmulti.devices.slices import Number, Share, has_rows, row_count, take_rows
from tfmulti.engine import metrics
from tfmulti.engine import replica as replicas
from tfmulti.engine.replica import Replica, Run
from tfmulti.input.batches import Form
from tfmulti.training import batch_norm

Body = Callable[[Replica, Any], Any]


@dataclasses.dataclass
class _Held:
    """Opaque to tf.distribute, which would otherwise take structures apart."""

    value: Any


def on_replicas(
    run: Run,
    body: Body,
    form: Form,
    parts: Sequence[Sequence[Any]],
    extent: Sequence[Number],
    transform: Callable[[Any], Any] | None = None,
) -> list[Any]:
    """Each local replica's `body(replica, slice)`. `extent` is the rows, start and total."""
    group = run.group
    count = 1 if run.whole else len(group.devices)
    with tf.device(HOST):
        shares = [row_math.share(*extent, count, i) for i in range(count)]  # type: ignore[call-arg]
        if len(parts) < count:
            spans = [row_math.window(extent[0], count, i) for i in range(count)]
            parts = [[take_rows(t, *s) if has_rows(t) else t for t in parts[0]] for s in spans]

    @tf.autograph.experimental.do_not_convert
    def work(local: int) -> _Held:
        replica = Replica(run, local, shares[local])
        tracing.set_thread_state(run.keras_state)
        with replicas.acting_as(replica), creating_variables(_creator(group)):
            element = form.fill(parts[local])
            if transform:
                element = _transformed(replica, transform, element)
            result = body(replica, element)
        run.keras_state.update(tracing.thread_state())
        return _Held(result)

    try:
        if run.whole:
            with tf.device(group.devices[0]):
                return [work(0).value]
        with (
            quiet(),
            creating_variables(_creator(group)),
        ):  # metrics make theirs here
            held = group.strategy.run(work, args=(per_replica(list(range(count))),))
        return [each.value for each in group.strategy.experimental_local_results(held)]
    except Exception:
        if run.refusal:
            raise run.refusal from run.refusal.__cause__
        raise
    finally:
        tracing.set_thread_state(run.keras_state)


def finish(replica: Replica) -> None:
    """Carry out what a step left waiting."""
    if replica.updates:
        metrics.once(replica, lambda: None)
    batch_norm.reconcile(replica)


def _transformed(replica: Replica, transform: Callable[[Any], Any], element: Any) -> Any:
    replica.in_model = False
    element = transform(element)
    replica.in_model = True
    # A map may return more or fewer rows than it got. The shares stay as they are.
    size = next((row_count(t) for t in tf.nest.flatten(element) if has_rows(t)), None)
    old = replica.share
    if size is not None and not (isinstance(size, int) and size is old.size):
        offset, total = (n * size // old.size for n in (old.offset, old.total))
        replica.share = Share(size, offset, total, old.real, old.weight)
    return element


def _creator(group: Group) -> Callable[..., Any]:
    """Variables that a step makes on its first run go where those made in the scope went."""

    def create(usual: Callable[..., Any], **options: Any) -> Any:
        value = options["initial_value"]
        if tf.is_symbolic_tensor(value) and (value := tf.get_static_value(value)) is None:
            return usual(**options)
        kept = ("trainable", "name", "dtype", "constraint", "aggregation", "shape")
        single = options.get("synchronization") == tf.VariableSynchronization.ON_READ
        with replicas.acting_as(None):
            return mirroring.create(
                group, value, single=single, **{k: options.get(k) for k in kept}
            )

    return create
