"""What tfmulti remembers of a model."""

import dataclasses
import gc
import weakref

import keras

from tfmulti.devices import model_state


@dataclasses.dataclass
class Count:
    value: int = 0


def test_each_model_has_its_own_parts():
    first, second = keras.Sequential(), keras.Sequential()
    model_state.of(first).part(Count).value += 1
    assert model_state.of(first).part(Count) == Count(1)
    assert model_state.of(second).find(Count) is None
    model_state.of(first).put(Count(5))
    assert model_state.of(first).remove(Count) == Count(5)
    assert model_state.of(first).find(Count) is None


def test_a_part_ends_with_its_model():
    model = keras.Sequential()
    part = weakref.ref(model_state.of(model).part(Count))
    del model
    gc.collect()
    assert part() is None
