"""The functions that Keras's loops call for a model that belongs to a scope."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable

import keras
import tensorflow as tf

from tfmulti.aliases import Function, Nest, Tensor
from tfmulti.compat import keras_models, saving
from tfmulti.compat.epochs import PassIterator
from tfmulti.compat.patching.hooks import is_library
from tfmulti.devices import slices
from tfmulti.devices.group import Group
from tfmulti.input import batches, distribution
from tfmulti.input.batches import Batch
from tfmulti.training import trace
from tfmulti.training.hooks import optimizers
from tfmulti.training.program import Program


class LoopFunction:
    """A function of Keras's loops that can tell which variables and tables it uses."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._eagerly_used: list[tf.Tensor] | None = None

    def __call__(self, data: PassIterator) -> Nest:
        raise NotImplementedError

    def prepare(self, batch: "Batch | Nest") -> None:
        """Trace the step for such a batch or spec, which makes the variables that a step would."""
        raise NotImplementedError

    @property
    def is_eager(self) -> bool:
        return keras_models.is_eager(self._model)

    def watch(self) -> None:
        """An eager step has no trace, so from now on note what its first call uses."""
        self._eagerly_used = []

    def handles(self) -> list[tf.Tensor]:
        """The resource handles, in the order of their first use. Some may come several times."""
        return self._eagerly_used or [
            t for function in self.traces() for t in trace.handles(function)
        ]

    def traces(self) -> list[Function]:
        raise NotImplementedError

    def _watched(self) -> contextlib.AbstractContextManager[None]:
        if self._eagerly_used is None or self._eagerly_used or not self.is_eager:
            return contextlib.nullcontext()
        return saving.noting_handles(self._eagerly_used)


class Mirrored(LoopFunction):
    """A model's train, test or predict function on several devices."""

    def __init__(self, group: Group, model: keras.Model, kind: str) -> None:
        step = getattr(model, f"{kind}_step")
        if kind == "train" and is_library(step) and model.built and not model.optimizer.built:
            optimizers.build(group, model.optimizer, model.trainable_weights)
        compiled = bool(group.jit_compile(model.jit_compile))
        super().__init__(model)
        self._group = group
        self._kind = kind
        self.program = Program(
            group,
            step,
            f"The {kind}_step of {model.name}",
            eager=model.run_eagerly,
            compiled=compiled and keras_models.supports_xla(model),
        )

    def __call__(self, data: PassIterator) -> Nest:
        if self._kind != "predict":
            with self._watched():
                return [self._run(batch) for batch in _execution(self._model, data)][-1]
        results = [self._run(batch) for batch in data]
        return results[0] if len(results) == 1 else tf.nest.map_structure(_concatenated, *results)

    def prepare(self, batch: "Batch | Nest") -> None:
        self.program.summary(batch)

    def traces(self) -> list[Function]:
        return self.program.functions

    def _run(self, batch: "Batch | distribution.Turns | Nest") -> Nest:
        if not isinstance(batch, Batch | distribution.Turns):  # from one of the `*_on_batch` calls
            share = (
                distribution.of_predict_call if self._kind == "predict" else distribution.of_call
            )
            batch = share(self._group, batches.of(batch))
        return self.program(batch) if isinstance(batch, Batch) else batch.answer(self.program)


class Alone(LoopFunction):
    """Keras's own function on one device, after any on-device map."""

    def __init__(
        self, model: keras.Model, kind: str, function: Callable[[Iterable[Nest]], Nest]
    ) -> None:
        super().__init__(model)
        self._kind = kind
        self._function = function
        self._prepared: list[Function] = []
        self._traced = functools.lru_cache(4)(self._trace)

    def __call__(self, data: PassIterator) -> Nest:
        if isinstance(data, tf.data.Iterator):
            return self._function(data)
        if self._kind == "predict":
            return self._function([self._element(batch) for batch in data])
        with self._watched():
            return self._function(map(self._element, _execution(self._model, data)))

    def prepare(self, batch: "Batch | Nest") -> None:
        transform = batch.transform if isinstance(batch, Batch) else None
        element = batch.form.fill(batch.parts[0]) if isinstance(batch, Batch) else batch
        step = self._model.train_step
        if transform:
            element = self._traced(transform)(element)
        self._prepared = [tf.function(step).get_concrete_function(element)]

    def traces(self) -> list[Function]:
        return self._prepared or saving.step_traces(self._function)

    def _element(self, batch: "Batch | Nest") -> Nest:
        if not isinstance(batch, Batch):
            return batch
        element = batch.form.fill(batch.parts[0])
        return self._traced(batch.transform)(element) if batch.transform else element

    def _trace(self, transform: batches.Transform) -> batches.Transform:
        if self._model.run_eagerly:
            return transform
        traced: batches.Transform = tf.function(transform, autograph=False, reduce_retracing=True)
        return traced


def _execution(model: keras.Model, iterator: PassIterator) -> PassIterator:
    """The batches of one call. Raises StopIteration, as Keras expects, if there are none."""
    first = next(iterator)
    return itertools.chain([first], itertools.islice(iterator, model.steps_per_execution - 1))


def _concatenated(*results: Tensor) -> Tensor:
    return slices.concat(results) if results[0].shape.rank else tf.stack(results)
