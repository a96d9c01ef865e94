"""Compile the driver into folders for LD_LIBRARY_PATH."""

import importlib.util
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent

_SONAMES = """
    cuda.so.1 cudart.so.12 cublas.so.12 cublasLt.so.12 cufft.so.11 cusolver.so.11 cusparse.so.12
    cudnn.so.9 nccl.so.2 nvidia-ml.so.1
"""
_VENDORS = re.compile(
    r"\b(?:cu[A-Z]|cuda[A-Z]|__cuda|cu(?:blas|dnn|fft|solver|sparse)|nccl|nvml)\w+"
)
_COMPUTING = {
    "BLAS": r"cublas(.*[gG]em[mv]|LtMatmul$)",
    "DNN": r"cudnn(BackendExecute|TransformTensor|(?!Get|Find).*(Forward|Backward)\w*)$",
}


def package(name):
    """Where a package is installed, without importing it."""
    return Path(importlib.util.find_spec(name).submodule_search_locations[0])


def listing(folder):
    """What is needed to list GPUs: NVML in `folder/nvml`, and CUDA's numbering in `folder/cuda`."""
    for name, library in (("nvml", "libnvidia-ml.so.1"), ("cuda", "libcuda.so.1")):
        (folder / name).mkdir()
        _compile(folder / name / library, HERE / "machine.c", HERE / "nvml.c")


def everything(folder):
    """All that the installed TensorFlow loads, in `folder/all`."""
    home, tensorflow = folder / "all", package("tensorflow")
    home.mkdir()
    library, rest = home / "libnull.so", home / "rest.c"
    modelled = [f"-I{tensorflow}/include/third_party/gpus/cuda/include", *HERE.glob("*.c")]
    _compile(library, *modelled)
    missing = _symbols(*tensorflow.glob("libtensorflow_*.so.2")) - _symbols(library)
    rest.write_text("\n".join(['#include "driver.h"', *map(_stub, sorted(missing))]))
    _compile(library, f"-I{HERE}", rest, *modelled)
    for name in _SONAMES.split():
        (home / f"lib{name}").symlink_to(library.name)


def _compile(library, *arguments):
    options = ["-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
    subprocess.run(["cc", *options, "-o", library, *arguments], check=True)


def _symbols(*libraries):
    listed = subprocess.check_output(["nm", "-D", "--just-symbols", *libraries], text=True)
    return {match[0] for line in listed.splitlines() if (match := _VENDORS.match(line))}


def _stub(name):
    """A call that is not modelled succeeds and does nothing."""
    kind = next((kind for kind, names in _COMPUTING.items() if re.match(names, name)), None)
    return f"int {name}(void) {{ return {f'tally(NULL, {kind}, 1)' if kind else 0}; }}"
