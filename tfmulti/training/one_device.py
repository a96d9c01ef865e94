"""A `tfmulti.step` where there is only one device, or no scope."""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from tfmulti.aliases import Function, Nest, Tensor
from tfmulti.input import batches
from tfmulti.training.retracing import Specs, Traces


class OnOneDevice:
    """It is traced for the same batches as on several devices, with Python values by value."""

    def __init__(self, function: Callable[[Nest], Nest], compiled: bool) -> None:
        self._function, self._compiled = function, compiled
        self._traces: dict[tuple[object, ...], Traces[Function]] = {}

    @property
    def functions(self) -> list[Function]:
        return [function for known in self._traces.values() for function in known]

    def __call__(self, element: Nest, transform: batches.Transform | None = None) -> Nest:
        form = batches.Form(element, _is_tensor)
        tensors = [t if tf.is_tensor(t) else tf.convert_to_tensor(t) for t in form.tensors(element)]
        kind = (form.key, transform, *((type(t), t.dtype, t.shape.rank) for t in tensors))
        if kind not in self._traces:
            trace = functools.partial(self._trace, form, transform)
            self._traces[kind] = Traces(trace, lambda function, _: function)
        specs = [tf.type_spec_from_value(tensor) for tensor in tensors]
        return self._traces[kind].of(specs, [False] * len(specs))(*tensors)

    def _trace(
        self, form: batches.Form, transform: batches.Transform | None, specs: Specs
    ) -> Function:
        def whole(*tensors: Tensor) -> Nest:
            element = transform(form.fill(tensors)) if transform else form.fill(tensors)
            mapped = batches.Form(element, _is_tensor)

            def step(*tensors: Tensor) -> Nest:
                return self._function(mapped.fill(tensors))

            run = tf.function(step, autograph=False, jit_compile=True) if self._compiled else step
            return run(*mapped.tensors(element))

        return tf.function(whole, autograph=False).get_concrete_function(*specs)


def _is_tensor(leaf: object) -> bool:
    is_array = tf.is_tensor(leaf) or hasattr(leaf, "__array__")
    return is_array and not isinstance(leaf, tf.Variable | keras.Variable)
