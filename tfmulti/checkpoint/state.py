"""What a backup holds beyond Keras's weights: the HDF5 group "tfmulti", which Keras ignores.

| Format | Adds |
|---|---|
| 1 | The epoch, the random streams and the callbacks' counters |
| 2 | The step, the place in the data, and the metrics and logs of an unfinished epoch |
| 3 | The value of every variable, the `fit` that wrote it, and the iterator's checkpoint |
| 4 | The number and the seeds of the dataset's maps that run in the step |
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence

import h5py
import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfmulti.aliases import Nest
from tfmulti.checkpoint.fits import Fit
from tfmulti.compat import iterators
from tfmulti.compat import saving as compat
from tfmulti.compat.state import variables
from tfmulti.devices import mirroring
from tfmulti.devices.group import Group
from tfmulti.errors import Error
from tfmulti.input import epochs
from tfmulti.input.dataset_passes import Bookmark
from tfmulti.input.position import Position

FORMAT = 4

Array = NDArray[np.generic]
Callbacks = Mapping[str, keras.callbacks.Callback]

_KEY = "tfmulti"
_COUNTERS = {
    "best": float,
    compat.SWAPPED: bool,
    **dict.fromkeys(("best_epoch", "cooldown_counter", "wait", *compat.BATCH_COUNTERS), int),
}


class DamagedError(Error):
    """A backup that cannot be read."""


def refusal(path: str, cause: str, kind: type[Error] = Error) -> Error:
    return kind(
        f"The backup {path} {cause}. It is left as it is. To start afresh, delete it or give "
        "BackupAndRestore another folder."
    )


@dataclasses.dataclass(frozen=True)
class Origin:
    """Who wrote a backup."""

    fit: Fit
    earlier: Sequence[Fit]  # those that had finished with the same folder
    layers: Sequence[str]  # of the fit's model


@dataclasses.dataclass(frozen=True)
class Running:
    """What every step changes and no weights file has."""

    seeds: Sequence[Sequence[int]] = ()
    global_seed: Sequence[int] | None = None
    metrics: Sequence[Array] = ()
    map_seeds: Sequence[Sequence[int]] = ()

    @staticmethod
    def of(model: keras.Model) -> "Running":
        shared = compat.global_seeds(create=False)
        return Running(
            [generator.state.numpy().tolist() for generator in compat.seed_generators(model)],
            shared and shared.state.numpy().tolist(),
            [variable.numpy() for variable in model.metrics_variables],
            [variable.numpy().tolist() for variable in _map_seeds(model)],
        )

    def set_seeds(self, group: Group, model: keras.Model) -> None:
        streams = list(zip(compat.seed_generators(model), self.seeds, strict=False))
        if self.global_seed and (shared := compat.global_seeds(create=True)):
            mirroring.move_variables(group, [shared.state])
            streams.append((shared, self.global_seed))
        states = [(generator.state, seed) for generator, seed in streams]
        if self.fits_maps(model):
            states += zip(_map_seeds(model), self.map_seeds, strict=True)
        for state, seed in states:
            for copy in variables.copies(state):
                copy.assign(seed)

    def fits_maps(self, model: keras.Model) -> bool:
        return [seed.shape[0] for seed in _map_seeds(model)] == list(map(len, self.map_seeds))

    def fits_metrics(self, model: keras.Model) -> bool:
        shapes = [tuple(variable.shape) for variable in model.metrics_variables]
        return shapes == [np.shape(value) for value in self.metrics]

    def set_metrics(self, model: keras.Model) -> None:
        for variable, value in zip(model.metrics_variables, self.metrics, strict=True):
            variable.assign(value)


def _map_seeds(model: keras.Model) -> list[tf.Variable]:
    data = epochs.of_training(model)
    return data.seeds if data else []


@dataclasses.dataclass(frozen=True)
class State:
    """Where a run was."""

    epoch: int  # the first that is not finished
    data: Position
    running: Running = Running()
    logs: Mapping[str, Nest] = dataclasses.field(default_factory=dict)  # of the last step
    ended: bool = False  # no epoch is left, though a callback may have stopped it early
    bookmark: Bookmark | None = None
    trained: Sequence[Sequence[int] | None] = ()  # the weights of each optimizer
    has_values: bool = False  # of every variable, and not only what Keras saves


def write(path: str, state: State, origin: Origin, callbacks: Callbacks) -> None:
    """Add the group to a weights file."""
    with h5py.File(path, "r+") as file:
        into, counters = file.require_group(_KEY), {}
        for name, callback in callbacks.items():
            values = {key: getattr(callback, key, None) for key in _COUNTERS}
            counters[name] = {k: _COUNTERS[k](v) for k, v in values.items() if v is not None}
            _put(into, name, getattr(callback, "best_weights", None) or ())
        _put(into, "metrics", state.running.metrics if state.data.step else ())
        logs = {name: np.asarray(value) for name, value in state.logs.items()}
        logs = {name: value for name, value in logs.items() if value.dtype.kind in "biuf"}
        _put(into, "logs", list(logs.values()))
        bookmark = state.bookmark
        files = bookmark.saved.files if bookmark else ()
        _put(into, "iterator", [np.frombuffer(content, np.uint8) for content in files])
        into["state"] = json.dumps(
            {
                "format": FORMAT,
                "epoch": state.epoch,
                "ended": state.ended,
                "data": dataclasses.asdict(state.data),
                "seeds": state.running.seeds,
                "global_seed": state.running.global_seed,
                "map_seeds": state.running.map_seeds,
                "counters": counters,
                "logs": list(logs),
                "origin": dataclasses.asdict(origin),
                "trained": state.trained,
                "iterator": bookmark and [bookmark.pipeline, bookmark.saved.unused],
            }
        )


def origin(path: str, name: str) -> Origin | None:
    """Who wrote the backup `name`, of which `path` is a local copy. None if it does not say."""
    with reading(name), h5py.File(path, "r") as file:
        if _KEY not in file:
            return None
        stored = json.loads(file[_KEY]["state"][()])
        if stored["format"] > FORMAT:
            raise Error(
                f"The backup {name} has format {stored['format']}, and this tfmulti reads up to "
                f"{FORMAT}. Upgrade tfmulti to resume it, or give BackupAndRestore another folder."
            )
        if not (found := stored.get("origin")):
            return None
        earlier = [Fit(**fit) for fit in found["earlier"]]
        return Origin(Fit(**found["fit"]), earlier, found["layers"])


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Around code that reads the file `name`, and does nothing else."""
    try:
        yield
    except (OSError, KeyError, ValueError) as error:
        if getattr(error, "errno", None):  # the system's, such as a missing permission
            raise
        raise refusal(name, f"is truncated or damaged ({error})", DamagedError) from error


def read(path: str, callbacks: Callbacks) -> State | None:
    """The state in a weights file, unless plain Keras wrote it. Sets the callbacks' counters."""
    with h5py.File(path, "r") as file:
        if _KEY not in file:
            return None
        source = file[_KEY]
        stored = json.loads(source["state"][()])
        bookmark = None
        if stored.get("iterator"):
            pipeline, unused = stored["iterator"]
            files = [content.tobytes() for content in _get(source, "iterator")]
            bookmark = Bookmark(pipeline, iterators.Saved(files, unused))
        for name, callback in callbacks.items():
            vars(callback).update(stored["counters"].get(name, {}))
            if name in source:
                callback.best_weights = _get(source, name)
        logs = zip(stored.get("logs", ()), _get(source, "logs"), strict=True)
        metrics = _get(source, "metrics")
        return State(
            stored["epoch"],
            Position(**(stored["data"] or {"finished": stored["epoch"]})),
            Running(stored["seeds"], stored["global_seed"], metrics, stored.get("map_seeds", ())),
            {name: value if np.ndim(value) else float(value) for name, value in logs},
            stored.get("ended", False),
            bookmark,
            stored.get("trained", ()),
            has_values="variables" in source,
        )


def _put(into: h5py.Group, name: str, arrays: Sequence[Array]) -> None:
    for number, array in enumerate(arrays):
        into[f"{name}/{number}"] = array


def _get(source: h5py.Group, name: str) -> list[Array]:
    return [source[f"{name}/{number}"][()] for number in range(len(source.get(name, ())))]
