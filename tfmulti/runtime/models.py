"""Hand a model's `compile`, `fit`, `evaluate` and `predict` to the scope that it belongs to."""

import contextlib
import contextvars
import dataclasses
import inspect
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from tfmulti import lifetimes
from tfmulti.aliases import Original, T
from tfmulti.checkpoint import preemption
from tfmulti.compat import keras_models
from tfmulti.compat.state import variables
from tfmulti.compat.strategy import no_strategy
from tfmulti.devices import group as groups
from tfmulti.devices import mirroring, model_state
from tfmulti.devices.group import Group
from tfmulti.input import validation
from tfmulti.input.epochs import Epochs
from tfmulti.log import logger
from tfmulti.model_parallel.split import is_split
from tfmulti.multiworker import agreement, peers
from tfmulti.runtime import callbacks, distribution
from tfmulti.training import generation, out_of_memory, trainer

# The model whose loop is running, since Keras does not tell its epoch iterator.
_looping: contextvars.ContextVar[keras.Model | None] = contextvars.ContextVar("loop", default=None)


@dataclasses.dataclass(frozen=True)
class _InPlace:
    """The part of a model's state that says when its variables were last checked."""

    generation: int  # what `variables.generation()` was then


def new_model(original: Original[None], model: keras.Model) -> None:
    """A model made inside a scope, or after `init`, belongs to it."""
    original(model)
    generation.attach(model)
    group = groups.current()
    if group and groups.is_default_current():
        groups.assign(model, distribution.for_mesh(group))
    elif group and tf.distribute.get_strategy() is group.strategy:
        groups.assign(model, distribution.for_mesh(group))
        keras_models.forget_strategy(model)


def compile_model(
    original: Original[None], model: keras.Model, *args: object, **kwargs: object
) -> None:
    """Compile as on one GPU, wherever the call and the optimizer were made."""
    group = _owner(model)
    if group is None:
        with _left_to_keras(model):
            original(model, *args, **kwargs)
        return
    call = inspect.signature(original).bind(model, *args, **kwargs)
    if scale := group.fixed_loss_scale(model):
        call.arguments["auto_scale_loss"] = False
    asked, eager = call.arguments.get("jit_compile", "auto"), call.arguments.get("run_eagerly")
    call.arguments["jit_compile"] = group.jit_compile(asked, eager=bool(eager))
    with groups.running(group):
        original(*call.args, **call.kwargs)
        if scale and model.optimizer is not None:
            model.optimizer.loss_scale_factor = scale
        # A subclass's `compile` may make its metrics after this call.
        mirroring.move_model(group, model, metrics=False)


def loop(original: Original[T], model: keras.Model, *args: object, **kwargs: object) -> T:
    """Run one of Keras's loops in the context of the model's scope."""
    group = _owner(model)

    def needs() -> out_of_memory.Needs:
        given = inspect.signature(original).bind(model, *args, **kwargs).arguments
        return out_of_memory.of_model(model, original.__name__, given)

    with contextlib.ExitStack() as stack:
        stack.enter_context(peers.call(group, original.__name__))
        stack.enter_context(out_of_memory.explained(group, f"in {original.__name__}", needs))
        stack.enter_context(lifetimes.holding(_looping, model))
        stack.enter_context(groups.running(group) if group else _left_to_keras(model))
        if group:
            _ensure_in_place(group, model, original.__name__)
            agreement.begin(group, model, original.__name__)
            for given in (*args, *kwargs.values()):
                if isinstance(given, keras.callbacks.CallbackList):  # it may predate the scope
                    callbacks.extend(given)
        return original(model, *args, **kwargs)


def _ensure_in_place(group: Group, model: keras.Model, method: str) -> None:
    """Move any misplaced variable. That is slower than a step, so `*_on_batch` does it once."""
    kind, _, rest = method.partition("_")
    is_traced = rest == "on_batch" and getattr(model, f"{kind}_function") is not None
    state = model_state.of(model)
    if not is_traced or state.find(_InPlace) != _InPlace(variables.generation()):
        mirroring.move_model(group, model)
        state.put(_InPlace(variables.generation()))


def fit(original: Original[T], model: keras.Model, *args: object, **kwargs: object) -> T:
    """`loop`, with a watch for signals and an early look at the validation data."""
    if not _owner(model):
        _warn_if_stray(model)
        return loop(original, model, *args, **kwargs)
    given = inspect.signature(original).bind(model, *args, **kwargs).arguments
    with validation.fitting(given), preemption.fitting(model, int(given.get("initial_epoch", 0))):
        return loop(original, model, *args, **kwargs)


def _warn_if_stray(model: keras.Model) -> None:
    """Once, for a model that will leave a scope's other devices idle."""
    group = groups.latest()
    is_stray = not groups.is_assigned(model) and keras_models.own_strategy(model) is None
    if group and group.replicas > 1 and is_stray:
        groups.assign(model, None)
        logger.warning(
            "%s was built outside tfmulti.scope(), so it trains on one device of %d. Build or "
            "load it inside the block, or call tfmulti.mirror(model).",
            model.name,
            group.replicas,
        )


def make_function(kind: str) -> Callable[..., object]:
    """The hook for `make_train_function` and its two siblings."""
    name = f"{kind}_function"

    def make(original: Original[T], model: keras.Model, force: bool = False) -> T | None:
        group = groups.owner(model)
        if group is None or (getattr(model, name) is not None and not force):
            return original(model, force)
        if group.replicas > 1:
            vars(model)[name] = trainer.Mirrored(group, model, kind)
        else:
            original(model, force)
            vars(model)[name] = trainer.Alone(model, kind, getattr(model, name))
        return None

    return make


def epoch_iterator(
    original: Original[T],
    distribute_strategy: tf.distribute.Strategy | None = None,
    **arguments: object,
) -> T | Epochs:
    """Feed the running loop from our pipeline, if its model is ours."""
    model = _looping.get()
    group = None if model is None else groups.owner(model)
    if group:
        return Epochs(group, model, **arguments)
    # Keras makes tensors of whole arrays, which would take the memory of a split model's first GPU.
    with tf.device(groups.HOST) if is_split(model) else contextlib.nullcontext():
        return original(distribute_strategy=distribute_strategy, **arguments)


def strategy_of(model: keras.Model) -> tf.distribute.Strategy | None:
    """What `model.distribute_strategy` shows for a model of ours."""
    group = groups.owner(model)
    return group.strategy if group else None


def auto_jit(original: Original[bool], model: keras.Model) -> bool:
    """Whether Keras would use XLA for this model on one GPU."""
    group = groups.owner(model)
    if group and not group.jit_compile():
        return False
    with no_strategy() if group else contextlib.nullcontext():
        return original(model)


def _owner(model: keras.Model) -> Group | None:
    """The model's group. A model that is built later from a scope's layers gets that scope's."""
    if not groups.is_assigned(model):
        inner = (groups.owner(m) for m in keras_models.layers(model) if isinstance(m, keras.Model))
        mirrored = (groups.of_strategy(variables.strategy_of(v)) for v in model.weights)
        if group := next(filter(None, (*inner, *mirrored)), None):
            mirroring.move_layer(group, model)
    return groups.owner(model)


@contextlib.contextmanager
def _left_to_keras(model: keras.Model) -> Iterator[None]:
    """A model from outside stays on one device, even with an optimizer made in the block."""
    with groups.outside_scope() if groups.current() else contextlib.nullcontext():
        for optimizer in mirroring.optimizers_of(model):
            if groups.of_strategy(variables.noted_strategy(optimizer)):
                variables.bind(optimizer, tf.distribute.get_strategy())
                for variable in filter(variables.strategy_of, optimizer.variables):
                    variables.replace(variable, tf.Variable)
        yield
