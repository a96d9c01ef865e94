"""A worker that cannot see the chief's file keeps a copy of its last save, to load it again."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

# At most one: the path that was asked for, and the folder that holds the copy.
_kept: dict[Path, tempfile.TemporaryDirectory[str]] = {}


def keep(path: str, write: Callable[[str], Any]) -> None:
    """Call this after the chief has saved to `path`."""
    forget()
    if "://" in path or os.path.exists(path):
        return
    with contextlib.suppress(OSError):  # the chief has the file, so training can go on
        folder = tempfile.TemporaryDirectory(prefix="tfmulti-")
        write(os.path.join(folder.name, os.path.basename(path)))
        _kept[Path(path).absolute()] = folder


def forget() -> None:
    while _kept:
        _kept.popitem()[1].cleanup()


def load_model(original: Callable[..., Any], filepath: Any, *args: Any, **kwargs: Any) -> Any:
    return original(_found(filepath), *args, **kwargs)


def load_weights(
    original: Callable[..., Any], model: keras.Model, filepath: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(model, _found(filepath), *args, **kwargs)


def _found(path: Any) -> Any:
    if isinstance(path, str | os.PathLike) and not os.path.exists(path):
        folder = _kept.get(Path(path).absolute())
        return os.path.join(folder.name, os.path.basename(path)) if folder else path
    return path
