"""One replica's view of a step: its share of the batch, and how it meets the others."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfmulti.compat import tracing
from tfmulti.devices.group import Group
from tfmulti.devices.slices import Number, Share, cast, row_count, take_rows
from tfmulti.engine import collectives
from tfmulti.errors import Error

Site = tuple[str, int]  # the nth scalar of one kind that a step handed over


@dataclasses.dataclass
class Findings:
    """What the trial learned about the user's code. Empty until it has run."""

    rows: int = 0  # in the batch that it saw
    # Raised once the step has been traced, so that a fault of the step's own shows first.
    refusal: Error | None = None
    rowwise: dict[Any, bool] = dataclasses.field(default_factory=dict)  # by loss or metric
    sums: dict[Site, bool] = dataclasses.field(default_factory=dict)  # summed over rows?
    outputs: dict[int, str] = dataclasses.field(default_factory=dict)  # how each is combined


@dataclasses.dataclass
class Run:
    """What the replicas of one step have in common."""

    group: Group
    findings: Findings
    whole: bool = False  # a single replica has every row
    trial: bool = False
    keras_state: dict[str, Any] = dataclasses.field(default_factory=tracing.thread_state)
    refusal: Error | None = None  # kept as raised, since Keras and AutoGraph rewrite messages
    built_optimizer: bool = False
    zeros: dict[Any, tf.Tensor] = dataclasses.field(default_factory=dict)  # by shape and dtype


class _Thread(threading.local):
    replica: "Replica | None" = None
    owner: "Replica | None" = None


_thread = _Thread()


def current() -> "Replica | None":
    """The replica that this thread is computing, if it is inside one of our steps."""
    replica = _thread.replica
    return None if replica is None or tracing.is_symbolic() else replica


def computing() -> "Replica | None":
    """The replica whose thread this is, even while the hooks are off."""
    return _thread.owner


@contextlib.contextmanager
def acting_as(replica: "Replica | None") -> Iterator[None]:
    """Set this thread's replica. With None, every hook leaves Keras to itself."""
    before = _thread.replica, _thread.owner
    _thread.replica, _thread.owner = replica, replica or _thread.owner
    try:
        yield
    finally:
        _thread.replica, _thread.owner = before


def scaled(value: Any, factor: Number) -> Any:
    """`value * factor` in the value's dtype, and 0 for a factor of 0 even if the value is NaN."""
    if isinstance(factor, float) and factor == 1:
        return value
    if not value.dtype.is_floating:
        return value * tf.cast(factor, value.dtype)
    # Not `zeros_like` for a known 0: the backward pass must take one path on all replicas.
    return tf.math.multiply_no_nan(value, cast(factor, value.dtype))


@dataclasses.dataclass
class _Message:
    """Opaque to tf.distribute, which would otherwise take structures apart."""

    purpose: str
    content: Any


class Replica:
    """The state of one replica during one step."""

    def __init__(self, run: Run, local: int, share: Share) -> None:
        self.run = run
        self.group = run.group
        self.local = local  # its place on this worker
        self.index = 0 if run.whole else run.group.worker * len(run.group.devices) + local
        self.count = 1 if run.whole else run.group.replicas
        self.share = share
        self.in_model = True  # False while an on-device map runs
        self.losses: dict[int, list[tf.Tensor]] = {}  # from `add_loss`, by the layer's id
        self.attributes: dict[tuple[int, str], tuple[Any, Any]] = {}  # left on layers by a call
        self.updates: list[tuple[list[tf.Tensor], Callable[..., None]]] = []  # of metrics
        self.drifting: dict[int, Any] = {}  # batch norms that used this replica's rows alone
        self.agreed: dict[int, Any] = {}  # tensors known to be the same on all replicas, by id
        self.reduced: set[int] = set()  # ids of the variables whose gradients were summed
        self.in_backward = False
        self.half = False  # whether any layer computed in 16 bits
        self.scalars: dict[Site, tf.Tensor] = {}
        self.gradients: list[tuple[str, Any]] = []  # what optimizers were given in a trial
        self._graph = tf.compat.v1.get_default_graph()

    @property
    def nested(self) -> bool:
        """Whether ops now go into the body of a `tf.cond` or `tf.while_loop`."""
        return tf.compat.v1.get_default_graph() is not self._graph

    def refuse(self, message: str) -> Error:
        """The error to raise for a program that cannot equal one device."""
        self.run.refusal = Error(message)
        return self.run.refusal

    def require_top_level(self, purpose: str) -> None:
        """Refuse to meet the others where some of them might not come."""
        if self.nested and not self.run.whole:
            way = ", or pass sync_batch_norm=False" if purpose == "batch norm" else ""
            raise self.refuse(
                f"The devices must work together on {purpose}, but the step asks for that inside "
                "a tf.cond or tf.while_loop (an `if` or `for` over a tensor is one, and so are "
                f"RNN cells). Move it out of there, or loop in Python{way}."
            )

    def meet(self, purpose: str, content: Any, merge: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Wait for this worker's other replicas. `merge` maps their contents to their results."""
        if self.run.whole:
            with acting_as(None):
                return merge([content])[0]
        self.require_top_level(purpose)

        @tf.autograph.experimental.do_not_convert
        def merged(strategy: tf.distribute.Strategy, sent: Any) -> _Message:
            messages = strategy.experimental_local_results(sent)
            if other := next((m for m in messages if m.purpose != purpose), None):
                raise self.refuse(
                    f"One device reached {purpose} while another reached {other.purpose}. The "
                    "step takes a Python branch that depends on the rows: use keras.ops.where."
                )
            return _Message(purpose, merge([message.content for message in messages]))

        self.run.keras_state.update(tracing.thread_state())
        context = tf.distribute.get_replica_context()
        answer = context.merge_call(merged, args=(_Message(purpose, content),))
        tracing.set_thread_state(self.run.keras_state)
        for (_, name), (layer, value) in self.attributes.items():
            vars(layer)[name] = value
        return answer.content[self.local]

    def add(self, purpose: str, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Each tensor summed over all replicas. Differentiable."""
        if self.run.whole or not tensors:
            return list(tensors)
        sums = self.meet(purpose, tensors, lambda values: collectives.add(self.group, values))
        sums = [tf.stop_gradient(total) for total in sums]  # this replica's own tensors
        tracing.record(sums, tensors, lambda *upstream: self.add(purpose, _dense(upstream)))
        return sums

    def meet_all(self, purpose: str, rows: Any, *, on_host: bool = False) -> Any:
        """Every replica's `rows`, one after another."""
        return self.meet(purpose, rows, lambda v: collectives.join(self.group, v, on_host=on_host))

    def join(self, purpose: str, rows: Any) -> Any:
        """All replicas' rows in the batch's order, without the copies. Differentiable."""
        if self.run.whole:
            return rows
        own = self.own_rows(rows)
        joined = self.meet_all(purpose, own)
        if not isinstance(joined, tf.Tensor) or not joined.dtype.is_floating:
            return joined

        def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
            count = tf.shape(own)[0]
            later = tf.constant([float(i > self.index) for i in range(self.count)])
            before = later * tf.cast(count, tf.float32)
            total, starts = self.add(purpose, [*_dense([upstream]), before])
            start = tf.cast(starts[self.index], tf.int32)
            return [total[start : start + count]]

        joined = tf.stop_gradient(joined)
        tracing.record([joined], [own], backward)
        return joined

    def own_rows(self, rows: Any) -> Any:
        """`rows`, or none of them on a replica that runs on a copy."""
        real = self.share.real
        if isinstance(real, float) and real:
            return rows
        return take_rows(rows, 0, row_count(rows) * tf.cast(real, tf.int32))

    def from_sum(self, value: tf.Tensor) -> tf.Tensor:
        """Put a sum over this replica's rows on the whole batch's scale."""
        real, weight = self.share.real, self.share.weight
        if isinstance(weight, float):
            return value if weight == 1 else value * (real / weight if real else 0.0)
        return value * tf.cast(tf.math.divide_no_nan(real, weight), value.dtype)

    def note(self, kind: str, value: tf.Tensor, *, summed: bool = False) -> bool:
        """Show the trial a scalar of the user's, and return whether it is a sum over the rows.

        No shape tells a sum from a mean. Without a finding the answer is `summed`.
        """
        site = (kind, sum(each == kind for each, _ in self.scalars))
        self.scalars[site] = value
        return self.run.findings.sums.get(site, summed)

    def scalar(self, kind: str, value: tf.Tensor, *, summed: bool = False) -> tf.Tensor:
        """A scalar of the user's on the whole batch's scale, which a mean has already."""
        return self.from_sum(value) if self.note(kind, value, summed=summed) else value


def _dense(gradients: Sequence[Any]) -> list[tf.Tensor]:
    return [tf.convert_to_tensor(gradient) for gradient in gradients]
