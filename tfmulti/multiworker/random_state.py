"""Start every worker from the chief's global random state, so that unseeded draws are equal."""

import dataclasses
import random
import secrets

import numpy as np
import tensorflow as tf

from tfmulti.aliases import Original
from tfmulti.compat import datasets, saving
from tfmulti.compat.graph import tracing
from tfmulti.compat.state import variables
from tfmulti.data.maps import draws
from tfmulti.devices import group as groups
from tfmulti.multiworker import peers

# Where NumPy's global generator stands until its first draw, with no seed and with one.
_UNUSED = (623, 624)


@dataclasses.dataclass
class _Shared:
    """What the workers agreed on when their latest scope opened."""

    salt: int | None = None  # of the seeds for `Dataset.shuffle`
    shuffles: int = 0  # that have been given a seed since
    drew_apart: bool = False


_shared = _Shared()


def take_chiefs() -> None:
    """Give this worker the chief's generators of Python, NumPy and Keras, and TensorFlow's seed."""
    kind, keys, place, *gaussian = np.random.get_state()
    generator = saving.global_seeds(create=False)
    own = {
        "python": random.getstate(),
        "numpy": [kind, np.asarray(keys).tolist(), place, *gaussian],
        "keras": generator and generator.state.numpy().tolist(),
        "tensorflow": None if (seed := tracing.global_seed()) is None else int(seed),
        "salt": secrets.randbits(63),
    }
    everyone = peers.program().exchange("the start of a scope", own)
    chiefs = everyone[0]
    if _shared.salt is None and any(theirs["numpy"] != chiefs["numpy"] for theirs in everyone):
        _shared.drew_apart = any(theirs["numpy"][2] not in _UNUSED for theirs in everyone)
    _shared.salt, _shared.shuffles = chiefs["salt"], 0
    if chiefs["tensorflow"] != own["tensorflow"]:
        tf.random.set_seed(chiefs["tensorflow"])
    if chiefs["keras"] not in (None, own["keras"]) and (made := saving.global_seeds(create=True)):
        for copy in variables.copies(made.state):
            copy.assign(chiefs["keras"])
    version, words, gauss = chiefs["python"]
    random.setstate((version, tuple(words), gauss))  # last, since a new generator draws from it
    np.random.set_state(tuple(chiefs["numpy"]))


def drew_apart() -> bool:
    """Whether the workers drew other numbers from NumPy's global generator before any scope."""
    return _shared.drew_apart


def shuffle(
    original: Original[tf.data.Dataset],
    dataset: tf.data.Dataset,
    buffer_size: object,
    seed: object = None,
    *args: object,
    **kwargs: object,
) -> tf.data.Dataset:
    """Around `Dataset.shuffle`, which with no seed at all would take one from the system.

    It follows Python's generator instead, and draws nothing from it. Workers that have their own
    data keep their own orders.
    """
    group = groups.latest()
    is_shared = group and group.workers > 1 and group.settings.worker_data != "own"
    is_unseeded = seed is None and tracing.global_seed() is None
    # In a function, a seed would give every run of it the same order.
    if not (is_shared and is_unseeded and tf.executing_eagerly()):
        return original(dataset, buffer_size, seed, *args, **kwargs)
    _shared.shuffles += 1
    seed = draws.mix(_shared.salt, _shared.shuffles, random.getstate())
    return datasets.as_unseeded(original(dataset, buffer_size, seed, *args, **kwargs))
