"""The group of devices that a scope uses, which scopes are open, and which one owns a model."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator

import keras
import tensorflow as tf

from tfmulti.compat import keras_models
from tfmulti.compat.strategy import no_strategy
from tfmulti.config.settings import Settings
from tfmulti.devices import model_state

HOST = "/device:CPU:0"


@dataclasses.dataclass(frozen=True)
class Group:
    """The devices that a scope's models run on, and the settings that they run with."""

    strategy: tf.distribute.Strategy
    devices: tuple[str, ...]  # this worker's, in replica order
    settings: Settings
    own_memory: bool = False  # there are several devices apart from the host: GPUs, or a rehearsal
    all_reduce: str = "one_device"  # or "nccl" or "ring"
    pinned: bool = False  # there is one device, and TensorFlow would not pick it by itself
    workers: int = 1
    worker: int = 0
    uuids: tuple[str, ...] = ()  # of the GPUs behind the devices, where NVML knows them
    same_draws: bool = False  # `tf.random` ops draw for the whole batch, as on one device

    @property
    def replicas(self) -> int:
        """The number of devices over all workers."""
        return len(self.devices) * self.workers

    @property
    def has_gpus(self) -> bool:
        return "GPU" in self.devices[0]

    def jit_compile(self, asked: bool | str = "auto", *, eager: bool = False) -> bool | str:
        """Whether a model here uses XLA, given what `compile` was asked. Keras resolves "auto"."""
        if self.settings.xla != "auto" and not eager:
            return self.settings.xla
        # Keras would go by the machine's GPUs, and on CPUs XLA is slower.
        return False if asked == "auto" and not self.has_gpus else asked

    def fixed_loss_scale(self, model: keras.Model) -> float | None:
        """The number that the `loss_scale` setting gives, if the model computes in float16."""
        scale = self.settings.loss_scale
        return None if scale == "dynamic" or model.dtype_policy.name != "mixed_float16" else scale


def is_on(value: tf.Tensor | tf.Variable, device: str) -> bool:
    """Whether `value` lies on this device of its worker."""
    has, wants = (tf.DeviceSpec.from_string(name) for name in (value.device, device))
    return (has.device_type, has.device_index) == (wants.device_type, wants.device_index)


class _ThreadScope(threading.local):
    """The innermost `with` block of each thread."""

    group: Group | None = None
    is_set = False  # a block is open, or `outside_scope` has suspended it


@dataclasses.dataclass
class _Scopes:
    """What the process knows of its scopes. Like TensorFlow's devices, it lasts until the end."""

    thread: _ThreadScope = dataclasses.field(default_factory=_ThreadScope)
    default: Group | None = None  # the group of `init`
    latest: Group | None = None  # the group of the block that was opened last
    strategies: dict[Hashable, tf.distribute.Strategy] = dataclasses.field(default_factory=dict)
    by_strategy: dict[tf.distribute.Strategy, Group] = dataclasses.field(default_factory=dict)


_scopes = _Scopes()


@dataclasses.dataclass(frozen=True)
class _Owner:
    """The part of a model's state that names its group. None leaves the model to Keras."""

    group: Group | None


def current() -> Group | None:
    """The group of the innermost scope that is open on this thread, or else that of `init`."""
    return _scopes.default if is_default_current() else _scopes.thread.group


def latest() -> Group | None:
    """The group of the open scope, or else that of `init`, or else the one opened last."""
    return _scopes.thread.group or _scopes.default or _scopes.latest


def default() -> Group | None:
    """The group of `init`."""
    return _scopes.default


def set_default(group: Group | None) -> None:
    _scopes.default = group


def is_default_current() -> bool:
    """Whether `init` applies here: in no block, and in no scope of the user's own strategy."""
    if _scopes.default is None or _scopes.thread.is_set:
        return False
    return not tf.distribute.has_strategy()


def cached_strategy(
    key: Hashable, build: Callable[[], tf.distribute.Strategy]
) -> tf.distribute.Strategy:
    """The strategy that an earlier scope built under `key`, or else a new one."""
    if key not in _scopes.strategies:
        _scopes.strategies[key] = build()
    return _scopes.strategies[key]


def register(group: Group) -> Group:
    """Note that `group` is the last to use its strategy."""
    _scopes.by_strategy[group.strategy] = group
    return group


def of_strategy(strategy: tf.distribute.Strategy | None) -> Group | None:
    """The group that last used `strategy`, if tfmulti built that strategy."""
    return _scopes.by_strategy.get(strategy)


def owner(model: keras.Model) -> Group | None:
    """The group whose devices run `model`."""
    found = model_state.of(model).find(_Owner)
    return found.group if found else None


def is_assigned(model: keras.Model) -> bool:
    """Whether `model` was given to a group, or kept from all of them on purpose."""
    return model_state.of(model).find(_Owner) is not None


def assign(model: keras.Model, group: Group | None) -> None:
    """Give `model` to `group`, or with None leave it to Keras."""
    if owner(model) != group:
        forget_functions(model)
    model_state.of(model).put(_Owner(group))


def forget_functions(model: keras.Model) -> None:
    """Make Keras build the model's train, test and predict functions again."""
    vars(model).update(train_function=None, test_function=None, predict_function=None)


@contextlib.contextmanager
def _opened(group: Group | None) -> Iterator[None]:
    thread = _scopes.thread
    before = thread.group, thread.is_set
    thread.group, thread.is_set = group, True
    try:
        yield
    finally:
        thread.group, thread.is_set = before


@contextlib.contextmanager
def outside_scope() -> Iterator[None]:
    """Run the block as if no scope were open. Only a scope's dtype policy stays in force."""
    group = _scopes.thread.group
    pinned = group is not None and group.pinned
    with _opened(None), no_strategy(), tf.device(None) if pinned else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def running(group: Group) -> Iterator[None]:
    """The context that a group's `fit` runs in, which is the same inside and after its scope."""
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
    """Open the strategy's group too, when a script calls `strategy.scope()` itself."""
    group, outer = of_strategy(strategy), _scopes.thread.group
    if group is None or (outer and outer.strategy is strategy):
        yield
        return
    with _policy(group), _opened(group):
        yield


@contextlib.contextmanager
def entered(group: Group) -> Iterator[None]:
    """Open a scope: new models are the group's and new variables are on its devices."""
    _scopes.latest = group
    # Any scope of a strategy, even the default one, would stop a nested one from opening.
    distributed = group.strategy.scope() if group.replicas > 1 else contextlib.nullcontext()
    with running(group), _opened(group), distributed:
        yield


def keep_open(reset_graph: Callable[[], None]) -> None:
    """Stop `clear_session` from dropping the open scope and its dtype policy with the graph."""
    group = _scopes.thread.group
    if group is None:
        reset_graph()
    elif group.settings.dtype:
        keras.config.set_dtype_policy(group.settings.dtype)
    keep_default_dtype()


def keep_default_dtype() -> None:
    """Give `init`'s dtype policy to a new thread, and back to one after `clear_session`."""
    group = _scopes.default
    if group and group.settings.dtype and not keras_models.has_dtype_policy():
        keras.config.set_dtype_policy(group.settings.dtype)
