"""The part of `tfmulti doctor` that loads TensorFlow. It runs as a child, and reports facts."""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import json
import os
import re
import sys
from pathlib import Path

from tfmulti.config import settings
from tfmulti.diagnosis.child import Facts, tell
from tfmulti.errors import Error
from tfmulti.hardware.selection import Shortage, wants_cpu

# TensorFlow lists no GPU unless all of these load.
_LIBRARIES = ("cudart", "cublas", "cublasLt", "cufft", "cusolver", "cusparse", "cudnn")
_SIDE = 256
_FLOATS = 4 << 20


def main(request: Facts) -> None:
    if importlib.util.find_spec("tensorflow") is None:
        return tell(missing=True, stage=None)
    tell(stage="importing TensorFlow")
    import tensorflow as tf

    tell(tensorflow=tf.__version__, stage="listing the GPUs")
    gpus = tf.config.list_physical_devices("GPU")
    tell(gpus=len(gpus), cuda_build=bool(tf.test.is_built_with_cuda()))
    if tf.test.is_built_with_cuda():
        home = Path(tf.__file__).parent
        built = _built_for(dict(tf.sysconfig.get_build_info()), home)
        tell(built=built, stage="loading CUDA's libraries")
        if request["has_gpus"]:
            tell(**_libraries(built["majors"], home.parent))
    tell(stage="importing Keras")
    import keras

    tell(keras=keras.__version__, stage="opening the devices")
    asked = request["settings"]
    chosen = settings.resolve(**asked)
    if wants_cpu(chosen) or not (gpus or chosen.devices or chosen.num_gpus):
        asked = {**asked, "virtual_devices": chosen.virtual_devices or 2}  # so that there is a sum
    try:
        _exercise(asked)
    except Error as error:
        tell(refusal=str(error), shortage=isinstance(error, Shortage))
    return tell(stage=None)


def _built_for(info: dict[str, object], home: Path) -> Facts:
    """Newer wheels leave these out of their build information, but their header has them."""
    header = next(home.glob("include/**/cuda/cuda_config.h"), None)
    text = header.read_text(encoding="utf-8") if header else ""
    defined = dict(re.findall(r'#define TF_(\w+) "?([^"\n]*)', text))
    cudnn = str(info.get("cudnn_version") or defined.get("CUDNN_VERSION", ""))
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        required = "\n".join(importlib.metadata.requires("tensorflow") or ())
        if least := re.search(r"^nvidia-cudnn.*?[>=]=(\d+\.\d+)", required, re.MULTILINE):
            cudnn = least[1] if least[1].startswith(cudnn) else cudnn
    kernels = info.get("cuda_compute_capabilities") or defined.get("CUDA_COMPUTE_CAPABILITIES", "")
    majors = {
        name: defined.get(f"{name.removesuffix('Lt').upper()}_VERSION") for name in _LIBRARIES
    }
    return {
        "cuda": str(info.get("cuda_version") or defined.get("CUDA_VERSION", "")),
        "cudnn": cudnn,
        "capabilities": [int(number) for number in re.findall(r"\d+", str(kernels))],
        "majors": {name: major for name, major in majors.items() if major},
    }


def _libraries(majors: dict[str, str], packages: Path) -> Facts:
    """Look where TensorFlow looks: on the loader's path, then in NVIDIA's wheels beside it."""
    loaded, failed, versions = {}, {}, {}
    for name, major in majors.items():
        file = f"lib{name}.so.{major}"
        for place in (file, *packages.glob(f"nvidia/*/lib/{file}")):
            try:
                loaded[name] = ctypes.CDLL(str(place))
            except OSError as error:
                failed[file] = str(error)
            else:
                failed.pop(file, None)
                break
    if "cudart" in loaded:
        number = ctypes.c_int()
        if not loaded["cudart"].cudaRuntimeGetVersion(ctypes.byref(number)):
            versions["cuda"] = f"{number.value // 1000}.{number.value % 1000 // 10}"
    if "cudnn" in loaded:
        code = loaded["cudnn"].cudnnGetVersion()
        major_number, rest = divmod(code, 10000 if code >= 90000 else 1000)
        versions["cudnn"] = f"{major_number}.{rest // 100}"
    return {"unloadable": failed, "loaded": versions}


def _exercise(asked: dict[str, object]) -> None:
    import numpy as np
    import tensorflow as tf

    from tfmulti.runtime import placement, scope
    from tfmulti.training import traffic

    group = scope.open_group(**asked)
    placed = placement.place(group.settings)
    tell(summary=placed.summary, used=group.uuids, shared=placed.shared)
    tf.config.set_soft_device_placement(False)  # or the CPU would stand in, unnoticed
    # Small whole numbers are exact in every precision that a GPU may choose.
    matrix = np.random.default_rng(0).integers(-3, 4, (_SIDE, _SIDE)).astype("float32")
    window = np.lib.stride_tricks.sliding_window_view(matrix, (3, 3))
    expected = matrix @ matrix, (window * matrix[:3, :3]).sum((2, 3))
    computed: dict[str, bool] = {}
    for device in group.devices:
        name = device.removeprefix("/device:")
        tell(stage=f"computing on {name}")
        with tf.device(device):
            product = tf.matmul(matrix, matrix)
            image = tf.nn.conv2d(matrix[None, ..., None], matrix[:3, :3, None, None], 1, "VALID")
        results = product.numpy(), image.numpy()[0, ..., 0]
        pairs = zip(results, expected, strict=True)
        computed[name] = all(np.allclose(got, wanted, atol=0.05) for got, wanted in pairs)
        tell(computed=computed)
    tf.config.set_soft_device_placement(True)
    if (count := len(group.devices)) > 1:
        tell(stage="summing over the devices")
        pattern = np.arange(_FLOATS, dtype="float32") % 251
        sums = traffic.all_reduce(group, lambda index: pattern * (index + 1), from_each=True)()
        right = bool(np.all(sums.numpy() == pattern * (count * (count + 1) // 2)))
        speed = pattern.nbytes / traffic.fastest(traffic.all_reduce(group, lambda _: pattern))
        how = group.all_reduce
        tell(all_reduce={"right": right, "bytes_per_second": speed, "how": how, "devices": count})


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
    os._exit(0)  # a broken driver can hang TensorFlow's shutdown
