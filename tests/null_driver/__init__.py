"""The null driver: CUDA, cuBLAS, cuDNN, NCCL and NVML with no GPU behind them.

Kernels are counted and compute nothing. docs/architecture.md says what that can show.

The `driver` fixture gives a `Driver` with four idle GPUs, which NVML lists in every process that
the test starts. For the test's own process, ask for `driver_here` instead.

    def test_busy(driver):
        driver.set(Gpu(), Gpu(load=97))
        assert "busy" in command("devices").stdout

With `driver.for_tensorflow` in its environment, a process runs TensorFlow's real GPU path too.
"""

import functools
import hashlib
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass

from tests.null_driver import build

GIB = 2**30
TFMULTI = [sys.executable, "-m", "tfmulti"]


@dataclass(frozen=True)
class Gpu:
    """None is a reading that the GPU does not support."""

    name: str = "Tesla T4"
    load: int | None = 0
    used: int | None = 0
    total: int = 16 * GIB
    capability: int = 75
    processes: tuple[tuple[int, int], ...] = ()  # pid and bytes
    mode: int = 0  # NVML's compute mode
    mig_of: int | None = None  # makes this an instance of that GPU; list instances last
    rank: int = 0  # lower comes first in CUDA's order
    refused: bool = False
    spikes: int = 0  # how many of a process's first readings of the load say 99%


A100 = functools.partial(Gpu, "Null A100", capability=80)


def uuid_of(index, kind="GPU"):
    return f"{kind}-{uuid.UUID(bytes=hashlib.sha256(bytes([index])).digest()[:16])}"


class Driver:
    """One machine. `libraries` is the folder that `build` fills, and `folder` is its own."""

    def __init__(self, libraries, folder):
        self.libraries, self.folder = libraries, folder
        self.set(*[Gpu()] * 4)

    @property
    def environment(self):
        return {"LD_LIBRARY_PATH": str(self.libraries / "nvml"), "NULL_DRIVER": str(self.folder)}

    @property
    def with_cuda(self):
        """An LD_LIBRARY_PATH that adds CUDA's list of GPUs, which is too little for TensorFlow."""
        return f"{self.libraries / 'nvml'}:{self.libraries / 'cuda'}"

    @property
    def for_tensorflow(self):
        """XLA compiles with NVIDIA's real ptxas. Autotuning would compare mere noise."""
        compiler = build.package("nvidia.cuda_nvcc")
        return self.environment | {
            "LD_LIBRARY_PATH": str(self.libraries / "all"),
            "TF_CUDNN_USE_AUTOTUNE": "0",
            "XLA_FLAGS": f"--xla_gpu_autotune_level=0 --xla_gpu_cuda_data_dir={compiler}",
            "TFMULTI_LOCK_DIR": str(self.folder / "claims"),
        }

    @property
    def reusing_kernels(self):
        """`for_tensorflow`, where XLA compiles a kernel once for all machines of these libraries.

        TF_JIT_CACHE_DIR would do so for TensorFlow's own, but a reader can find half a file there.
        """
        usual, kernels = self.for_tensorflow, self.libraries / "xla-kernels"
        flags = [
            usual["XLA_FLAGS"],
            f"--xla_gpu_kernel_cache_file={kernels}",
            "--xla_gpu_disable_gpuasm_optimizations=true",  # no kernel will run
            "--xla_llvm_disable_expensive_passes=true",
        ]
        return usual | {"XLA_FLAGS": " ".join(flags)}

    def set(self, *gpus, init_error=0):
        """Replace the GPUs. Processes that are running see the change."""
        self.uuids = [uuid_of(i, "GPU" if g.mig_of is None else "MIG") for i, g in enumerate(gpus)]
        lines = [str(init_error)]
        for name, g in zip(self.uuids, gpus, strict=True):
            fields = [name, g.load, g.used, g.total, g.capability, g.mode, g.mig_of, g.rank]
            fields += [int(g.refused), g.spikes, len(g.processes), *sum(g.processes, ()), g.name]
            lines.append(" ".join("-1" if field is None else str(field) for field in fields))
        draft = self.folder / "draft"
        draft.write_text("\n".join(lines) + "\n", "utf-8", "surrogateescape")
        draft.replace(self.folder / "gpus")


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
