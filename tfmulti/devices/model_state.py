"""What tfmulti knows of each model. It is kept outside the model, and ends when the model does.

A module declares a small class for what it must remember, and asks for the model's instance:
`model_state.of(model).part(Meter)`. A part that refers to its model keeps that model alive, so
it must hold a weak reference or be removed.
"""

import weakref
from typing import TypeVar, cast

import keras

Part = TypeVar("Part")


class ModelState:
    """One model's parts, at most one of each class."""

    def __init__(self) -> None:
        self._parts: dict[type[object], object] = {}

    def find(self, kind: type[Part]) -> Part | None:
        """The part of this class, if there is one."""
        return cast(Part | None, self._parts.get(kind))

    def part(self, kind: type[Part]) -> Part:
        """The part of this class, which is made with no arguments on first use."""
        found = self.find(kind)
        return self.put(kind()) if found is None else found

    def put(self, part: Part) -> Part:
        """Keep `part` in place of any other of its class, and return it."""
        self._parts[type(part)] = part
        return part

    def remove(self, kind: type[Part]) -> Part | None:
        """Drop the part of this class, and return it if there was one."""
        return cast(Part | None, self._parts.pop(kind, None))


_states: weakref.WeakKeyDictionary[keras.Model, ModelState] = weakref.WeakKeyDictionary()


def of(model: keras.Model) -> ModelState:
    """The state of `model`, which starts empty."""
    state = _states.get(model)
    return _states.setdefault(model, ModelState()) if state is None else state
