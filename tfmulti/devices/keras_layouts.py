"""What `keras.distribution` asks for a variable, and how that lies on a group's devices."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from tfmulti import lifetimes
from tfmulti.aliases import Variable
from tfmulti.compat.state import variables
from tfmulti.devices import shards
from tfmulti.devices.grid import Grid
from tfmulti.devices.shards import Sharding, VariableLayout
from tfmulti.errors import Error

_NOTED = "_tfmulti_layout"


@dataclasses.dataclass(frozen=True)
class LayoutRequest:
    """For each axis of a variable, the name of the mesh's axis that divides it, or None."""

    mesh: keras.distribution.DeviceMesh
    batch: str  # the name of the axis that divides batches
    axes: tuple[str | None, ...] = ()

    def layout(self, path: str, shape: Sequence[int]) -> VariableLayout:
        """The mesh has several devices, and they count in the order of their numbers."""
        names, numbers = list(self.mesh.axis_names), device_numbers(self.mesh)
        ranks = np.argsort(np.argsort(numbers)).reshape(self.mesh.devices.shape)
        grid = Grid.of(ranks, names, self.batch)
        used = [name for name in self.axes if name is not None]
        start = f"The layout {self.axes} cannot be followed for {path}, of shape {tuple(shape)}:"
        if len(self.axes) > len(shape):
            raise Error(f"{start} it has more axes than that weight. Give it {len(shape)}.")
        if len(set(used)) < len(used):
            raise Error(f"{start} it names an axis of the mesh twice. Put None in one place.")
        shardings = []
        for along in (axis for axis in grid.axes if axis.name in used):
            axis = self.axes.index(along.name)
            if shape[axis] % along.size or not shape[axis]:
                raise Error(
                    f"{start} the mesh's axis {along.name!r} has {along.size} devices, which does "
                    f"not divide {shape[axis]}. Put None in its place, or change the mesh's shape."
                )
            shardings.append(Sharding(axis, (shape[axis] // along.size,) * along.size, along))
        return VariableLayout(grid, tuple(shardings))


_inherited: contextvars.ContextVar[LayoutRequest | None] = contextvars.ContextVar(
    "slot", default=None
)


def device_numbers(mesh: keras.distribution.DeviceMesh) -> list[int]:
    """The numbers in the names of its devices, such as "gpu:1"."""
    names = [str(getattr(device, "name", device)) for device in mesh.devices.flat]
    ends = [name.rpartition(":")[2] for name in names]
    if not all(map(str.isdecimal, ends)) or len(set(map(int, ends))) < len(ends):
        raise Error(
            f"A mesh needs different devices, named like 'gpu:0', and this one has {names}. "
            "Take them from keras.distribution.list_devices()."
        )
    return list(map(int, ends))


def note(variable: keras.Variable) -> LayoutRequest | None:
    """Remember what is asked for a new variable, which holds after a distribution's block too."""
    request = _inherited.get() or _asked_now(variable)
    if request:
        vars(variable)[_NOTED] = request
    return request


def pass_on(variable: keras.Variable, stored: tf.Variable) -> None:
    """An optimizer may be given the `tf.Variable` in the place of Keras's."""
    vars(stored)[_NOTED] = vars(variable)[_NOTED]


def of(variable: Variable, devices: int) -> VariableLayout | None:
    """How a variable is to lie on so many devices, if a mesh of that size applies to it."""
    request = _request(variable)
    if request is None or devices == 1 or request.mesh.devices.size != devices:
        return None
    return request.layout(variable.path, variable.shape)


def is_on_mesh(variable: Variable) -> bool:
    """Whether it is sharded on a mesh whose devices do not all share the batch."""
    is_sharded = variables.is_sharded(variable)
    return is_sharded and not variables.storage(variable).shards.layout.grid.is_flat


def like(weight: Variable) -> contextlib.AbstractContextManager[None]:
    """The optimizer's variables that are made in this block lie as `weight` does."""
    return lifetimes.holding(_inherited, _request(weight))


def _request(variable: Variable) -> LayoutRequest | None:
    if not isinstance(variable, keras.Variable):
        return getattr(variable, _NOTED, None)
    return vars(variable).get(_NOTED) or _asked_now(variable)


def _asked_now(variable: keras.Variable) -> LayoutRequest | None:
    distribution, layout = keras.distribution.distribution(), variables.own_layout(variable)
    if variable.synchronization == "on_read" or not (distribution or layout):
        return None
    if layout is None and not shards.is_optimizer_state():
        layout = distribution.get_tensor_layout(variable.path)
    mesh = layout.device_mesh if layout else distribution.device_mesh
    batch = distribution.batch_dim_name if distribution else mesh.axis_names[0]
    if batch not in mesh.axis_names:
        raise Error(
            f"batch_dim_name is {batch!r}, which is none of the mesh's axes: {mesh.axis_names}."
        )
    return LayoutRequest(mesh, batch, tuple(layout.axes) if layout else ())
