"""`MultiWorkerMirroredStrategy` on chosen devices, and the state of its peers."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tfmulti.compat.patching.hooks import find
from tfmulti.compat.state.mirrored import take_over
from tfmulti.compat.strategy import is_unbuilt, quiet

_context = find("tensorflow.python.eager.context:context")
_Extended = find(
    "tensorflow.python.distribute.collective_all_reduce_strategy:CollectiveAllReduceExtended"
)
_Restored = find("tensorflow.python.trackable.base:CheckpointInitialValue")
_DistributedValues, _PerReplica, _Mirrored = (
    find(f"tensorflow.python.distribute.values:{name}")
    for name in ("DistributedValues", "PerReplica", "Mirrored")
)

_Value: TypeAlias = "tf.Tensor | tf.distribute.DistributedValues"

# Collectives rank the workers by name: 0, 1, 10, 11, 2. Up to this many, that is their order.
_SORTED_AS_TEXT = 10

# Apart from the keys of `compat.strategy.mirrored`, which one worker may use more than another.
_key_bases = itertools.count(1 << 20, 1000)


def strategy(
    addresses: Sequence[str],
    worker: int,
    devices: Sequence[str],
    all_reduce: str,
    initial: Callable[[tf.Tensor], tf.Tensor],
    route: Sequence[str] | None,
) -> tf.distribute.Strategy:
    """A new variable starts as `initial(value)`.

    The first call starts this worker's server, which uses `route` in the place of `addresses`.
    """
    started = _context()._collective_ops_server_def is not None
    if not started:
        # TensorFlow's coordination service waits without limit for a missing worker, and ends
        # the process when it loses one. Naming no service keeps it off.
        _context().configure_coordination_service(service_type="")

    class Extended(_Extended):  # type: ignore[misc,valid-type]
        _enable_check_health = False
        _std_server_started = started

        def _initialize_multi_worker(self, _: object) -> None:
            super()._initialize_multi_worker(_resolver(route or addresses, worker))

        def _initialize_local_devices(self, _: object, task: str) -> tuple[tuple[str, ...], str]:
            # It would take every visible GPU, or one CPU.
            kind = tf.DeviceSpec.from_string(devices[0]).device_type
            return tuple(task + device for device in devices), kind

        def _get_variable_creator_initial_value(self, replica_id: int, **options: Any) -> object:
            # Its own broadcast takes few dtypes, and cannot tell who keeps it waiting.
            if replica_id or not tf.executing_eagerly():
                return super()._get_variable_creator_initial_value(replica_id, **options)

            def value() -> tf.Tensor:
                given = options["initial_value"]
                given = given() if callable(given) else given
                given = given.wrapped_value if isinstance(given, _Restored) else given
                agreed = initial(tf.convert_to_tensor(given, options.get("dtype")))
                with tf.device(options["device"]):
                    return tf.identity(agreed)

            return value

        def _gather_to_implementation(
            self, value: _Value, destinations: object, axis: int, options: object
        ) -> _Value:
            # For a user's own `gather` and `all_gather`.
            gather = functools.partial(super()._gather_to_implementation, options=options)
            gathered = gather(value, destinations, axis)
            if len(addresses) <= _SORTED_AS_TEXT:
                return gathered
            owners = _each(
                value, lambda t: tf.fill([tf.shape(t)[axis]], float(worker)), _PerReplica
            )
            order = tf.argsort(self._local_results(gather(owners, destinations, 0))[0], stable=True)
            return _each(gathered, lambda whole: tf.gather(whole, order, axis=axis), _Mirrored)

    resolver = _resolver(addresses, worker)
    how = tf.distribute.experimental.CommunicationImplementation(all_reduce.upper())
    options = tf.distribute.experimental.CommunicationOptions(implementation=how)

    class MultiWorkerMirroredStrategy(tf.distribute.MultiWorkerMirroredStrategy):
        _collective_key_base = next(_key_bases)

        def __init__(self, *args: object, **kwargs: object) -> None:
            if is_unbuilt(self):
                tf.distribute.Strategy.__init__(self, Extended(self, resolver, options))

    with quiet():
        made = MultiWorkerMirroredStrategy()
    take_over(made)
    return made


def _resolver(addresses: Sequence[str], worker: int) -> object:
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": list(addresses)}), task_type="worker", task_id=worker
    )


def _each(value: _Value, function: Callable[[tf.Tensor], tf.Tensor], kind: type) -> _Value:
    """`function` of a tensor, or of each device's part of a distributed value."""
    if not isinstance(value, _DistributedValues):
        return function(value)
    results = []
    for part in value.values:
        with tf.device(part.device):
            results.append(function(part))
    return kind(results)


def probe(worker: int, seconds: float) -> str:
    """Whether a worker's server is "up", "gone", or there but "silent"."""
    try:
        _context().check_collective_ops_peer_health(
            f"/job:worker/replica:0/task:{worker}", int(seconds * 1000)
        )
    except tf.errors.DeadlineExceededError:
        return "silent"
    except tf.errors.OpError:
        return "gone"
    return "up"


def abort(message: str) -> None:
    """Fail every collective of this process, waiting or still to come."""
    _context().abort_collective_ops(tf.errors.ABORTED, message)
