"""Take stock of this machine's GPUs, as any process here would find them."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from tfmulti.hardware import cuda, numbering, nvml
from tfmulti.hardware.gpus import Gpu, Inventory

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


def read_gpus() -> tuple[tuple[Gpu, ...], tuple[str, ...]]:
    """NVML's GPUs, and a warning if it is installed but broken."""
    try:
        return nvml.read(), ()
    except nvml.NvmlError as error:
        return (), (f"{error} Type `tfmulti doctor` for the cause.",)


def in_cuda_order(gpus: Sequence[Gpu], exact: bool) -> list[Gpu]:
    """`exact` asks the driver where the GPUs differ, which can take a second."""
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    mixed = len({numbering.model(gpu) for gpu in gpus if gpu.uuid}) > 1
    known = cuda.default_order() if exact and mixed and not by_bus else ()
    return numbering.cuda_order(gpus, by_bus, known)


def has_numbers(mask: str | None) -> bool:
    return bool(re.search(r"(^|,)\s*\+?[0-9]", mask or ""))


def survey(*, exact_ordinals: bool = False) -> Inventory:
    """The GPUs inside CUDA_VISIBLE_DEVICES and their readings, without their claims."""
    gpus, warnings = read_gpus()
    found = inventory(gpus, exact_ordinals=exact_ordinals)
    return replace(found, warnings=(*warnings, *found.warnings))


def inventory(gpus: Sequence[Gpu], *, exact_ordinals: bool = False) -> Inventory:
    """What `survey` gives, for GPUs that have already been read from NVML."""
    mask = os.environ.get(VISIBLE_DEVICES)
    ordered = in_cuda_order(gpus, exact=exact_ordinals or has_numbers(mask))
    found = numbering.inventory(gpus, ordered, mask)
    nameless = "the driver gives no UUID for it"
    listed = [
        gpu if gpu.uuid or gpu.unusable else replace(gpu, unusable=nameless) for gpu in found.gpus
    ]
    return replace(found, gpus=tuple(listed))
