"""`tfmulti.init()`: a scope for the rest of the process.

No `tf.distribute` scope stays open, since it would hold for one thread only, clash with the
script's own strategies, and change what its plain TensorFlow code does. Hooks give each new Keras
variable its copies instead.
"""

import keras
import tensorflow as tf

from tfmulti.compat.state import lazy_sync
from tfmulti.devices import group as groups
from tfmulti.devices.group import Group
from tfmulti.runtime import strategy
from tfmulti.runtime.scope import DeviceChoice, DTypeChoice, open_group


def init(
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
) -> tf.distribute.Strategy:
    """Train every Keras model that this process builds from now on on several devices.

    It takes the arguments of `scope`, and returns the strategy that `scope` would yield. Call it
    at the top of a script or notebook. A later call changes the settings for later models.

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
        >>> strategy = tfmulti.init()
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> history = model.fit(x, y, batch_size=8, verbose=0)
    """
    group = open_group(**locals())

    from tfmulti.runtime import unedited  # it needs Keras's TensorFlow back end

    unedited.install_for_init()
    set_default(group)
    return strategy.for_user(group)


def set_default(group: Group | None) -> None:
    """Give `group` the models that are made in no block, and undo the last default's dtype."""
    earlier = groups.default()
    if earlier and earlier.settings.dtype == keras.config.dtype_policy().name:
        keras.config.set_dtype_policy(keras.config.floatx())
    if group and group.settings.dtype:
        keras.config.set_dtype_policy(group.settings.dtype)
    if earlier and not (group and group.strategy is earlier.strategy):
        lazy_sync.forbid(earlier.strategy)
    if group and group.replicas > 1 and group.settings.shard == "none":
        lazy_sync.allow(group.strategy)
    groups.set_default(group)
