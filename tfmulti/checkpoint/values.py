"""The value of each variable in a backup, as training left it.

Keras saves what serving needs: it merges LoRA adapters, and leaves out what it does not track.
Where its array is the variable's value all the same, the backup links to it and has no second copy.
"""

import collections
from collections.abc import Iterable, Mapping

import h5py
import numpy as np
import tensorflow as tf

from tfmulti.aliases import Array
from tfmulti.checkpoint import inventory
from tfmulti.checkpoint.inventory import Held

_GROUP = "tfmulti/variables"


def write(path: str, values: Iterable[tuple[str, Array]]) -> int:
    """Add the values to a weights file. Returns their checksum."""
    total = 0
    with h5py.File(path, "r+") as file:
        by_keras = collections.defaultdict(list)
        for array in arrays(file).values():
            if array.dtype != object:
                first = np.asarray(array[()] if not array.size else array[(0,) * array.ndim])
                by_keras[array.shape, array.dtype.str, first.tobytes()].append(array)
        into = file.require_group(_GROUP)
        for name, value in values:
            total = inventory.checksum([value], total)
            if value.dtype == object:  # HDF5's strings end at a zero byte
                text = tf.io.serialize_tensor(tf.constant(value, tf.string)).numpy()
                into[name] = np.frombuffer(text, np.uint8)
                continue
            alike = by_keras[value.shape, value.dtype.str, value.reshape(-1)[:1].tobytes()]
            same = next((a for a in alike if np.array_equal(_bytes(a[()]), _bytes(value))), None)
            opaque = value.view(f"V{value.itemsize}") if value.dtype.kind == "V" else value
            into[name] = opaque if same is None else same
    return total


def shapes(path: str) -> dict[str, tuple[int, ...]]:
    """The shape of each stored value, by the name of its variable."""
    with h5py.File(path, "r") as file:
        return {
            f"{name}/{key}": array.shape
            for name, group in file[_GROUP].items()
            for key, array in group.items()
        }


def mismatch(stored: Mapping[str, tuple[int, ...]], named: Mapping[str, Held]) -> str | None:
    """The name of the first variable that only one side has, or has with another shape."""
    for name in sorted(stored.keys() | named.keys(), reverse=True):
        if name not in stored or name not in named:
            return name
        variable = named[name]
        if variable.dtype != tf.string and not variable.shape.is_compatible_with(stored[name]):
            return name
    return None


def load(path: str, named: Mapping[str, Held]) -> None:
    with h5py.File(path, "r") as file:
        for name, variable in named.items():
            value = np.asarray(file[_GROUP][name][()])
            if variable.dtype == tf.string:
                value = tf.io.parse_tensor(value.tobytes(), tf.string).numpy()
            elif value.dtype.kind == "V":  # such as bfloat16
                value = value.view(variable.dtype.as_numpy_dtype)
            variable.assign(value)


def arrays(file: h5py.File) -> dict[str, h5py.Dataset]:
    """The arrays that Keras wrote, by their paths."""
    found = {}

    def note(name: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset) and not name.startswith("tfmulti/"):
            found[name] = item

    file.visititems(note)
    return found


def _bytes(value: Array) -> Array:
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8)
