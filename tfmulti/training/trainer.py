"""The functions that Keras's loops call for a model that belongs to a scope."""

import functools
import itertools
from collections.abc import Callable, Iterable

import keras
import tensorflow as tf

from tfmulti.aliases import Nest, Original, Tensor
from tfmulti.compat import keras_models, saving
from tfmulti.compat.epochs import PassIterator
from tfmulti.compat.patching.hooks import is_library
from tfmulti.devices import group as groups
from tfmulti.devices import mirroring, slices
from tfmulti.devices.group import Group
from tfmulti.input import batches, distribution
from tfmulti.input.batches import Batch
from tfmulti.multiworker import agreement
from tfmulti.training.hooks import optimizers
from tfmulti.training.program import Program


class Mirrored:
    """A model's train, test or predict function on several devices."""

    def __init__(
        self, group: Group, model: keras.Model, kind: str, program: Callable[..., Program] = Program
    ) -> None:
        step = getattr(model, f"{kind}_step")
        if kind == "train" and is_library(step) and model.built and not model.optimizer.built:
            optimizers.build(group, model.optimizer, model.trainable_weights)
        compiled = bool(group.jit_compile(model.jit_compile))
        self._group = group
        self._model = model
        self._kind = kind
        self.program = program(
            group,
            step,
            f"The {kind}_step of {model.name}",
            eager=model.run_eagerly,
            compiled=compiled and keras_models.supports_xla(model),
        )

    def __call__(self, data: PassIterator) -> Nest:
        if self._kind != "predict":
            return [self._run(batch) for batch in _execution(self._model, data)][-1]
        results = [self._run(batch) for batch in data]
        return results[0] if len(results) == 1 else tf.nest.map_structure(_concatenated, *results)

    def _run(self, batch: "Batch | distribution.Turns | Nest") -> Nest:
        if not isinstance(batch, Batch | distribution.Turns):  # from one of the `*_on_batch` calls
            share = (
                distribution.of_predict_call if self._kind == "predict" else distribution.of_call
            )
            batch = share(self._group, batches.of(batch))
        return self.program(batch) if isinstance(batch, Batch) else batch.answer(self.program)


class Alone:
    """Keras's own function on one device, after any on-device map."""

    def __init__(
        self, model: keras.Model, kind: str, function: Callable[[Iterable[Nest]], Nest]
    ) -> None:
        self._model = model
        self._kind = kind
        self._function = function
        self._traced = functools.lru_cache(4)(self._trace)

    def __call__(self, data: PassIterator) -> Nest:
        if isinstance(data, tf.data.Iterator):
            return self._function(data)
        if self._kind == "predict":
            return self._function([self._element(batch) for batch in data])
        return self._function(map(self._element, _execution(self._model, data)))

    def _element(self, batch: "Batch | Nest") -> Nest:
        if not isinstance(batch, Batch):
            return batch
        element = batch.form.fill(batch.parts[0])
        return self._traced(batch.transform)(element, 0) if batch.transform else element

    def _trace(self, transform: batches.Transform) -> batches.Transform:
        if self._model.run_eagerly:
            return transform
        traced: batches.Transform = tf.function(transform, autograph=False, reduce_retracing=True)
        return traced


def epoch_end(
    original: Original[None],
    callbacks: keras.callbacks.CallbackList,
    *args: object,
    **kwargs: object,
) -> None:
    """Some GPU kernels are not deterministic, so the copies can drift apart by rounding."""
    model = saving.model_of(callbacks)
    group = groups.owner(model) if model else None
    if model and group and group.prefetch:
        mirroring.equalize(mirroring.state_of(model))
        agreement.begin(group, model, "the end of an epoch")
    original(callbacks, *args, **kwargs)


def _execution(model: keras.Model, iterator: PassIterator) -> PassIterator:
    """The batches of one call. Raises StopIteration, as Keras expects, if there are none."""
    first = next(iterator)
    return itertools.chain([first], itertools.islice(iterator, model.steps_per_execution - 1))


def _concatenated(*results: Tensor) -> Tensor:
    return slices.concat(results) if results[0].shape.rank else tf.stack(results)
