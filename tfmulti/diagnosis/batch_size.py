"""`tfmulti.find_batch_size`: try real steps to find the largest batch that fits in memory."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator

import keras
import psutil
import tensorflow as tf

from tfmulti.aliases import Data, Nest
from tfmulti.compat import keras_models
from tfmulti.config.values import whole_number
from tfmulti.devices import group as groups
from tfmulti.devices import mirroring
from tfmulti.errors import Error, RequestError
from tfmulti.hardware import limits
from tfmulti.input import batches, samples
from tfmulti.log import logger
from tfmulti.model_parallel import state
from tfmulti.training import out_of_memory


def find_batch_size(model: keras.Model, data: Data, *, limit: int = 65536) -> int:
    """The largest global batch, up to `limit`, on which a training step fits in memory.

    It runs real steps, and then puts weights, optimizer state, metrics and seeds back.

    Args:
        model: A compiled model.
        data: `(x, y)`, `(x, y, sample_weight)`, or a batched dataset or generator as for `fit`.
            The examples of its first batch are repeated to make larger ones.
        limit: The largest batch size to try.

    Example:
        >>> import keras, numpy as np, tfmulti
        >>> x, y = np.ones((8, 4)), np.ones((8, 1))
        >>> with tfmulti.scope():
        ...     model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        ...     model.compile("sgd", "mse")
        >>> batch_size = tfmulti.find_batch_size(model, (x, y), limit=4)
    """
    if not isinstance(model, keras.Model) or not model.compiled:
        raise RequestError(
            "find_batch_size takes a compiled Keras model. Call model.compile first."
        )
    group = groups.owner(model)
    if group and group.workers > 1:
        raise RequestError(
            "find_batch_size runs on one machine. Run it there without `tfmulti launch`, and "
            "multiply the result by the number of workers."
        )
    unit = group.replicas if group else 1
    most = whole_number("limit", limit, least=unit) // unit
    sample = batches.of(samples.first(data))
    host = _HostMemory()

    def element(examples: int) -> Nest:
        return keras.utils.unpack_x_y_sample_weight(sample.form.fill(sample.head(examples)))

    def fits(each: int) -> bool:
        if not host.has_room(each):
            return False
        try:
            with host.watching(each):
                model.train_on_batch(*element(each * unit))
        except (tf.errors.OpError, MemoryError) as error:
            if out_of_memory.is_too_large(error):
                return False
            raise
        return True

    with _without_collectives(model):
        if not model.built and type(model).call is not keras.Model.call:
            model.predict_on_batch(element(unit)[0])  # so that there are weights to put back
        with _restoring(model):
            found = largest(fits, most)
    if not found:
        raise Error(
            f"{model.name} runs out of memory with one example on each device. Try "
            'tfmulti.scope(shard="weights"), or dtype="fp16".'
        )
    if found == most:
        logger.info("Every batch up to limit=%d fits. Raise limit to look further.", limit)
    return found * unit


def largest(fits: Callable[[int], bool], most: int) -> int:
    """Double until one fails, then halve the gap. 0 if nothing fits."""
    good, bad = 0, most + 1
    while bad - good > 1:
        size = min(max(2 * good, 1), most) if bad > most else (good + bad) // 2
        good, bad = (size, bad) if fits(size) else (good, size)
    return good


class _HostMemory:
    """A full GPU raises an error, but a full host kills the process. So stop well short."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._start = self._process.memory_info().rss
        self._budget = limits.spare_memory() / 2
        self._size, self._taken = 0, 0

    def has_room(self, size: int) -> bool:
        return size * self._taken <= self._size * self._budget

    @contextlib.contextmanager
    def watching(self, size: int) -> Iterator[None]:
        done, peak = threading.Event(), self._start

        def watch() -> None:
            nonlocal peak
            while not done.wait(0.005):
                peak = max(peak, self._process.memory_info().rss)

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
        if not self._size:  # the first step also took what does not grow with the batch
            self._start = peak = self._process.memory_info().rss
            self._budget = limits.spare_memory() / 2
        self._size, self._taken = size, peak - self._start


@contextlib.contextmanager
def _without_collectives(model: keras.Model) -> Iterator[None]:
    """A device that fails inside a collective can abort all collectives for good."""
    group = groups.owner(model)
    if group and group.all_reduce != "one_device" and group.workers == 1:
        groups.assign(model, dataclasses.replace(group, all_reduce="one_device"))
    try:
        yield
    finally:
        if group:
            mirroring.move_layer(group, model)


@contextlib.contextmanager
def _restoring(model: keras.Model) -> Iterator[None]:
    """Put the model's state back afterwards. A copy stands in for an unbuilt optimizer."""
    fresh = [optimizer for optimizer in mirroring.optimizers_of(model) if not optimizer.built]
    spared = {k: v for k, v in vars(model).items() if any(v is unbuilt for unbuilt in fresh)}
    held = [*model.variables, *model.metrics_variables]
    held += [v for optimizer in mirroring.optimizers_of(model) for v in optimizer.variables]
    for layer in keras_models.layers(model):
        held += [value for value in vars(layer).values() if isinstance(value, tf.Variable)]
    values = [variable.numpy() for variable in held]
    twins = {
        id(optimizer): type(optimizer).from_config(optimizer.get_config()) for optimizer in fresh
    }
    try:
        vars(model).update({name: twins[id(optimizer)] for name, optimizer in spared.items()})
        if plan := getattr(model, "split_plan", None):
            state.place_compiled(model, [stage.device for stage in plan.stages])
        groups.forget_functions(model)
        yield
    finally:
        vars(model).update(spared)
        groups.forget_functions(model)
        with groups.outside_scope():
            model.reset_metrics()
            for variable, value in zip(held, values, strict=True):
                variable.assign(value)
