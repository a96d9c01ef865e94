"""Ask the CUDA driver how it numbers the GPUs. This creates no context and takes no memory.

It imports nothing of tfmulti, since it also runs as a script.
"""

import ctypes
import functools
import os
import subprocess
import sys
from typing import NamedTuple


class Device(NamedTuple):
    uuid: str  # without the "GPU-" or "MIG-" that NVML puts first
    active: bool  # this process has a context on it


def devices() -> tuple[Device, ...]:
    """The GPUs of this process in CUDA's order; none where there is no driver.

    CUDA reads CUDA_VISIBLE_DEVICES once in a process, so this is the list that TensorFlow has.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        get_uuid = driver.cuDeviceGetUuid_v2  # the second version tells MIG instances apart
    except (OSError, AttributeError):
        return ()
    total, handle, flags, active = ctypes.c_int(), ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(total)):
        return ()
    found = []
    for ordinal in range(total.value):
        raw = ctypes.create_string_buffer(16)
        if (
            driver.cuDeviceGet(ctypes.byref(handle), ordinal)
            or get_uuid(raw, handle)
            or driver.cuDevicePrimaryCtxGetState(handle, ctypes.byref(flags), ctypes.byref(active))
        ):
            return ()
        h = raw.raw.hex()
        found.append(Device(f"{h[:8]}-{h[8:12]}-{h[12:16]}-{h[16:20]}-{h[20:]}", bool(active)))
    return tuple(found)


@functools.cache
def default_order() -> tuple[str, ...]:
    """The UUIDs in the order that the numbers in CUDA_VISIBLE_DEVICES refer to."""
    environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-I", "-S", __file__]
    try:
        child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=30)
    except subprocess.TimeoutExpired:
        return ()
    return tuple(child.stdout.split())


if __name__ == "__main__":
    print(*(device.uuid for device in devices()))
