"""Notice when a model's training spends its time waiting for input, and say so once."""

import keras

from tfmulti.devices import model_state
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
                "will not help. For tf.data, give `map` num_parallel_calls=tf.data.AUTOTUNE, add "
                ".prefetch(), or try tfmulti.offload(dataset). For a PyDataset, pass "
                "workers=. tfmulti.Monitor() tells more.",
                self._name,
                100 * sum(self._waits) / self._seconds,
            )
        self._waits, self._seconds = [], 0.0


def of(model: keras.Model) -> Meter:
    """The meter that `fit` feeds for `model`."""
    state = model_state.of(model)
    return state.find(Meter) or state.put(Meter(model.name))
