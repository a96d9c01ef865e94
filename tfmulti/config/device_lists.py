"""Read a list of devices as people type it. Whether the GPUs exist is decided in `hardware/`."""

import itertools
import numbers
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

MAX_ENTRIES = 1024
FORMS = 'GPU numbers such as "0,2" or "1-3", a UUID or its start, "all" or "cpu"'


@dataclass(frozen=True)
class Span:
    """GPUs `first` to `last`, both included. One GPU has the two equal."""

    first: int
    last: int

    def __str__(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"


@dataclass(frozen=True)
class Physical:
    """A `tf.config.PhysicalDevice`, whose number is CUDA's and need not be `nvidia-smi`'s."""

    ordinal: int

    def __str__(self) -> str:
        return f"/physical_device:GPU:{self.ordinal}"


Entry = Span | Physical | str  # a string is a UUID or its start
Devices = Literal["all", "cpu"] | tuple[Entry, ...]

_GPU = r"(?:/?(?:device:)?(?:gpu|cuda):?)?([0-9]{1,100})"
_SPAN = re.compile(rf"{_GPU}(?:-{_GPU})?")
_PHYSICAL = re.compile(r"/physical_device:gpu:([0-9]{1,100})")
_CPU = re.compile(r"/?(?:(?:physical_)?device:)?cpu(?::([0-9]+))?")
_UUID = re.compile(r"(?:gpu|mig)-[0-9a-z][0-9a-z/-]*")
_BARE_UUID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}[0-9a-f-]*|(?=.*[a-f])[0-9a-f]{4,8}")


def words(text: str) -> list[str]:
    """The items of a typed list, without its commas, spaces, brackets and quotes."""
    text = unicodedata.normalize("NFKC", text)  # full-width digits and punctuation
    text = re.sub(r"\s*[\u2010-\u2015\u2212]\s*|\s+-\s+|(?<=[0-9])-\s+", "-", text)
    text = re.sub(r"\s*:\s*", ":", text)
    return re.findall(r"""[^\s,;\u3001\[\](){}'"\u2018\u2019\u201c\u201d]+""", text)


def parse(value: object) -> Devices:
    """Raises ValueError with the cause and what to type."""
    if isinstance(value, numbers.Number):
        raise ValueError(
            f"a bare number reads as a count. Pass num_gpus={value} for that many GPUs, "
            f'or devices="{value}" for the GPU with that number'
        )
    items = _items(value)
    if not items and isinstance(value, str) and value.strip() != "[]":
        raise ValueError(f"{value!r} names no GPU. Type {FORMS}")
    cpus = [match for item in items if (match := _CPU.fullmatch(item))]
    if cpus and len(cpus) == len(items):
        if len(cpus) > 1 or int(cpus[0][1] or 0):
            raise ValueError(
                'logical CPUs are not named one by one. Pass devices="cpu" '
                f"and virtual_devices={len(cpus)}"
            )
        return "cpu"
    if items == ["all"]:
        return "all"
    # `tf.config.list_physical_devices()` lists the host's CPU beside the GPUs.
    items = [item for item in items if item != "/physical_device:cpu:0"]
    return tuple(_entry(item) for item in items)


def _items(value: object) -> list[str]:
    if isinstance(value, str):
        return words(value.lower())
    if isinstance(value, range) and value.step == 1 and value.stop > value.start + 1 > 0:
        return [f"{value.start}-{value.stop - 1}"]
    if hasattr(value, "device_type") and hasattr(value, "name"):
        name = str(value.name).lower()
        if value.device_type != "CPU" and not _PHYSICAL.fullmatch(name):
            raise ValueError(
                f"{value.name} is no physical GPU. "
                'Pass GPUs from tf.config.list_physical_devices("GPU"), or their numbers'
            )
        return [name]
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return [str(value)]
    if isinstance(value, Iterable) and not isinstance(value, bytes | dict):
        parts = list(itertools.islice(value, MAX_ENTRIES + 1))
        if len(parts) > MAX_ENTRIES:
            raise ValueError(f"it has more than {MAX_ENTRIES} entries. Type {FORMS}")
        return [item for part in parts for item in _items(part)]
    raise ValueError(f"{value!r} names no GPU. Type {FORMS}")


def _entry(item: str) -> Entry:
    if match := _PHYSICAL.fullmatch(item):
        return Physical(int(match[1]))
    if _UUID.fullmatch(item):
        return item[:3].upper() + item[3:]
    if _BARE_UUID.fullmatch(item):
        return f"GPU-{item}"
    if match := _SPAN.fullmatch(item):
        return Span(int(match[1]), int(match[2] or match[1]))
    if item == "-1":
        raise ValueError('-1 names no GPU. Type "all" for every GPU, or "cpu" for none')
    if item == "all" or _CPU.fullmatch(item):
        raise ValueError(f'"{item}" cannot be listed with other devices. Type {FORMS}')
    raise ValueError(f"{item!r} names no GPU. Type {FORMS}")


def show(devices: Devices) -> str:
    """The list as a user could type it."""
    return devices if isinstance(devices, str) else ",".join(map(str, devices)) or "[]"
