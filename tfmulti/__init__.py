"""Train Keras models on several GPUs with one line, and learn what one GPU learns."""

import importlib
from typing import TYPE_CHECKING

from tfmulti.errors import Error as Error

if TYPE_CHECKING:
    from tfmulti.checkpoint.preempted import preempted as preempted
    from tfmulti.config.flags import define_flags as define_flags
    from tfmulti.data.maps.device_maps import map_on_device as map_on_device
    from tfmulti.data.maps.offload import offload as offload
    from tfmulti.data.pipeline import dataset as dataset
    from tfmulti.diagnosis.batch_size import find_batch_size as find_batch_size
    from tfmulti.diagnosis.check import check as check
    from tfmulti.diagnosis.explain import explain as explain
    from tfmulti.diagnosis.learning_rate import scaled_learning_rate as scaled_learning_rate
    from tfmulti.diagnosis.monitor.callback import Monitor as Monitor
    from tfmulti.hardware.clusters.cluster import is_chief as is_chief
    from tfmulti.model_parallel.split import split_model as split_model
    from tfmulti.runtime.broadcast import broadcast as broadcast
    from tfmulti.runtime.init import init as init
    from tfmulti.runtime.mirror import mirror as mirror
    from tfmulti.runtime.mirror import multi_gpu_model as multi_gpu_model
    from tfmulti.runtime.scope import scope as scope
    from tfmulti.training.step import step as step

__version__ = "0.1.0"

# Loaded on first use, so that `import tfmulti` does not import TensorFlow.
_HOMES = {
    "check": "diagnosis.check",
    "explain": "diagnosis.explain",
    "dataset": "data.pipeline",
    "map_on_device": "data.maps.device_maps",
    "offload": "data.maps.offload",
    "Monitor": "diagnosis.monitor.callback",
    "find_batch_size": "diagnosis.batch_size",
    "scaled_learning_rate": "diagnosis.learning_rate",
    "define_flags": "config.flags",
    "is_chief": "hardware.clusters.cluster",
    "broadcast": "runtime.broadcast",
    "preempted": "checkpoint.preempted",
    "init": "runtime.init",
    "mirror": "runtime.mirror",
    "multi_gpu_model": "runtime.mirror",
    "scope": "runtime.scope",
    "step": "training.step",
    "split_model": "model_parallel.split",
}

__all__ = ["Error", *_HOMES]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tfmulti' has no attribute {name!r}")
    if name not in ("define_flags", "is_chief"):
        # Under `tfmulti launch` this imports our hooks, which must find no module half imported.
        importlib.import_module("keras")
    value = getattr(importlib.import_module(f"tfmulti.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
