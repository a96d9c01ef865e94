"""One forward pass, with each layer on its device."""

import collections
from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf

from tfmulti.aliases import Gradient, Nest, NestFunction
from tfmulti.compat import stages as compat
from tfmulti.compat.graph import stage_ops
from tfmulti.compat.keras_models import get_mask, set_mask
from tfmulti.model_parallel import placement

# By the id of a layer, the device of each of its calls.
Devices = Mapping[int, Sequence[str]]


def is_dense(x: object) -> bool:
    return isinstance(x, tf.Tensor)


def with_mask(x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    if mask is not None:
        set_mask(x, mask)
    return x


def batch_norms(operation: keras.Operation) -> list[keras.layers.BatchNormalization]:
    """The layers in `operation` that normalize by the statistics of the batch when they train."""
    return [
        layer
        for layer in compat.layers_in(operation)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    ]


class Route:
    """Visits the layer calls of one pass.

    `real`, if given, is a boolean tensor that is false when the examples are only a stand-in for an
    empty micro-batch, and must leave no trace.
    """

    def __init__(self, devices: Devices, real: tf.Tensor | None = None) -> None:
        self._devices = devices
        self._real = real
        self._calls: collections.Counter[int] = collections.Counter()
        self._made_on: dict[int, tuple[tf.Tensor, str]] = {}
        self._sent: dict[tuple[int, int], tf.Tensor] = {}
        self.legs: list[str] = []  # the device of each
        self.ends: dict[int, list[tf.Tensor]] = {}  # what each leg computed last
        self.first_leg: dict[int, int] = {}  # by the id of a weight

    def __call__(
        self,
        operation: keras.Operation,
        call: NestFunction,
        args: compat.Args,
        kwargs: compat.Kwargs,
    ) -> Nest:
        device = self._devices[id(operation)][self._calls[id(operation)]]
        self._calls[id(operation)] += 1
        if self.legs[-1:] != [device]:
            self.legs.append(device)
        number = len(self.legs) - 1
        for weight in getattr(operation, "weights", ()):
            self.first_leg.setdefault(id(weight), number)

        with placement.leg(number, device):
            args, kwargs = keras.tree.map_structure(self._receive, (args, kwargs))
            statistics = self._statistics(operation, kwargs)
            before = [tf.identity(variable.value) for variable in statistics]
            outputs = call(*args, **kwargs)
            for variable, old in zip(statistics, before, strict=True):
                variable.assign(tf.where(self._real, variable.value, old))

        made = [x for x in keras.tree.flatten(outputs) if is_dense(x)]
        for x in made:
            self._made_on.setdefault(id(x), (x, device))
        self.ends[number] = made
        return outputs

    def _statistics(
        self, operation: keras.Operation, kwargs: compat.Kwargs
    ) -> list[keras.Variable]:
        if self._real is None or not (kwargs.get("training") or compat.training()):
            return []
        return [v for layer in batch_norms(operation) for v in layer.non_trainable_weights]

    def _receive(self, x: tf.Tensor) -> tf.Tensor:
        """Copy `x` here once, if another device made it, and send its gradient back there."""
        _, source = self._made_on.get(id(x), (None, self.legs[-1]))
        if source == self.legs[-1] or compat.logits_of(x) is not None:  # a copy would lose them
            return x
        key = (id(x), len(self.legs))
        if key not in self._sent:
            with stage_ops.unrecorded():
                copy = tf.identity(x)

            def send_back(gradient: Gradient) -> list[Gradient]:
                with tf.device(source):
                    return [tf.nest.map_structure(tf.identity, gradient, expand_composites=True)]

            stage_ops.record([copy], [x], send_back)
            self._sent[key] = with_mask(copy, get_mask(x))
        return self._sent[key]
