"""The devices of one scope, and which models belong to them."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from tfmulti.compat.strategy import no_strategy
from tfmulti.config.settings import Settings

HOST = "/device:CPU:0"


@dataclasses.dataclass(frozen=True)
class Group:
    """Where a scope's models run, and how."""

    strategy: tf.distribute.Strategy
    devices: tuple[str, ...]  # this worker's, in replica order
    settings: Settings
    prefetch: bool = False  # slices are cut in tf.data and sent ahead to the devices
    all_reduce: str = "one_device"  # or "nccl" or "ring"
    pinned: bool = False  # one device, which TensorFlow would not have picked by itself
    workers: int = 1
    worker: int = 0
    uuids: tuple[str, ...] = ()  # of the GPUs behind the devices, where NVML knows them
    same_draws: bool = False  # `tf.random` ops draw whole, so that they equal one device's

    @property
    def replicas(self) -> int:
        """Devices over all workers."""
        return len(self.devices) * self.workers

    @property
    def has_gpus(self) -> bool:
        return "GPU" in self.devices[0]


def is_on(value: tf.Tensor | tf.Variable, device: str) -> bool:
    """Whether `value` lies on this device of its worker."""
    has, wants = (tf.DeviceSpec.from_string(name) for name in (value.device, device))
    return (has.device_type, has.device_index) == (wants.device_type, wants.device_index)


class _Open(threading.local):
    group: Group | None = None
    is_set = False  # a block is open, or has been set aside


_open = _Open()
_default: Group | None = None
_latest: Group | None = None
_by_strategy: dict[tf.distribute.Strategy, Group] = {}
_owners: weakref.WeakKeyDictionary[keras.Model, Group | None] = weakref.WeakKeyDictionary()


def current() -> Group | None:
    """The innermost scope that is open on this thread, or else that of `init`."""
    return _default if is_default_current() else _open.group


def latest() -> Group | None:
    """The open scope, or else that of `init`, or else the one that this process opened last."""
    return _open.group or _default or _latest


def default() -> Group | None:
    """The group of `init`."""
    return _default


def set_default(group: Group | None) -> None:
    global _default
    _default = group


def is_default_current() -> bool:
    """Whether `init` holds here: in no block, and in no scope of the user's own strategy."""
    return _default is not None and not _open.is_set and not tf.distribute.has_strategy()


def register(group: Group) -> Group:
    """Note that `group` is the last to use its strategy."""
    _by_strategy[group.strategy] = group
    return group


def of_strategy(strategy: tf.distribute.Strategy | None) -> Group | None:
    """The group that last used `strategy`, if that is one of ours."""
    return _by_strategy.get(strategy)


def owner(model: keras.Model) -> Group | None:
    """The group whose step runs `model`."""
    return _owners.get(model)


def is_assigned(model: keras.Model) -> bool:
    """Whether `model` was given to a group, or kept from all of them on purpose."""
    return model in _owners


def assign(model: keras.Model, group: Group | None) -> None:
    """Give `model` to `group`, or with None leave it to Keras."""
    if _owners.get(model) != group:
        forget_functions(model)
    _owners[model] = group


def forget_functions(model: keras.Model) -> None:
    """Make Keras ask for the model's steps again."""
    vars(model).update(train_function=None, test_function=None, predict_function=None)


@contextlib.contextmanager
def _opened(group: Group | None) -> Iterator[None]:
    before = _open.group, _open.is_set
    _open.group, _open.is_set = group, True
    try:
        yield
    finally:
        _open.group, _open.is_set = before


@contextlib.contextmanager
def outside_scope() -> Iterator[None]:
    """Set any open scope aside, except for its dtype policy."""
    pinned = _open.group is not None and _open.group.pinned
    with _opened(None), no_strategy(), tf.device(None) if pinned else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def running(group: Group) -> Iterator[None]:
    """The surroundings of a group's `fit`, which are the same inside and after the block."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(outside_scope())
        if group.pinned:
            stack.enter_context(tf.device(group.devices[0]))
        stack.enter_context(_policy(group))
        yield


@contextlib.contextmanager
def _policy(group: Group) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if group.settings.dtype:
            stack.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
            keras.config.set_dtype_policy(group.settings.dtype)
        yield


@contextlib.contextmanager
def in_strategy(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """What the `scope()` of one of our strategies adds to TensorFlow's."""
    group = of_strategy(strategy)
    if group is None or (_open.group and _open.group.strategy is strategy):
        yield
        return
    with _policy(group), _opened(group):
        yield


@contextlib.contextmanager
def entered(group: Group) -> Iterator[None]:
    """Open a scope: new models are the group's and new variables are on its devices."""
    global _latest
    _latest = group
    # Any scope of a strategy, even the default one, would stop a nested one from opening.
    distributed = group.strategy.scope() if group.replicas > 1 else contextlib.nullcontext()
    with running(group), _opened(group), distributed:
        yield


def keep_open(reset_graph: Callable[[], None]) -> None:
    """`clear_session` drops the default graph, which holds the open scope, and the dtype policy."""
    if _open.group is None:
        reset_graph()
    elif _open.group.settings.dtype:
        keras.config.set_dtype_policy(_open.group.settings.dtype)
