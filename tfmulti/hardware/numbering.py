"""How CUDA's numbers map to NVML's GPUs. Pure functions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tfmulti.hardware.gpus import Gpu, Inventory


def cuda_order(gpus: Sequence[Gpu], by_bus: bool, known: Sequence[str] = ()) -> list[Gpu]:
    """The GPUs as CUDA counts them with no mask: fastest first, unless told to go by bus.

    `known` is the driver's own answer. Without it, newer and larger GPUs are taken to be faster.
    """
    reachable = [gpu for gpu in gpus if gpu.uuid or not gpu.unusable]
    if by_bus:
        return reachable
    if known:
        rank = {uuid: place for place, uuid in enumerate(known)}
        return sorted(reachable, key=lambda gpu: rank.get(gpu.uuid[4:], len(rank)))
    speed: dict[str, tuple[tuple[int, int], int]] = {}
    for gpu in reachable:
        speed.setdefault(model(gpu), (gpu.capability or (0, 0), gpu.memory_total or 0))
    return sorted(reachable, key=lambda gpu: speed[model(gpu)], reverse=True)


def model(gpu: Gpu) -> str:
    return gpu.name.partition(" MIG ")[0]


def with_uuid(gpus: Sequence[Gpu], start: str) -> list[Gpu]:
    """The GPUs whose UUID starts so. A MIG GPU's own UUID stands for its first instance."""
    found: dict[str, Gpu] = {}
    for gpu in gpus:
        for uuid in (gpu.uuid, gpu.parent):
            if uuid.lower().startswith(start.lower()):
                found.setdefault(uuid, gpu)
    return list(found.values())


def only_visible(ordered: Sequence[Gpu], mask: str | None) -> tuple[list[Gpu], str]:
    """The GPUs that CUDA_VISIBLE_DEVICES lets through, in its order, and what is wrong with it."""
    if mask is None:
        return list(ordered), ""
    whole = [
        gpu for i, gpu in enumerate(ordered) if i == 0 or gpu.index != ordered[i - 1].index
    ]  # the instances of a MIG GPU share one number
    gpus: list[Gpu] = []
    for entry in map(str.strip, mask.split(",")):
        matches: Sequence[Gpu] = ()
        if digits := re.match(r"\+?[0-9]{1,9}", entry):  # CUDA ignores what follows the digits
            matches = whole[int(digits[0]) :][:1]
        elif entry.startswith(("GPU-", "MIG-")):
            matches = with_uuid(ordered, entry)
            if not matches and entry.startswith("MIG-"):
                matches = _unlisted_instance(ordered, entry)
        if len(matches) != 1:
            deliberate = entry in ("", "-1", "NoDevFiles")  # the last is Slurm's way to say none
            return gpus, "" if deliberate else f"CUDA stops reading it at {entry!r}"
        if matches[0] in gpus:
            return [], f"it repeats {entry}, so CUDA hides every GPU"
        gpus.append(matches[0])
    return gpus, ""


def _unlisted_instance(gpus: Sequence[Gpu], entry: str) -> list[Gpu]:
    """A MIG instance that NVML does not list by this name, such as `MIG-GPU-<uuid>/1/0`."""
    parents = with_uuid(gpus, entry.removeprefix("MIG-").partition("/")[0])
    index, name = (parents[0].index, model(parents[0])) if parents else (0, "GPU")
    return [Gpu(index, entry, f"{name} MIG instance", monitored=False)]


def inventory(gpus: Sequence[Gpu], ordered: Sequence[Gpu], mask: str | None) -> Inventory:
    """The GPUs inside the mask, numbered as users type them and as CUDA will."""
    inside, fault = only_visible(ordered, mask)
    warnings = (f"CUDA_VISIBLE_DEVICES is {mask!r}, and {fault}.",) if fault and gpus else ()
    return numbered(gpus, inside if gpus else [], mask, warnings)


def numbered(
    gpus: Sequence[Gpu], inside: Sequence[Gpu], mask: str | None, warnings: tuple[str, ...]
) -> Inventory:
    if mask is None:
        listed = [
            replace(gpu, ordinal=inside.index(gpu) if gpu in inside else None) for gpu in gpus
        ]
        return Inventory(tuple(listed), warnings=warnings)
    listed = [replace(gpu, number=place, ordinal=place) for place, gpu in enumerate(inside)]
    hidden = tuple(gpu for gpu in gpus if gpu not in inside)
    return Inventory(tuple(listed), mask, hidden, warnings=warnings)


def by_name(guess: Sequence[Gpu], names: Mapping[int, str], gpus: Sequence[Gpu]) -> list[Gpu]:
    """Correct a guess at CUDA's list by the model names that TensorFlow gives for its numbers.

    GPUs of one model are equally fast, so they keep their order on the bus.
    """
    if all(names.get(place, gpu.name) == gpu.name for place, gpu in enumerate(guess)):
        return list(guess)
    spare = [*guess, *(gpu for gpu in gpus if gpu not in guess)]
    named: dict[int, Gpu] = {}
    for place, name in sorted(names.items()):
        gpu = next((gpu for gpu in spare if gpu.name == name), None)
        if gpu is None:
            return list(guess)
        spare.remove(gpu)
        named[place] = gpu
    return [named.get(place) or spare.pop(0) for place in range(len(guess))]
