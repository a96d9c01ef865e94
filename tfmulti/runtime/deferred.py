"""The `init` that `tfmulti launch` owes a script. It is put off until the script uses a device."""

import dataclasses
import os
import threading
from collections.abc import Callable

from tfmulti.errors import RequestError
from tfmulti.hardware import claims, survey

Undo = Callable[[], None]


@dataclasses.dataclass
class _Launch:
    init: Callable[[], Undo] | None = None  # until it has run
    is_starting: bool = False
    undo: Undo | None = None  # once it has run


_launch = _Launch()
_lock = threading.RLock()


def defer(init: Callable[[], Undo]) -> None:
    _launch.init = init


def start() -> None:
    """Call `init` now, if that is still to be done."""
    with _lock:
        if _launch.init is None or _launch.is_starting:
            return
        _launch.is_starting = True
        try:
            _launch.undo, _launch.init = _launch.init(), None
        except RequestError as error:  # not an Exception, which the script might swallow
            raise SystemExit(f"tfmulti: {error}") from None
        finally:
            _launch.is_starting = False


def cancel() -> None:
    """Drop or undo it, because the script opens a scope of its own."""
    if _launch.is_starting:
        return
    if _launch.init:
        keep_given_gpus()
    if _launch.undo:
        _launch.undo()
    _launch.init = _launch.undo = None


def keep_given_gpus() -> None:
    """The GPUs that were claimed for the script win over its own CUDA_VISIBLE_DEVICES."""
    if claims.INHERITED in os.environ:
        os.environ[survey.VISIBLE_DEVICES] = os.environ[claims.INHERITED]
