"""`init` for a script that `tfmulti launch` runs, called as late as can be.

Until the script first uses a device, it runs as under `python`: it can set variables before it
imports TensorFlow, configure threads, print its help, or open a scope of its own.
"""

import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

from tfmulti.log import logger
from tfmulti.runtime import deferred

INIT = "TFMULTI_LAUNCH_INIT"

_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


def environment(usual: Mapping[str, str], *, init: bool = True) -> dict[str, str]:
    """The variables with which a new Python runs `site/` first, and for `init` calls `begin`."""
    path = filter(None, [_SITE, usual.get("PYTHONPATH")])
    return {**usual, "PYTHONPATH": os.pathsep.join(path), INIT: "1" if init else ""}


class ImportWatcher(importlib.abc.MetaPathFinder):
    """Calls `before` and `after` around the first import of any of these modules.

    Where they import each other, as TensorFlow and Keras do, `after` waits for the outer import.
    """

    def __init__(
        self, names: Sequence[str], before: Callable[[], None], after: Callable[[], None]
    ) -> None:
        self._names, self._before, self._after = names, before, after

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._names:
            return None
        others = (
            finder
            for finder in sys.meta_path
            if finder is not self and hasattr(finder, "find_spec")
        )
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec and spec.origin and spec.loader:
            usual = spec.loader.exec_module

            def execute(module: ModuleType) -> None:
                sys.meta_path.remove(self)
                self._before()
                usual(module)
                self._after()

            vars(spec.loader)["exec_module"] = execute
        return spec


def begin() -> None:
    """Wait for the script to import TensorFlow, and then for its first use of a device."""
    deferred.defer(_init)
    sys.meta_path.insert(
        0, ImportWatcher(["tensorflow", "keras"], deferred.keep_given_gpus, _watch)
    )


def _watch() -> None:
    import keras

    is_legacy = os.getenv("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    if keras.backend.backend() != "tensorflow" or is_legacy:
        logger.warning(
            "The script does not use Keras 3 on TensorFlow, so it runs as under `python`. "
            "Set KERAS_BACKEND=tensorflow, and leave TF_USE_LEGACY_KERAS unset."
        )
        return

    from tfmulti.runtime import unedited

    unedited.install_for_launch()


def _init() -> deferred.Undo:
    import tensorflow as tf

    from tfmulti.runtime import init, unedited

    gpus = tf.config.list_physical_devices("GPU")
    if tf.config.get_visible_devices("GPU") != gpus:
        tf.config.set_visible_devices(gpus, "GPU")
        unedited.say_ignored("set_visible_devices")
    with tf.init_scope():
        init.init()
    return lambda: init.set_default(None)
