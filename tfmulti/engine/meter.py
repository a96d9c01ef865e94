"""How many rows a model's training was fed, and how long it waited for them."""

import dataclasses
import weakref

import keras


@dataclasses.dataclass
class Meter:
    """Running totals over the life of a model."""

    batches: int = 0
    rows: int = 0
    waited: float = 0.0  # seconds
    wanted: bool = False  # on one device, feed every batch through the meter even at a cost


_meters: weakref.WeakKeyDictionary[keras.Model, Meter] = weakref.WeakKeyDictionary()


def of(model: keras.Model) -> Meter:
    """The meter that `fit` feeds for `model`."""
    return _meters.setdefault(model, Meter())
