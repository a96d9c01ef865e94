"""Make `keras.distribution` work on TensorFlow, where Keras leaves it without effect."""

import keras

from tfmulti.aliases import Original, T
from tfmulti.compat.patching import patches
from tfmulti.devices import group as groups
from tfmulti.devices import keras_layouts
from tfmulti.devices.group import Group
from tfmulti.errors import Error
from tfmulti.runtime import strategy
from tfmulti.training import sharding


def install() -> None:
    """Give Keras's TensorFlow back end the functions that its JAX back end has."""
    patches.install({"distribution_lib.list_devices": _list_devices})
    patches.replace("distribution_lib.get_device_count", _count_devices)
    patches.replace("distribution_lib.initialize", _initialize)
    patches.replace("distribution_lib.distribute_tensor", _distribute_tensor)
    # Keras would cut the data for each process, and tfmulti divides it among the workers itself.
    patches.replace("distribution_lib.num_processes", lambda: 1)
    patches.replace("distribution_lib.process_id", lambda: 0)


def for_mesh(group: Group, mesh: keras.distribution.DeviceMesh | None = None) -> Group:
    """The part of a group that the mesh names, by default that of Keras's distribution."""
    distribution = keras.distribution.distribution()
    mesh = mesh or (distribution and distribution.device_mesh)
    numbers = sorted(keras_layouts.device_numbers(mesh)) if mesh else []
    if not numbers or len(numbers) == group.replicas:
        return group
    if numbers[-1] >= group.replicas or group.workers > 1:
        raise Error(
            f"The mesh has the devices {', '.join(map(str, mesh.devices.flat))}, and tfmulti runs "
            f"on {', '.join(_names(group))}. Make the mesh from "
            "keras.distribution.list_devices(), after the scope has opened."
        )
    narrowed = strategy.narrowed(group, tuple(group.devices[number] for number in numbers))
    sharding.connect(narrowed)
    return narrowed


def _list_devices(original: Original[list[str]], device_type: str | None = None) -> list[str]:
    """The scope's devices, of all workers."""
    usual = original(device_type)  # under `tfmulti launch`, this calls `init`
    group = groups.latest()
    names = _names(group) if group else []
    return names if names and names[0].startswith((device_type or "").lower()) else usual


def _names(group: Group) -> list[str]:
    return [f"{'gpu' if group.has_gpus else 'cpu'}:{number}" for number in range(group.replicas)]


def _count_devices(device_type: str | None = None) -> int:
    return len(keras.distribution.list_devices(device_type))


def _initialize(addresses: str | None, processes: int | None, process: int | None) -> None:
    """The workers have met when the scope opened."""
    keras.distribution.list_devices()
    group = groups.latest()
    workers = group.workers if group else 1
    if processes not in (None, workers):
        raise Error(
            f"keras.distribution.initialize was told of {processes} processes, and this job has "
            f"{workers}. Start it with: tfmulti launch --workers={processes} script.py"
        )


def _distribute_tensor(tensor: T, layout: keras.distribution.TensorLayout) -> T:
    """An activation's layout follows from those of the weights and the batch."""
    return tensor
