"""Keep a split model split: its state in place, and the scope set aside for its methods."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from tfmulti.compat import keras_models
from tfmulti.compat import stages as compat
from tfmulti.compat.state import variables
from tfmulti.devices import group as groups
from tfmulti.devices import model_state
from tfmulti.errors import RequestError
from tfmulti.log import logger
from tfmulti.model_parallel import state

_STEPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
_COPIES = ("save", "save_weights", "load_weights", "get_weights", "set_weights")


@dataclasses.dataclass(frozen=True)
class _Spread:
    """The part of a split model's state that names the group whose devices it lies on."""

    group: groups.Group


def group_of(model: keras.Model) -> groups.Group | None:
    found = model_state.of(model).find(_Spread)
    return found.group if found else None


class Keeper:
    """Holds `model` to `homes`, the device of each of its `calls`."""

    def __init__(
        self,
        model: keras.Model,
        group: groups.Group,
        calls: Sequence[compat.LayerCall],
        homes: Sequence[str],
    ) -> None:
        self._model = model
        self._group = group
        self._calls = calls
        self._homes = homes
        self._spans_devices = len(set(homes)) > 1
        self._replacements = -1

    def take_over(self) -> None:
        """Wrap the methods on the instance. Its class, which a saved file names, stays its own."""
        on_host = functools.partial(self._on, groups.HOST)
        methods = {name: self._within(name, self._stepping) for name in _STEPS}
        methods |= {name: self._within(name, on_host) for name in _COPIES}
        methods |= {"compile": self._compile, "export": self._within("export", self._exporting)}
        if isinstance(self._model, keras.Sequential):
            methods |= {"add": _refuse_change, "pop": _refuse_change}
        vars(self._model).update(methods)
        model_state.of(self._model).put(_Spread(self._group))
        self._place()
        self._choose_xla(asked=self._group.settings.xla is True)

    def _place(self) -> None:
        before = variables.generation()
        state.place_layers(self._model, self._calls, self._homes)
        state.place_compiled(self._model, self._homes)
        for layer in keras_models.layers(self._model):
            if isinstance(layer, keras.Model):
                groups.assign(layer, None)
                keras_models.forget_strategy(layer)
                if before != variables.generation() or self._replacements < 0:
                    groups.forget_functions(layer)
        self._replacements = variables.generation()

    def _choose_xla(self, asked: bool) -> None:
        model = self._model
        if not self._spans_devices:
            given = model.jit_compile if asked else "auto"
            if (chosen := self._group.jit_compile(given, eager=model.run_eagerly)) != "auto":
                model.jit_compile = chosen
            return
        model.jit_compile = False
        if asked:
            logger.warning(
                "XLA cannot compile a step that spans devices, so %s runs without it.", model.name
            )

    def _compile(self, *args: object, **kwargs: object) -> None:
        model, scale = self._model, self._group.fixed_loss_scale(self._model)
        fixed = scale and "auto_scale_loss" in inspect.signature(type(model).compile).parameters
        if fixed:
            kwargs["auto_scale_loss"] = False
        with self._on(self._homes[0]):
            type(model).compile(model, *args, **kwargs)
            if fixed and model.optimizer is not None:
                model.optimizer.loss_scale_factor = scale
            self._place()
        self._choose_xla(asked=kwargs.get("jit_compile") is True)

    def _within(
        self, name: str, surroundings: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> Callable[..., object]:
        model = self._model

        @functools.wraps(getattr(type(model), name).__get__(model))
        def method(*args: object, **kwargs: object) -> object:
            with surroundings():
                return getattr(type(model), name)(model, *args, **kwargs)

        return method

    @contextlib.contextmanager
    def _on(self, device: str) -> Iterator[None]:
        with groups.running(self._group), tf.device(device):
            yield

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        with self._on(self._homes[0]):
            # A mirrored model that shares these layers takes their weights along when it runs.
            if self._replacements != variables.generation() or groups.owner(self._model):
                self._place()
            if self._spans_devices and self._model.jit_compile:  # set by hand since `compile`
                self._choose_xla(asked=True)
            yield

    @contextlib.contextmanager
    def _exporting(self) -> Iterator[None]:
        # A SavedModel would keep the devices of its ops, so it is traced as an unsplit model.
        with self._on(groups.HOST), compat.visiting(compat.pass_on):
            yield


def _refuse_change(*args: object, **kwargs: object) -> None:
    raise RequestError("A split model's layers are fixed. Add or remove them before split_model.")
