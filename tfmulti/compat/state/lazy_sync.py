"""Let code that runs on one device write only the first copy of a mirrored variable.

The first copy is always right. The others are brought up to date before anything reads them, so a
script's own training loop costs what it costs without tfmulti, and XLA can compile it. A
variable whose other copies may be out of date in this way is said to lag.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterable, Iterator

import tensorflow as tf

from tfmulti.compat.graph import calls


class MayLag:
    """The part of a mirrored variable that knows whether its other copies are up to date."""

    _values: tuple[tf.Variable, ...]
    _distribute_strategy: tf.distribute.Strategy
    lags = False  # while its strategy allows that, only its first copy is written
    is_behind = False
    has_writer = False  # a `tf.function` writes the first copy
    unseen: frozenset[calls.TraceNotes] = frozenset()  # those of them that may run at any time

    @property
    def values(self) -> tuple[tf.Variable, ...]:
        if tf.executing_eagerly():
            catch_up([self])
        return self._values

    def copy_first(self) -> None:
        for copy in self._values[1:]:
            copy.assign(self._values[0], read_value=False)


@dataclasses.dataclass
class _Lag:
    """One strategy's lagging variables, by their ids."""

    is_allowed: bool = False
    variables: weakref.WeakValueDictionary[int, MayLag] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )

    def add(self, variable: MayLag) -> None:
        variable.lags = True
        self.variables[id(variable)] = variable

    def synchronize(self) -> None:
        """Bring all variables up to date. Those that no `tf.function` writes stop lagging."""
        for variable in list(self.variables.values()):
            with tf.init_scope():
                catch_up([variable])
            if not variable.has_writer:
                del self.variables[id(variable)]
                variable.lags = False


def _lag_of(strategy: tf.distribute.Strategy) -> _Lag:
    if not hasattr(strategy, "_tfmulti_lag"):
        strategy._tfmulti_lag = _Lag()
    return strategy._tfmulti_lag  # type: ignore[no-any-return]


def allow(strategy: tf.distribute.Strategy) -> None:
    """Let the variables that `strategy` makes from now on lag."""
    _lag_of(strategy).is_allowed = True


def forbid(strategy: tf.distribute.Strategy) -> None:
    """Undo `allow`, and bring the copies up to date."""
    if is_allowed(strategy):
        _lag_of(strategy).is_allowed = False
        _lag_of(strategy).synchronize()


def is_allowed(strategy: tf.distribute.Strategy) -> bool:
    return hasattr(strategy, "_tfmulti_lag") and _lag_of(strategy).is_allowed


def note_new(variable: MayLag) -> None:
    if is_allowed(variable._distribute_strategy):
        _lag_of(variable._distribute_strategy).add(variable)


def admit(variable: MayLag) -> tuple[tf.Variable, ...]:
    """Let a variable lag in any scope, and return the copy to write.

    Any function that is being traced becomes one of its writers.
    """
    _lag_of(variable._distribute_strategy).add(variable)
    variable.is_behind = True
    variable.has_writer |= not tf.executing_eagerly()
    writers = list(calls.being_traced())
    for notes in writers:
        notes.written[id(variable)] = variable
    variable.unseen |= {*writers[-1:]}
    return variable._values[:1]


@contextlib.contextmanager
def reading_all_copies(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Around `strategy.run`. In a `tf.function` it catches up anew in every call."""
    lag = _lag_of(strategy)
    lag.synchronize()
    for variable in () if tf.executing_eagerly() else lag.variables.values():
        variable.copy_first()
    was_allowed, lag.is_allowed = lag.is_allowed, False
    try:
        yield
    finally:
        lag.is_allowed = was_allowed


def watch(writer: calls.TraceNotes) -> None:
    """Promise to call `fall_behind` whenever this trace has run."""
    for variable in writer.written.values():
        variable.unseen -= {writer}


def catch_up(variables: Iterable[object]) -> None:
    """Make all copies equal to the first, where they may not be."""
    for variable in variables:
        if isinstance(variable, MayLag) and variable.is_behind:
            variable.copy_first()
            variable.is_behind = bool(variable.unseen)


def fall_behind(variables: Iterable[MayLag]) -> None:
    """Note that only the first copies were written."""
    for variable in variables:
        variable.is_behind = True
