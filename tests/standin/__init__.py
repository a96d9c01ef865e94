"""A stand-in for the NVIDIA driver, under the real nvidia-ml-py binding.

The `driver` fixture gives a `Driver` with four idle cards. Every process that the test starts
sees them; for the test's own process, ask for `driver_here` instead.

    def test_busy(driver):
        driver.set(Gpu(), Gpu(load=97))
        assert "busy" in command("devices").stdout
"""

import hashlib
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

GIB = 2**30
TFMULTI = [sys.executable, "-m", "tfmulti"]


@dataclass(frozen=True)
class Gpu:
    """None is a reading that the card does not support."""

    name: str = "Tesla T4"
    load: int | None = 0
    used: int | None = 0
    total: int = 16 * GIB
    capability: int = 75
    processes: tuple[tuple[int, int], ...] = ()  # pid and bytes
    mode: int = 0  # NVML's compute mode
    mig_of: int | None = None  # makes this an instance of that card; list instances last
    rank: int = 0  # lower comes first in CUDA's order
    refused: bool = False


def uuid_of(index, kind="GPU"):
    return f"{kind}-{uuid.UUID(bytes=hashlib.sha256(bytes([index])).digest()[:16])}"


def build(folder):
    """Compile NVML into `folder`, and CUDA into `folder/cuda`."""
    (folder / "cuda").mkdir()
    source = Path(__file__).with_name("driver.c")
    for library in (folder / "libnvidia-ml.so.1", folder / "cuda" / "libcuda.so.1"):
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)


class Driver:
    def __init__(self, libraries, state):
        self.libraries, self.state = libraries, state
        self.set(*[Gpu()] * 4)

    @property
    def environment(self):
        return {"LD_LIBRARY_PATH": str(self.libraries), "STANDIN_STATE": str(self.state)}

    @property
    def with_cuda(self):
        """An LD_LIBRARY_PATH that adds libcuda. It has too few calls for the real TensorFlow."""
        return f"{self.libraries}:{self.libraries / 'cuda'}"

    def set(self, *gpus, init_error=0):
        """Replace the cards. Processes that are running see the change."""
        self.uuids = [uuid_of(i, "GPU" if g.mig_of is None else "MIG") for i, g in enumerate(gpus)]
        lines = [str(init_error)]
        for name, g in zip(self.uuids, gpus, strict=True):
            fields = [name, g.load, g.used, g.total, g.capability, g.mode, g.mig_of, g.rank]
            fields += [int(g.refused), len(g.processes), *sum(g.processes, ()), g.name]
            lines.append(" ".join("-1" if field is None else str(field) for field in fields))
        draft = self.state.with_suffix(".new")
        draft.write_text("\n".join(lines) + "\n")
        draft.replace(self.state)


def command(*arguments, **options):
    """Run the `tfmulti` command to its end."""
    options = {"capture_output": True, "text": True, "timeout": 120, **options}
    return subprocess.run([*TFMULTI, *map(str, arguments)], **options)


def eventually(condition, timeout=60):
    """Wait for a condition, with patience enough for a loaded machine, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value
