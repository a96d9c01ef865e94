"""`tfmulti.scope()`."""

import contextlib
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import TypeAlias

import keras
import tensorflow as tf

from tfmulti.config import settings as settings_module
from tfmulti.devices import group as groups
from tfmulti.devices.group import Group
from tfmulti.devices.xla import compile_cache
from tfmulti.errors import RequestError
from tfmulti.multiworker import peers, random_state
from tfmulti.runtime import deferred, overview, strategy, workers
from tfmulti.runtime.placement import place
from tfmulti.training import out_of_memory

DeviceChoice: TypeAlias = str | Iterable[str | int | tf.config.PhysicalDevice]
DTypeChoice: TypeAlias = str | keras.DTypePolicy | tf.DType | type


class Scope(contextlib.ContextDecorator):
    """What `scope()` returns. Devices are chosen each time that it is entered."""

    def __init__(self, arguments: Mapping[str, object]) -> None:
        self._arguments = arguments
        self._open: list[contextlib.ExitStack] = []

    def __enter__(self) -> tf.distribute.Strategy:
        group = open_group(**self._arguments)
        with contextlib.ExitStack() as stack:
            stack.enter_context(peers.call(group, "The block of tfmulti.scope()"))
            stack.enter_context(out_of_memory.explained(group, "in the block of tfmulti.scope()"))
            stack.enter_context(groups.entered(group))
            self._open.append(stack.pop_all())
        return strategy.for_user(group)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._open.pop().__exit__(kind, error, trace)


def scope(
    devices: DeviceChoice | None = None,
    *,
    num_gpus: int | None = None,
    virtual_devices: int | None = None,
    wait: bool | float | None = None,
    dtype: DTypeChoice | None = None,
    sync_batch_norm: bool | None = None,
    xla: bool | str | None = None,
    all_reduce: str | None = None,
    shard: str | None = None,
    peer_timeout: float | None = None,
    worker_data: str | None = None,
    xla_collectives: bool | str | None = None,
    offload: bool | str | None = None,
) -> Scope:
    """Train the Keras models built in this block on several devices, as if on one.

    A context manager that yields a `tf.distribute.Strategy`, and a decorator. Batch sizes stay
    global, and `fit` may be called inside or after the block. A setting left as None comes from
    its flag (see `define_flags`), then from `TFMULTI_<NAME>`, then from the default given here.

    Args:
        devices: Which GPUs: "0,2", "1-3", [0, 2], UUIDs, "all" or "cpu". Default: all free ones.
        num_gpus: How many of the least loaded free GPUs. 0 is the CPU and -1 is all.
        virtual_devices: Divide the one chosen GPU, or the CPU, into this many logical devices.
        wait: Wait for free GPUs: True, or a number of seconds. Default: False.
        dtype: "fp16" or "bf16" for mixed precision in this scope's models.
        sync_batch_norm: Normalize over the whole batch. Default: True.
        xla: True, False or "auto", which compiles wherever Keras would on one GPU.
        all_reduce: "auto", "nccl", "ring" or "one_device".
        shard: To save GPU memory, divide the optimizer's state among the devices ("optimizer"),
            or the weights as well ("weights"). Default: "none".
        peer_timeout: Seconds to wait for another worker. Default: 300.
        worker_data: Whether several workers' inputs are one source ("same") or each worker's
            "own" part. Default: "auto", which refuses what it cannot prove to be either.
        xla_collectives: Whether collectives may run inside XLA: "auto", which first checks their
            values on the GPUs, True or False.
        offload: Whether a dataset's last maps move to the devices: "auto", which moves them on two
            or more GPUs, True or False.

    Raises:
        tfmulti.Error: A setting is wrong, or this machine cannot meet it.

    Example:
        >>> import keras, numpy as np, tfmulti
        >>> x, y = np.ones((8, 4)), np.ones((8, 1))
        >>> with tfmulti.scope():
        ...     model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        ...     model.compile("sgd", "mse")
        >>> history = model.fit(x, y, batch_size=8, verbose=0)
    """
    arguments = dict(locals())
    settings_module.combine(arguments, {}, {})  # a decorator's mistakes show where it is written
    return Scope(arguments)


def open_group(**arguments: object) -> Group:
    """Choose devices, build the strategy and install the hooks."""
    if keras.backend.backend() != "tensorflow":
        raise RequestError(
            f"tfmulti needs Keras's TensorFlow back end, and this is {keras.backend.backend()!r}. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported."
        )
    from tfmulti.runtime import hooks  # it needs Keras's TensorFlow back end

    deferred.cancel()
    settings = settings_module.resolve(**arguments)
    with groups.outside_scope():
        cluster, settings = workers.discover(settings)
        placement = place(settings)
        group = strategy.group_for(placement, settings, cluster)
        if group.workers > 1:
            random_state.take_chiefs()
        if group.has_gpus and settings.xla is not False:
            compile_cache.prepare()
    hooks.install(group)
    overview.announce(placement, group)
    return group
