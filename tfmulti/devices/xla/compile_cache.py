"""Let GPUs of one model load what the first of them has compiled.

TensorFlow's persistent cache does that, but knows neither the model of a GPU nor that XLA compiles
the seed of a `tf.random` op into the executable. So each GPU's cache is a link. It leads to a
folder of the GPU's own, except while tfmulti compiles functions that are safe to share.
"""

import contextlib
import dataclasses
import functools
import os
import shutil
import threading
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import tensorflow as tf

from tfmulti import lifetimes
from tfmulti.compat.strategy import plain_init_scope
from tfmulti.compat.xla import executables, native

_LEAST_FREE = 2 << 30  # bytes on the disk, since a cache that cannot write fails the call


@dataclasses.dataclass(frozen=True)
class _Cache:
    link: Path
    own: Path
    shared: Path  # with the GPUs of the same model

    def lead_to(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        draft = self.link.with_suffix(".draft")
        draft.symlink_to(folder)
        draft.replace(self.link)


class _Caches:
    def __init__(self) -> None:
        self.by_device: dict[str, _Cache] = {}
        self.lock = threading.Lock()
        self.sharers = 0
        gpus = tf.config.get_visible_devices("GPU")
        models = [
            repr(tf.config.experimental.get_device_details(gpu))
            for gpu in gpus
            for _ in tf.config.get_logical_device_configuration(gpu) or [gpu]
        ]
        is_users = "tf_xla_persistent_cache" in os.environ.get("TF_XLA_FLAGS", "")
        if len(models) < 2 or is_users or not native.available():
            return
        # XLA may be unable to compile here, or the disk to take files. Then nothing is shared.
        with contextlib.suppress(OSError, tf.errors.OpError), plain_init_scope():
            self._folder = _private_folder()
            if shutil.disk_usage(self._folder).free >= _LEAST_FREE:
                for index, model in enumerate(models):
                    self._add(index, f"model-{models.index(model)}")

    def _add(self, index: int, model: str) -> None:
        """A GPU takes its folder when it first compiles, so one that has compiled gets none."""
        device, root = f"/device:GPU:{index}", self._folder
        cache = _Cache(root / f"link-{index}", root / f"gpu-{index}", root / model)
        cache.lead_to(cache.own)
        native.set_cache_folder(str(cache.link))
        try:
            with tf.device(device):
                tf.function(lambda: (), jit_compile=True, autograph=False).get_concrete_function()()
        finally:
            native.set_cache_folder("")
        if any(cache.own.iterdir()):
            self.by_device[device] = cache


def _private_folder() -> Path:
    """It lasts as long as this process."""
    import fcntl

    folder = lifetimes.scratch_folder()
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)  # systemd then spares its old files
    return folder


_caches = functools.cache(_Caches)


def prepare() -> None:
    """Give every GPU its cache. This must come before anything is compiled for that GPU."""
    _remove([])


def is_shared(devices: Sequence[str]) -> bool:
    """Whether one compilation can serve all these devices."""
    caches = [_caches().by_device.get(device) for device in devices]
    return all(caches) and len({cache.shared for cache in caches if cache}) == 1


def model_of(device: str) -> str:
    """Equal for the devices that can share a compilation."""
    cache = _caches().by_device.get(device)
    return cache.shared.name if cache else device


def files_of(functions: Collection[str]) -> list[Path]:
    """Inside `sharing`: one file for each time that one of these functions has been compiled."""
    found = []
    for folder in {cache.shared for cache in _caches().by_device.values()}:
        for file in folder.glob("*.pb"):
            with contextlib.suppress(FileNotFoundError):  # another thread's
                found += [file] if executables.function_of(file) in functions else []
    return found


@contextlib.contextmanager
def sharing(functions: Collection[str]) -> Iterator[None]:
    """In the block, a GPU loads these functions if one like it has already compiled them."""
    caches = _caches()
    with caches.lock:
        caches.sharers += 1
        for cache in caches.by_device.values():
            cache.lead_to(cache.shared)
    try:
        yield
    finally:
        with caches.lock:
            caches.sharers -= 1
            for cache in caches.by_device.values() if not caches.sharers else ():
                cache.lead_to(cache.own)
        _remove(files_of(functions))


def _remove(shared: list[Path]) -> None:
    """A GPU keeps its executables in memory, so it never reads its own folder."""
    own = (file for cache in _caches().by_device.values() for file in cache.own.glob("*.pb"))
    for file in (*shared, *own):
        file.unlink(missing_ok=True)
