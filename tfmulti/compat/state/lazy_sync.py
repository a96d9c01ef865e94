"""Let code that runs on one device write only the first copy of a mirrored variable.

The first copy is always right. The others are brought up to date before anything reads them, so a
script's own training loop costs what it costs without tfmulti, and XLA can compile it. A
variable whose other copies may be out of date in this way is said to lag.
"""

import weakref
from collections.abc import Callable, Iterable

import tensorflow as tf

from tfmulti.aliases import Nest
from tfmulti.compat.graph import calls
from tfmulti.compat.patching.hooks import find
from tfmulti.compat.state.mirrored import MirroredVariable

_is_saving: Callable[[], bool] = find("tensorflow.python.saved_model.save_context:in_save_context")


class _Lag:
    """One strategy's lagging variables."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.is_allowed = False
        self._variables: weakref.WeakValueDictionary[int, _Lagging] = weakref.WeakValueDictionary()
        extended = strategy.extended
        self._create, extended._create_variable = extended._create_variable, self._new_variable
        self._run, extended.call_for_each_replica = extended.call_for_each_replica, self._replicas

    def add(self, variable: tf.Variable) -> None:
        variable.__class__ = _Lagging
        self._variables[id(variable)] = variable

    def synchronize(self) -> None:
        """Bring all variables up to date, and make ordinary ones of those that can be."""
        for variable in list(self._variables.values()):
            with tf.init_scope():
                catch_up([variable])
            if not variable.has_writer:
                del self._variables[id(variable)]
                variable.__class__ = MirroredVariable

    def _new_variable(self, *args: object, **kwargs: object) -> tf.Variable:
        variable = self._create(*args, **kwargs)
        if self.is_allowed and type(variable) is MirroredVariable:
            self.add(variable)
        return variable

    def _replicas(self, *args: object, **kwargs: object) -> Nest:
        """`strategy.run` reads every copy, and in a `tf.function` does so unseen from now on."""
        self.synchronize()
        for variable in () if tf.executing_eagerly() else self._variables.values():
            variable.copy_first()
        was_allowed, self.is_allowed = self.is_allowed, False
        try:
            return self._run(*args, **kwargs)
        finally:
            self.is_allowed = was_allowed


class _Lagging(MirroredVariable):
    is_behind = False
    has_writer = False  # a `tf.function` writes the first copy
    unseen: frozenset[calls.Notes] = frozenset()  # those of them that may run at any time

    def _written(self) -> tuple[tf.Variable, ...]:
        is_traced = not tf.executing_eagerly()
        if not is_allowed(self._distribute_strategy) or (is_traced and _is_saving()):
            return super()._written()
        return self.first_alone()

    def first_alone(self) -> tuple[tf.Variable, ...]:
        """The copy to write. Any function that is being traced becomes a writer."""
        self.is_behind = True
        self.has_writer |= not tf.executing_eagerly()
        writers = list(calls.being_traced())
        for notes in writers:
            notes.written[id(self)] = self
        self.unseen |= {*writers[-1:]}
        return self._values[:1]

    @property
    def values(self) -> tuple[tf.Variable, ...]:
        if tf.executing_eagerly():
            catch_up([self])
        return self._values

    def copy_first(self) -> None:
        for copy in self._values[1:]:
            copy.assign(self._values[0], read_value=False)


def allow(strategy: tf.distribute.Strategy) -> None:
    """Let the variables that `strategy` makes from now on lag."""
    _lag_of(strategy).is_allowed = True


def admit(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    """Let a variable that a `tf.function` writes lag in any scope. Returns the copy to write."""
    _lag_of(variable._distribute_strategy).add(variable)
    return tuple(variable.first_alone())


def watch(writer: calls.Notes) -> None:
    """Promise to call `fall_behind` whenever this trace has run."""
    for variable in writer.written.values():
        variable.unseen -= {writer}


def _lag_of(strategy: tf.distribute.Strategy) -> _Lag:
    if not hasattr(strategy, "_tfmulti_lag"):
        strategy._tfmulti_lag = _Lag(strategy)
    return strategy._tfmulti_lag  # type: ignore[no-any-return]


def forbid(strategy: tf.distribute.Strategy) -> None:
    """Undo `allow`, and bring the copies up to date."""
    if is_allowed(strategy):
        strategy._tfmulti_lag.is_allowed = False
        strategy._tfmulti_lag.synchronize()


def is_allowed(strategy: tf.distribute.Strategy) -> bool:
    return hasattr(strategy, "_tfmulti_lag") and bool(strategy._tfmulti_lag.is_allowed)


def catch_up(variables: Iterable[tf.Variable]) -> None:
    """Make all copies equal to the first, where they may not be."""
    for variable in variables:
        if type(variable) is _Lagging and variable.is_behind:
            variable.copy_first()
            variable.is_behind = bool(variable.unseen)


def fall_behind(variables: Iterable[tf.Variable]) -> None:
    """Note that only the first copies were written."""
    for variable in variables:
        if type(variable) is _Lagging:
            variable.is_behind = True
