"""Notice when a model's training spends its time waiting for input, and say so once."""

import weakref
from collections.abc import Callable

import keras
import tensorflow as tf

from tfmulti.devices import model_state
from tfmulti.devices.group import Group
from tfmulti.input import offloading
from tfmulti.log import logger

# A stretch is judged once it has this many steps and seconds.
_STEPS, _SECONDS = 8, 0.4
_STARVED = 0.5  # of the stretch's time
_SLOW = 0.004  # seconds; a batch that is ready arrives far sooner, even on a busy machine
_SLOW_STEPS = 3  # one stall, such as a shuffle buffer that fills, is not starvation


class Meter:
    """The waits of one model's `fit`, in stretches."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._waits: list[float] = []
        self._seconds = 0.0
        self._warned = False
        self.remedies: Callable[[], str] = _for_python

    def record(self, waited: float, worked: float) -> None:
        """Note the seconds that one batch took to arrive, and then to train on."""
        if self._warned:
            return
        self._waits.append(waited)
        self._seconds += waited + worked
        if len(self._waits) < _STEPS or self._seconds < _SECONDS:
            return
        slow = sorted(wait for wait in self._waits if wait > _SLOW)
        if 0 < len(slow) < _SLOW_STEPS and len(self._waits) < _SLOW_STEPS * _STEPS:
            return  # a loader's workers may deliver in bursts
        if len(slow) >= _SLOW_STEPS and sum(slow[:-1]) > _STARVED * (self._seconds - slow[-1]):
            self._warned = True
            logger.warning(
                "The devices are starved: %s waits for input %.0f%% of the time, so more of them "
                "will not help. %s tfmulti.Monitor() tells more.",
                self._name,
                100 * sum(self._waits) / self._seconds,
                self.remedies(),
            )
        self._waits, self._seconds = [], 0.0


def _for_python() -> str:
    return "For a PyDataset, pass workers=."


def of(group: Group, model: keras.Model, data: object) -> Meter:
    """The meter that a `fit` of `model` on `data` feeds."""
    state = model_state.of(model)
    meter = state.find(Meter) or state.put(Meter(model.name))
    meter.remedies = _for_python
    if isinstance(data, tf.data.Dataset):
        dataset = weakref.ref(data)  # its maps may hold the model
        meter.remedies = lambda: offloading.remedies(group, dataset())
    return meter
